"""Cutting an OpenVINO model into stages, which run in turn and pass their values on by name."""

from collections import defaultdict
from typing import Any

LAYER_NORM = "MVN"
GIVEN = -1  # The stage that the pixels come from.


def in_stages(ov: Any, model: Any, count: int, head_apart: bool) -> list[Any]:
    """Share the layers among so many models. The head is all from the last layer norm on."""
    depths = _depths(model)
    deepest, last = max(1, *depths.values()), count if head_apart else count - 1
    stage_of = {name: min(count * depth // deepest, last) for name, depth in depths.items()}
    stage_of[model.input().node.name] = GIVEN
    takes, gives = defaultdict[int, dict[str, Any]](dict), defaultdict[int, dict[str, Any]](dict)
    outputs = [result.input_value(0) for result in model.get_results()]
    for value in outputs + _residual(model, depths):
        gives[stage_of[value.node.name]][_name(value)] = value
    for operation in model.get_ordered_ops():
        for port in operation.inputs():
            value, stage = port.get_source_output(), stage_of.get(operation.name, GIVEN)
            if (earlier := stage_of.get(value.node.name, stage)) != stage:
                gives[earlier][name := _name(value)] = value
                taken = takes[stage].setdefault(name, _parameter_for(ov, value))
                port.replace_source_output(taken.output(0))
    return [ov.Model([*gives[n].values()], [*takes[n].values()]) for n in sorted(takes)]


def _depths(model: Any) -> dict[str, int]:
    """Count the layer norms on the way to each operation that depends on the pixels."""
    depths = {model.input().node.name: 0}
    for operation in model.get_ordered_ops():
        sources = (value.node.name for value in operation.input_values())
        if before := [depths[name] for name in sources if name in depths]:
            depths[operation.name] = max(before) + (operation.get_type_name() == LAYER_NORM)
    return depths


def _residual(model: Any, depths: dict[str, int]) -> list[Any]:
    """Return the end of the residual stream, if there is one.

    OpenVINO keeps the sums that lead to an output in fp32. With this as one, where the cuts lie
    changes no rounding.
    """
    norms = [op for op in model.get_ops() if op.get_type_name() == LAYER_NORM and op.name in depths]
    states = [norm.input_value(0) for norm in sorted(norms, key=lambda norm: depths[norm.name])]
    return [state for state in states if state.partial_shape == states[0].partial_shape][-1:]


def _name(value: Any) -> str:
    if not value.names:
        value.set_names({f"{value.node.name}:{value.index}"})
    return str(value.any_name)


def _parameter_for(ov: Any, value: Any) -> Any:
    parameter = ov.op.Parameter(value.element_type, value.partial_shape)
    parameter.output(0).set_names({value.any_name})
    return parameter
