"""The rules that a head learns by, and those that keep its answers the same everywhere."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.evaluation.conformance.bench import (
    CLASSES,
    NAMES,
    NO_GRADIENT,
    QUERIES,
    SUPPORT,
    Bench,
    Rows,
    require,
    require_close,
)
from fewvit.evaluation.conformance.offsets import centred_alike
from fewvit.heads import calls
from fewvit.heads.declarations import mistakes_in
from fewvit.heads.memory import arrays_of
from fewvit.index import Index
from fewvit.networks.model import Model
from fewvit.results import read_out

STEPS = 25
MOST_STEPS = 200  # A comparator that starts at random needs many.
SOLVED = 0.05  # A loss with little room to fall.
PROBABILITY_TOLERANCE = 0.02


def finite_loss(bench: Bench) -> None:
    loss = bench.loss()
    require(loss.isfinite(), f"`loss` gives {loss}; look for a log of, or a division by, zero")


def gradients_reach_backbone(bench: Bench) -> None:
    loss = bench.loss(mislabelled=True)  # With the right labels, there may be nothing to learn.
    require(loss.requires_grad, NO_GRADIENT)
    loss.backward()
    gradients = [p.grad for p in bench.model.backbone.parameters() if p.grad is not None]
    require(any(g.any() for g in gradients), NO_GRADIENT)
    require(
        all(g.isfinite().all() for g in gradients),
        "a gradient is NaN or infinite; look for the root or the length of zero",
    )


def gradients_reach_head(bench: Bench) -> None:
    """A weight may lie idle, but one that changes the loss must have a gradient."""

    def loss_of(one: Bench) -> Tensor:
        with calls.seeded(0):
            return one.loss(mislabelled=True)

    unused = copy.deepcopy(bench)
    if (loss := loss_of(bench)).requires_grad:
        loss.backward()
    for name, weight in bench.head.named_parameters():
        if weight.requires_grad and weight.grad is None:
            nudged = copy.deepcopy(unused)
            nudged.head.get_parameter(name).data.add_(0.5 * torch.rand_like(weight) + 0.1)
            require(
                torch.allclose(loss_of(nudged), loss, rtol=1e-6, atol=0, equal_nan=True),
                f"`{name}` changes the loss and gets no gradient, so it never learns; look for "
                "float(), item(), detach() or math.exp, and give `Memory` its scale as a tensor",
            )


def loss_falls(bench: Bench) -> None:
    """If the task is solved from the start, there is more to learn from wrong labels."""
    optimizer, is_solved = bench.optimizer(), abs(bench.loss().item()) < SOLVED
    first, *_, last = losses = [bench.step(optimizer, mislabelled=is_solved) for _ in range(STEPS)]
    require(
        min(losses[-5:]) < first - 0.01 * abs(first) or first == last == 0,
        f"{STEPS} steps on one episode took the loss from {first:.3g} to {last:.3g}; check that "
        "`score` gives logits, that each term is one to lower, and that nothing cuts off or "
        "reverses the gradient",
    )


def right_before_training(bench: Bench) -> None:
    """Layers that start at random may spoil any answer, so such a head is judged after training."""
    if not any(map(calls.is_layer, bench.head.parameters())):
        problem = _why_wrong(bench)
        require(not problem, problem or "")


def right_after_training(bench: Bench) -> None:
    was_right, optimizer = not _why_wrong(bench), bench.optimizer()
    for step in range(1, MOST_STEPS + 1):
        bench.step(optimizer, number=step, progress=min(step / STEPS, 1))
        if step % STEPS == 0 and not (_why_wrong(bench) or _why_misread(bench)):
            break
    bench.prepare()
    if problem := _why_wrong(bench) or _why_misread(bench):
        cause = ". It was right before, so check the sign and the labels in `loss`, and `prepare`"
        require(False, problem + cause * was_right)
    with torch.no_grad():
        right, wrong = (_mean_loss(bench, mislabelled) for mislabelled in (False, True))
    require(
        right <= wrong + 1e-5 * abs(wrong),
        f"`loss` is lower for wrong labels ({wrong:.5g}) than for right ones ({right:.5g}); check "
        "its sign",
    )


def _mean_loss(bench: Bench, mislabelled: bool) -> float:
    with calls.seeded(0):
        return sum(bench.loss(number, mislabelled, progress=1).item() for number in range(4)) / 4


def _why_wrong(bench: Bench) -> str | None:
    """Name the queries under two numberings of the classes, since a head may have learned one."""
    logits = [bench.score(bench.memory(SUPPORT, turn)) for turn in (0, 1)]
    truths = [(bench.labels[QUERIES] + turn) % CLASSES for turn in (0, 1)]
    scores, truth = calls.require_finite(bench.head, torch.cat(logits)), torch.cat(truths)
    if _names_every_class(named := scores.argmax(1), truth):
        return _why_wrong_alone(bench) if bench.head.transductive else None
    embeddings = bench.embeddings()
    if embeddings.std(0).max() <= 1e-6 * embeddings.abs().max():
        cause = "`embed` gives every image the same vector in eval mode"
    elif torch.allclose(logits[0], logits[1], atol=1e-5):
        cause = "the scores do not follow the labels, so `fit` or `score` ignores the support"
    elif _names_every_class(scores.argmin(1), truth):
        cause = "the right class scores lowest, so a distance lacks its minus sign"
    else:
        cause = "check that each class's reference and column of scores stand at its own number"
    return f"it names {(named == truth).float().mean():.0%} of an easy task's images; {cause}"


@torch.no_grad()
def _why_wrong_alone(bench: Bench) -> str | None:
    named = bench.memory(SUPPORT).logits(bench.embeddings()[QUERIES]).argmax(1)
    if _names_every_class(named, bench.labels[QUERIES]):
        return None
    return "its memory alone fails an easy task, and that is how an index answers a single photo"


def _names_every_class(named: Tensor, truth: Tensor) -> bool:
    return all((named[truth == number] == number).float().mean() > 0.6 for number in range(CLASSES))


@torch.no_grad()
def _why_misread(bench: Bench) -> str | None:
    if (reading := calls.decode(bench.head, bench.embeddings())) is None:
        return None
    read = [read_out(row, reading.symbols, 1, None).label for row in reading.logits.float().numpy()]
    named = torch.tensor([NAMES.index(label) if label in NAMES else -1 for label in read])
    if _names_every_class(named, bench.labels):
        return None
    return (
        f"`decode` names {(named == bench.labels).float().mean():.0%} of its training images; "
        "check that `loss` finds its targets by name, in `episode.classes`"
    )


def declarations(bench: Bench) -> None:
    mistakes = list(mistakes_in(bench.head))
    require(not mistakes, "; ".join(mistakes))


@torch.no_grad()
def return_types(bench: Bench) -> None:
    embeddings = bench.embeddings()
    calls.decode(bench.head, embeddings)
    calls.fit_soundly(bench.head, embeddings, bench.labels)
    bench.logits()


@torch.no_grad()
def batch_neighbours(bench: Bench) -> None:
    together, alone = bench.model(bench.pixels), bench.model(bench.pixels[:1])
    require_close(
        together[:1],
        alone,
        "`embed` gives an image another vector in a batch than alone; look for a mean over the "
        "batch, or for randomness in eval mode",
    )
    many, one = calls.decode(bench.head, together), calls.decode(bench.head, together[:1])
    if many and one:
        require_close(many.logits[:1], one.logits, "`decode` depends on the rest of the batch")
    if not bench.head.transductive:
        require_close(
            bench.logits()[-1:],
            bench.score(bench.memory(SUPPORT), QUERIES[-1:]),
            "`score` gives a query other logits alone; if that is meant, set `transductive = True`",
            bench.randomness(),
        )


def steady_score(bench: Bench) -> None:
    memory = bench.memory(SUPPORT)
    require(
        torch.allclose(bench.score(memory, seed=1), bench.score(memory, seed=2), equal_nan=True),
        "`score` gives other logits each time in eval mode; use an nn.Dropout layer or "
        "`training=self.training`, and draw any other random numbers in `fit`",
    )


def support_order(bench: Bench) -> None:
    shuffled = np.random.default_rng(0).permutation(SUPPORT).tolist()
    require_close(
        bench.logits(),
        bench.logits(shuffled),
        "shuffling the support changes the scores; `fit` must go by the labels, not by position",
        bench.randomness(),
    )


def query_order(bench: Bench) -> None:
    require_close(
        bench.logits(),
        bench.score(bench.memory(SUPPORT), QUERIES[::-1]).flip(0),
        "reversing the queries changes their scores; they come in no order",
        bench.randomness(),
    )


def uneven_shots(bench: Bench) -> None:
    _require_finite(bench, [0, 1, 2, 3, 5, 6, 7, 10, 11, 15, 19], "1, 2, 3 and 5 shots")


def one_shot(bench: Bench) -> None:
    _require_finite(bench, range(CLASSES), "one image in each class")


def one_class(bench: Bench) -> None:
    for rows in ([0], [0, 4, 8]):
        _require_finite(bench, rows, f"a single class of {len(rows)}")


@torch.no_grad()
def many_classes(bench: Bench) -> None:
    embeddings, classes = bench.embeddings(), 4 * CLASSES
    memory = calls.fit(bench.head, embeddings.clone(), torch.arange(len(embeddings)) % classes)
    calls.require_finite(bench.head, calls.score(bench.head, memory, embeddings, classes))


def _require_finite(bench: Bench, support: Rows, case: str) -> None:
    require(
        bench.logits(support).isfinite().all(),
        f"with {case}, a score is NaN or infinite; look for the variance of one value, or a "
        "division by zero",
    )


def no_state(bench: Bench) -> None:
    first, memory = copy.deepcopy(bench).logits(), bench.memory(SUPPORT)
    bench.score(bench.memory(range(CLASSES, 3 * CLASSES), turn=1))
    advice = "return all that `fit` learns in its Memory, and keep none of it on `self`"
    require_close(first, bench.score(memory), f"a later fit changes a memory's scores; {advice}")
    require_close(first, bench.score(memory), "`score` changes the memory; work on a copy")
    require_close(first, bench.logits(), f"an earlier fit changes the next one; {advice}")


@torch.no_grad()
def inputs_unchanged(bench: Bench) -> None:
    embeddings, labels, head = bench.embeddings(), bench.labels.clone(), bench.head
    before = embeddings.clone()

    def require_unchanged(method: str) -> None:
        require(
            torch.allclose(embeddings, before, 0, 0, True) and torch.equal(labels, bench.labels),
            f"`{method}` changes its input in place; write x = x - y, and not x -= y or x.sub_(y)",
        )

    memory = calls.fit(head, embeddings, labels)
    require_unchanged("fit")
    arrays = copy.deepcopy(arrays_of(memory.numpy()))
    calls.score(head, memory, embeddings, CLASSES)
    require_unchanged("score")
    after = arrays_of(memory.numpy())
    same = all(np.array_equal(arrays[name], after[name], equal_nan=True) for name in arrays)
    require(same, "`score` changes the memory in place; work on a copy")
    head.prepare(embeddings, labels)
    require_unchanged("prepare")


@torch.no_grad()
def cached_equals_live(bench: Bench) -> None:
    model = bench.model
    model.backbone.unfreeze(1)
    # A head that suggests views=0 is never given a cached trunk, and a CNN has none.
    if model.settings.views and model.backbone.frozen:
        cached = model.head.embed(model.backbone.after_trunk(model.backbone.trunk(bench.pixels)))
        require_close(model(bench.pixels), cached, "`embed` differs over a cached trunk")


def index_equals_evaluator(bench: Bench) -> None:
    """The last class is added afterwards, so that the head fits and is traced a second time."""
    pairs = [(bench.images[row], NAMES[row % CLASSES]) for row in SUPPORT]
    first = [pair for pair in pairs if pair[1] != NAMES[-1]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "index.fv")
        index = Index.build(first, path, model=bench.model, precision="fp32", device="cpu")
        index.add(NAMES[-1], [image for image, name in pairs if name == NAMES[-1]])
        temperature = index.info()["calibration"]["temperature"]
        queries = [bench.images[row] for row in QUERIES]
        answers = index.predict_many(queries, together=bench.head.transductive)
        found = torch.tensor([[dict(answer.top)[name] for name in NAMES] for answer in answers])
    require_close(
        (bench.logits() / temperature).softmax(1),
        found,
        "an index gives other probabilities than the head in torch; it scores each query alone and "
        "keeps only a plain Memory's fields, so any other rule belongs in `score`",
        PROBABILITY_TOLERANCE + bench.randomness() / temperature,
    )


def save_and_load(bench: Bench) -> None:
    bench.loss()  # Anything that training leaves behind must be saved too.
    bench.prepare()
    loaded = copy.copy(bench)
    with tempfile.TemporaryDirectory() as folder:
        bench.model.eval().save(folder)
        loaded.model = Model.load(folder, device="cpu")
    problem = "a loaded model scores differently; keep state in parameters or buffers"
    require_close(bench.logits(), loaded.logits(), problem)


RULES: dict[str, Callable[[Bench], None]] = {
    "declarations": declarations,
    "return types": return_types,
    "right before training": right_before_training,
    "finite loss": finite_loss,
    "gradients reach the backbone": gradients_reach_backbone,
    "gradients reach the head": gradients_reach_head,
    "loss falls": loss_falls,
    "right after training": right_after_training,
    "centred alike": centred_alike,
    "steady score": steady_score,
    "independent of batch neighbours": batch_neighbours,
    "independent of support order": support_order,
    "independent of query order": query_order,
    "no state between fits": no_state,
    "inputs unchanged": inputs_unchanged,
    "uneven shots": uneven_shots,
    "one shot": one_shot,
    "one class": one_class,
    "many classes": many_classes,
    "cached = live": cached_equals_live,
    "index = evaluator": index_equals_evaluator,
    "save and load": save_and_load,
}
