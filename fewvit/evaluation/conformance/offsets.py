"""Finding a forgotten offset, which an easy task's answers are too coarse to show."""

import copy
from contextlib import suppress

import torch
from torch import Tensor

from fewvit.evaluation.conformance.bench import CLASSES, Bench, require
from fewvit.heads import calls
from fewvit.heads.memory import project


def centred_alike(bench: Bench) -> None:
    require(
        not (_forgets_where_the_support_is(bench) or _centres_one_side(bench)),
        "the references and the queries are not centred alike; give `Memory` the `offset` that "
        "`fit` applied to the support, or apply it in `score`",
    )


@torch.no_grad()
def _forgets_where_the_support_is(bench: Bench) -> bool:
    """Whether moving all the queries changes their scores, while moving the support does not."""
    embeddings, labels = bench.embeddings(), bench.labels
    shift = embeddings[0] - embeddings[1]

    def logits(support: Tensor, queries: Tensor) -> Tensor:
        head = copy.deepcopy(bench.head)
        with calls.seeded(0):
            head.prepare(support.clone(), labels.clone())
            memory = calls.fit(head, support.clone(), labels.clone())
            return calls.score(head, memory, queries.clone(), CLASSES)

    usual = logits(embeddings, embeddings)
    by_support = (logits(embeddings + shift, embeddings) - usual).norm()
    by_queries = (logits(embeddings, embeddings + shift) - usual).norm()
    return bool(by_queries > 0.01 * usual.norm() and by_support < 0.001 * by_queries)


@torch.no_grad()
def _centres_one_side(bench: Bench) -> bool:
    """Whether single photos meet their own references only once one side is centred.

    This sees through a head that normalises first. A dot product has no centre to meet at.
    """
    head, photos, labels = bench.head, bench.embeddings()[:CLASSES], bench.labels[:CLASSES]
    with suppress(Exception):  # It may need more photos than these, and must work unprepared.
        (prepared := copy.deepcopy(head)).prepare(photos.clone(), labels.clone())
        calls.fit_soundly(prepared, photos.clone(), labels.clone())
        head = prepared
    memory = calls.fit(head, photos.clone(), labels.clone())
    if calls.scores_each_photo(head) or memory.metric == "dot":
        return False
    owners = labels if memory.classes is None else memory.classes
    queries, references = project(memory, photos)[owners], memory.references

    def cosine(first: Tensor, second: Tensor) -> float:
        return float(torch.cosine_similarity(first, second).min())

    centred = (
        cosine(queries - queries.mean(0), references),
        cosine(queries, references - references.mean(0)),
    )
    return cosine(queries, references) < 0.98 and max(centred) > 0.999
