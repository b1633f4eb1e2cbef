"""The model that a run starts from: a pretrained backbone, or an earlier run's model."""

import copy
from collections.abc import Collection, Iterable
from contextlib import suppress

from fewvit.errors import FewvitError, log
from fewvit.heads.calls import overrides
from fewvit.heads.registry import HeadSpec
from fewvit.models.model import Model, embeds_class_token, load_weights, untrained
from fewvit.settings import Settings
from fewvit.system.files import PathLike


def open_parent(model: Model | PathLike | None) -> Model | None:
    """Return a copy of the model that `--model` names, for training to change."""
    if model is None:
        return None
    parent = copy.deepcopy(model) if isinstance(model, Model) else Model.load(model, device="cpu")
    if parent._branch:
        raise FewvitError("Training cannot start from a tuned index's model. Use --tune again.")
    return parent


def starting_model(
    settings: Settings,
    spec: HeadSpec,
    labels: Iterable[str],
    chosen: Collection[str],
    parent: Model | None,
) -> Model:
    if parent is None:
        return untrained(settings, spec, labels, chosen)
    model = Model(settings, spec, sorted(set(labels)), parent.backbone)
    model.trained_on = parent.trained_on
    model._earlier_labels = sorted({*parent.labels, *parent._earlier_labels} - {*model.labels})
    if spec.name == parent.spec.name and not _took_head_weights(model, parent):
        log.warning("The model's head was made for other labels or options, so it starts afresh.")
    if parent.spec.name != spec.name and not embeds_class_token(parent, parent.head):
        log.warning(
            f"The model's head {parent.spec.name} embeds in its own way, and {spec.name} takes "
            "only the backbone. So this run may start far below the model's accuracy."
        )
    return model


def _took_head_weights(model: Model, parent: Model) -> bool:
    """A head with classes of its own has a weight for each, which other labels cannot take over."""
    if model.labels == parent.labels or not overrides(model.head, "decode"):
        with suppress(FewvitError):
            head = copy.deepcopy(model.head)
            load_weights(head, parent.head.state_dict(), model.spec)
            model.head = head
            return True
    return False
