"""Finding the line of a plugin where an exception began."""

import traceback
from types import FrameType

from fewvit.errors import first_line


def fault_in_head(error: BaseException) -> str | None:
    """Describe an exception that came out of a head's own code. For any other, return None."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if _is_method_of_head(frame):
            head, code = type(frame.f_locals["self"]).__name__, frame.f_code
            return f"The head {head} fails in `{code.co_name}`, {_located(error, code.co_filename)}"
    return None


def fault_in_import(error: BaseException) -> str:
    """Describe an exception from importing a plugin, whose module is the first that it ran."""
    frames = traceback.extract_tb(error.__traceback__)
    return _located(error, next((f.filename for f in frames if f.name == "<module>"), ""))


def _located(error: BaseException, file: str) -> str:
    """Name the last line of a file that an exception passed, and the exception."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"at {file}:{frame.lineno}: " for frame in frames if frame.filename == file]
    return f"{places[-1] if places else ''}{type(error).__name__}: {first_line(error)}"


def _is_method_of_head(frame: FrameType) -> bool:
    """It goes by names, since importing `Head` would import torch."""
    kinds = type(frame.f_locals.get("self")).__mro__
    homes = [kind.__module__ for kind in kinds]
    if "fewvit.heads.contract" not in homes:
        return False
    return frame.f_globals.get("__name__") in homes[: homes.index("fewvit.heads.contract")]
