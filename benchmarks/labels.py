"""Fewer labels, and a promised error rate: python benchmarks/labels.py [PART...]"""

import random
import shutil
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

import fewvit as api
from common import DATA, DOMAINS, GROCERY, WORK, main, show
from fewvit.answering.live import Job
from fewvit.calibration.calibration import usual_score
from fewvit.encoders.ensemble import Embedded, vectors_of
from fewvit.gallery import edits
from fewvit.gallery.probes import calibrate_on_probes
from fewvit.store.connection import reading

SIGLIP = "google/siglip2-base-patch16-224"
Photos = dict[str, list[Path]]  # By label.


def photos_in(folder: Path) -> Photos:
    found: Photos = {}
    for path in sorted(folder.rglob("*.jpg")):
        found.setdefault(path.parent.relative_to(folder).as_posix(), []).append(path)
    return found


def flat(photos: Photos) -> list[Path]:
    return [path for paths in photos.values() for path in paths]


def built(data: Any, **how: Any) -> api.Index:
    return api.Index.build(data, WORK / "labels.fv", force=True, **how)


def of_other_domains(domain: str) -> list[Path]:
    """Return as many test photos from each of the others, shuffled."""
    rng, others = random.Random(0), (each for each in DOMAINS if each != domain)
    found = [p for each in others for p in rng.sample(flat(photos_in(DATA / each / "test")), 200)]
    return rng.sample(found, len(found))


def thirds(domain: str) -> Iterator[tuple[Photos, Photos]]:
    """Yield two thirds of each class's test photos, and the other third, in turn."""
    test = photos_in(DATA / domain / "test")
    for third in range(3):
        scored = {label: paths[third::3] for label, paths in test.items()}
        yield {k: [p for p in test[k] if p not in scored[k]] for k in test}, scored


def lopsided(pile: Photos, strangers: list[Path], seed: int) -> list[Path]:
    """Class sizes fall evenly from all to a tenth, and 30% of the whole are strangers."""
    shares = np.random.default_rng(seed).permutation(np.geomspace(1, 0.1, len(pile)))
    sides = zip(pile.values(), shares, strict=True)
    own = [p for paths, share in sides for p in paths[: max(1, round(share * len(paths)))]]
    return own + strangers[: round(len(own) * 3 / 7)]


def piles() -> None:
    for shots, is_even in ((1, True), (1, False), (5, True)):
        gains, kept, errors = {}, [], []
        for domain in DOMAINS:
            index, changes = built(DATA / domain / "train", shots=shots), []
            for seed, (pile, scored) in enumerate(thirds(domain)):
                before = api.evaluate(index, scored)["accuracy"]
                uneven = lopsided(pile, of_other_domains(domain), seed)
                index.add_unlabelled(flat(pile) if is_even else uneven)
                after = api.evaluate(index, scored)
                changes.append(after["accuracy"] - before)
                kept.append(after["known_kept"])
                errors.append(after["calibration_error"])
                index.undo()
            gains[domain] = 100 * float(np.mean(changes))
        kind = "balanced" if is_even else "lopsided, with strangers"
        show(f"points gained at {shots}, {kind}", mean=np.mean([*gains.values()]), **gains)
        show("and then", known_kept=np.mean(kept), calibration_error=np.mean(errors))


def pile_costs() -> None:
    """Blends of grocery's embeddings stand for a large pile, so that nothing is embedded."""
    index, rng = built(GROCERY / "train", shots=1), np.random.default_rng(0)
    ensemble = Job(index._live, 2).ensemble
    real = vectors_of(list(ensemble.embed(flat(photos_in(GROCERY / "test")))))
    costs = []
    for count in (1000, 10_000):
        rows, noise = rng.integers(len(real), size=(3, count)), rng.normal(size=(count, 1))
        vectors = real[rows[0]] + np.sign(noise) * (real[rows[1]] - real[rows[2]]) / 3
        images = [
            Embedded(None, rng.bytes(32).hex(), vector[None].astype("f4"), build=ensemble.build)
            for vector in vectors
        ]
        tracemalloc.start()
        began = perf_counter()
        edits.add_unlabelled(index.path, images)
        costs.append((perf_counter() - began, tracemalloc.get_traced_memory()[1] / 2**20))
        tracemalloc.stop()
        used = index.info()["unlabelled"]["used"]
        show(f"a pile of {count}", used=used, seconds=costs[-1][0], megabytes=costs[-1][1])
        index.undo()
    seconds, memory = np.divide(costs[1], costs[0])
    show("ten times the pile", times_the_time=seconds, times_the_memory=memory)


def promises() -> None:
    """Calibrate on half of the test photos, as `index calibrate` does, and test on the rest."""
    index = built(GROCERY / "train", shots=5)
    index.calibrate(GROCERY / "test", max_error=0.02)
    with reading(index.path) as reader:
        manifest, probes = reader.manifest, list(reader.photos("calibration"))
        vectors = reader.vectors([probe.id for probe in probes])[:, 0]
    snapshot, rng = index._live.snapshot(), np.random.default_rng(0)
    outcomes = snapshot.outcomes(vectors, [probe.class_id for probe in probes])
    images = [Embedded(None, vectors=v[None], build=manifest.build.id) for v in vectors]
    assert manifest.rates
    how = usual_score(manifest.classes, False), snapshot.search.memory.scale, manifest.rates
    shares, errors = [], []
    for _ in range(200):
        own, other = np.array_split(rng.permutation(len(probes)), 2)
        judged = {probes[row]: outcomes[row] for row in own}
        found, _ = calibrate_on_probes(judged, manifest.classes, *how, manifest.build.slack)
        calibrated = replace(snapshot, manifest=replace(manifest, calibration=found))
        answers = calibrated.answers([images[row] for row in other], top=1)
        sure = other[[bool(answer.prediction.sure) for answer in answers]]
        shares.append(len(sure) / len(other))
        errors.append(sum(outcomes[row].rank > 0 for row in sure) / max(1, len(sure)))
    figures = {"over_the_promise": np.mean(np.greater(errors, 0.02)), "error": np.mean(errors)}
    figures |= {"sure": np.mean(shares), "with_no_promise": np.mean(np.equal(shares, 0))}
    show("--max-error 0.02 on 200 halves", **figures)


def singles() -> None:
    for domain in DOMAINS:
        index = built(DATA / domain / "train", shots=1)
        figures = api.evaluate(index, DATA / domain / "test", unknown=of_other_domains(domain))
        keys = ("known_kept", "unknown_rejected", "calibration_error")
        show(f"{domain} at one photo", **{key: figures[key] for key in keys})


def names() -> None:
    """The peer is transformers' zero-shot pipeline, with its own template and with fewvit's two."""
    import torch
    import transformers

    from fewvit.encoders.text import prompts

    peer = transformers.AutoModel.from_pretrained(SIGLIP).eval()
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)

    @torch.no_grad()
    def embedded(tower: Any, **inputs: Any) -> np.ndarray:
        given = processor(**inputs, padding="max_length", max_length=64, return_tensors="pt")
        return torch.nn.functional.normalize(tower(**given).pooler_output).numpy()

    for domain in ("clothing", "grocery"):
        test = {k.split("/")[-1]: v for k, v in photos_in(DATA / domain / "test").items()}
        figures = {"fewvit": api.evaluate(built(list(test), names=True), test)["accuracy"]}
        pictures = ([Image.open(path).convert("RGB") for path in own] for own in test.values())
        looks = np.vstack([embedded(peer.vision_model, images=own) for own in pictures])
        truths = np.repeat(range(len(test)), list(map(len, test.values())))
        alone, captions = zip(*map(prompts, test), strict=True)
        templates: dict[str, list[Any]] = {
            "pipeline": [[f"this is a photo of {name}." for name in alone]],
            "same_prompts": [alone, captions],
        }
        for title, texts in templates.items():
            words = np.mean([embedded(peer.text_model, text=list(each)) for each in texts], axis=0)
            scores = looks @ words.T / np.linalg.norm(words, axis=1)
            figures[title] = (scores.argmax(1) == truths).mean()
        show(f"{domain} by names alone", **figures)


def turned(photos: Photos, folder: Path) -> Path:
    """Turn each photo by a random angle. The frame grows, and takes the colour of its edge."""
    rng = random.Random(0)
    shutil.rmtree(folder, ignore_errors=True)
    for label, paths in photos.items():
        (folder / label).mkdir(parents=True)
        for path in paths:
            pixels = np.asarray(picture := Image.open(path).convert("RGB"))
            edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
            how: dict[str, Any] = {"expand": True, "fillcolor": tuple(map(int, np.median(edge, 0)))}
            picture = picture.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC, **how)
            picture.save(folder / label / path.name, quality=95)
    return folder


def angles() -> None:
    """Of grocery it takes the novel classes, since each photo costs four or eleven passes."""
    for domain in (*DOMAINS[1:], "grocery"):
        part = "novel" if domain == "grocery" else ""
        train, test = (DATA / domain / side / part for side in ("train", "test"))
        upright = api.evaluate(built(train, shots=5), test)["accuracy"]
        index = built(train, shots=5, any_angle=True)
        any_angle = api.evaluate(index, turned(photos_in(test), WORK / "turned"))["accuracy"]
        show(f"{domain} at five photos", upright_without_the_flag=upright, turned_with_it=any_angle)


if __name__ == "__main__":
    main(piles, pile_costs, promises, singles, names, angles)
