"""The folder that a run writes: who may use it, and what it holds at the start."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewvit.errors import FewvitError, log
from fewvit.models.model import MANIFEST, is_model
from fewvit.system.files import PathLike
from fewvit.system.outputs import Output, contents, is_empty_folder, locked
from fewvit.training import checkpoint
from fewvit.training.loop import LOG

LOG_LINES = ({"episode", "seconds", "accuracy"}, {"episode", "seconds", "loss", "lr"})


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
        output = Output(folder, force or (resume and folder.exists()), _is_run)
        output.require_free()
        if resume and not unfinished and not is_model(folder):
            log.warning(f"{folder} holds no checkpoint, so the run starts from the beginning.")
        yield output, checkpoint.read_run(folder) if resume and unfinished else None


def require_no_other_model(output: Output) -> None:
    """By the end the folder holds this run's files, so only the model's place can be judged."""
    manifest = output.path / MANIFEST
    if manifest.exists() and not (output.force and is_model(output.path)):
        raise FewvitError(
            f"{manifest} appeared during training, and was left alone. Move it away, and add "
            "--resume to finish this run."
        )


def _is_run(folder: Path) -> bool:
    return (
        is_empty_folder(folder)
        or is_model(folder)
        or checkpoint.is_in(folder)
        or _holds_only_a_log(folder)
    )


def _holds_only_a_log(folder: Path) -> bool:
    """That is all that a run leaves if it stops before its first checkpoint."""
    if not (folder / LOG).is_file() or contents(folder) != {LOG}:
        return False
    try:
        lines = [json.loads(line) for line in (folder / LOG).read_bytes().splitlines()]
        return bool(lines) and all(line.keys() in LOG_LINES for line in lines)
    except (ValueError, AttributeError):
        return False
