"""The rules that a head learns by: from its support, and from its loss."""

import torch
from torch import Tensor

from fewvit.answers import read_out
from fewvit.authoring.bench import CLASSES, NAMES, NO_GRADIENT, QUERIES, SUPPORT, Bench, require
from fewvit.heads import calls

STEPS = 25
MOST_STEPS = 200  # A comparator that starts at random needs many.
SOLVED = 0.05  # A loss with little room to fall.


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
