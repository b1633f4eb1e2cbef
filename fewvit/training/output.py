"""The folder that a run writes: who may use it, and what it holds."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fewvit.errors import FewvitError, log
from fewvit.files import PathLike, write_whole
from fewvit.networks.model import MANIFEST, Model, is_model, write_model
from fewvit.outputs import Output, contents, is_empty_folder, locked
from fewvit.training import checkpoint

LOG = "metrics.jsonl"
LOG_LINES = ({"episode", "seconds", "accuracy"}, {"episode", "seconds", "loss", "lr"})
CURVES = "curves.png"


@contextmanager
def claim_run(
    out: PathLike | None, resume: bool, force: bool
) -> Iterator[tuple[Output | None, checkpoint.Run | None]]:
    """Yield the folder, if there is to be one, and the run to continue, if there is one."""
    if out is None:
        if resume:
            raise FewvitError("resume=True needs the `out` folder of the run to continue.")
        yield None, None
        return
    folder = Path(out)
    with locked(folder):
        unfinished = checkpoint.is_in(folder)
        if unfinished and not (resume or force):
            raise FewvitError(
                f"{out} holds an unfinished run. Add --resume, or --force to start again."
            )
        was_a_run = is_model(folder) or _holds_a_log(folder)
        if not unfinished and was_a_run and (folder / checkpoint.NAME).exists():
            raise FewvitError(f"{folder / checkpoint.NAME} is damaged. Delete it to start again.")
        output = Output(folder, force or (resume and folder.exists()), _is_run)
        output.require_free()
        if resume and not unfinished and not is_model(folder):
            log.warning(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        yield output, _read_run(folder) if resume and unfinished else None


class RunFiles:
    """What a run leaves in its folder. An older model keeps its own until this one is whole."""

    def __init__(self, output: Output, run: checkpoint.Run) -> None:
        self._output, self.folder, self._run = output, output.path, run
        self._replaces = is_model(output.path)
        self._had_curves = (output.path / CURVES).exists()

    def update_log(self) -> None:
        if not self._replaces:
            self._write_log()

    def finish(self, model: Model, validation: str | None) -> None:
        folder, run = self.folder, self._run
        if (folder / MANIFEST).exists() and not (self._output.force and is_model(folder)):
            raise FewvitError(
                f"{folder / MANIFEST} appeared during training, and was left alone. Move it away, "
                "and add --resume to finish this run."
            )
        write_model(model, folder)
        self._write_log()
        if (folder / CURVES).exists() and not self._had_curves:
            log.warning(f"{folder / CURVES} appeared during training, and was left alone.")
        else:
            write_whole(folder / CURVES, draw_curves(run.log, run.best_episode, validation))
        (folder / checkpoint.NAME).unlink(missing_ok=True)

    def _write_log(self) -> None:
        lines = "".join(json.dumps(line) + "\n" for line in self._run.log)
        write_whole(self.folder / LOG, lines.encode())


def _read_run(folder: Path) -> checkpoint.Run:
    try:
        return checkpoint.read_run(folder)
    except checkpoint.BrokenSealError as error:
        raise FewvitError(
            f"Cannot resume from {folder / checkpoint.NAME}: {error}. Start again with --force."
        ) from None


def _is_run(folder: Path) -> bool:
    return (
        is_empty_folder(folder)
        or is_model(folder)
        or checkpoint.is_in(folder)
        or (_holds_a_log(folder) and contents(folder) == {LOG})  # Stopped before a checkpoint.
    )


def _holds_a_log(folder: Path) -> bool:
    if not (folder / LOG).is_file():
        return False
    try:
        lines = [json.loads(line) for line in (folder / LOG).read_bytes().splitlines()]
        return bool(lines) and all(line.keys() - {"terms"} in LOG_LINES for line in lines)
    except (ValueError, AttributeError):
        return False


def draw_curves(log: list[dict[str, Any]], best_episode: int, validation: str | None) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"loss": "Training loss", "accuracy": f"Accuracy on {validation}"}
    (panels,) = figure.subplots(1, 2 if validation else 1, squeeze=False)
    for axes, key in zip(panels, titles, strict=False):
        points = {line["episode"]: line[key] for line in log if key in line}
        axes.plot(list(points), list(points.values()), marker=".")
        axes.set_title(titles[key], fontsize=10)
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
