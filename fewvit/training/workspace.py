"""A hidden folder beside the output, from which an interrupted tuning goes on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from fewvit.errors import log
from fewvit.files import PARTIAL
from fewvit.training import checkpoint

FINISHED = "finished.safetensors"


def folder_beside(out: Path) -> Path:
    return out.with_name(f".{hashlib.sha256(os.fsencode(out.name)).hexdigest()[:16]}.fewvit-tuning")


@contextmanager
def resumable(out: Path) -> Iterator[None]:
    """Keep any tuning's work until the block has ended well."""
    folder = folder_beside(out)
    try:
        yield
    except KeyboardInterrupt:
        if (folder / FINISHED).exists():
            log.warning("Stopped. Run the same command again to resume the tuning.")
        raise
    with suppress(OSError):
        for path in folder.iterdir():
            if path.name in (FINISHED, checkpoint.NAME) or path.suffix == PARTIAL:
                path.unlink()
        folder.rmdir()


class Workspace:
    """What finished runs gave, and the seconds they took. Only the same `job` finds them again."""

    def __init__(self, folder: Path, job: str, seconds: float) -> None:
        self.folder, self._job, self.seconds = folder, job, seconds
        self.results: dict[str, Tensor] = {}
        if (folder / FINISHED).exists():
            self._resume()
        self._save()

    def record(self, results: dict[str, Tensor], seconds: float) -> None:
        self.results |= results
        self.seconds += seconds
        self._save()

    def run_for(self, stage: str) -> checkpoint.Run:
        """Return the stage's unfinished run, or a new one."""
        asked = checkpoint.Asked({}, {}, [], f"{self._job} {stage}")
        if (self.folder / checkpoint.NAME).exists():
            try:
                if (run := checkpoint.read_run(self.folder)).asked == asked:
                    return run
            except checkpoint.BrokenSealError as error:
                log.warning(f"Starting this run again, since its checkpoint is unusable: {error}.")
        return checkpoint.Run(asked)

    def _resume(self) -> None:
        try:
            record, results = checkpoint.read(self.folder / FINISHED)
        except checkpoint.BrokenSealError as error:
            log.warning(f"Tuning starts again, since its saved work is unusable: {error}.")
            return
        if record["job"] == self._job:
            log.info("Resuming an interrupted tuning.")
            self.results, self.seconds = results, record["seconds"]
        else:
            log.info("An interrupted tuning had other photos or options, so this starts afresh.")

    def _save(self) -> None:
        record = {"job": self._job, "seconds": self.seconds}
        checkpoint.write(self.folder / FINISHED, record, self.results)
