"""A picture of how training went."""

import io
from typing import Any

CURVES = "curves.png"


def draw_curves(log: list[dict[str, Any]], best_episode: int, validation: str | None) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = {"loss": "Training loss"} | (
        {"accuracy": f"Accuracy on {validation}"} if validation else {}
    )
    for axes, (key, title) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        points = {line["episode"]: line[key] for line in log if key in line}
        axes.plot(list(points), list(points.values()), marker=".")
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Episode")
        axes.grid(alpha=0.3)
        if key == "loss":
            _draw_terms(axes, log)
        else:
            axes.plot(best_episode, points[best_episode], "o", color="tab:orange", label="kept")
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.legend()
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def _draw_terms(axes: Any, log: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for line in log for name in line.get("terms", {})))
    if len(names) < 2:
        return
    for name in names:
        lines = [line for line in log if name in line.get("terms", {})]
        values = [line["terms"][name] for line in lines]
        axes.plot([line["episode"] for line in lines], values, linewidth=1)
    for text in axes.legend(axes.lines, ["total", *names], fontsize=8).get_texts():
        text.set_parse_math(False)
