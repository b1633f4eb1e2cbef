"""Finding heads by name: installed entry points, `@register`, and classes that the user passes."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Union

import fewvit
from fewvit.errors import FewvitError, first_line, require_torch, suggest
from fewvit.files import PathLike
from fewvit.options import Option, coerce, declared
from fewvit.settings import INDEX_KEYS, SETTING_NAMES, read_recipe

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from fewvit.heads.contract import Head
    from fewvit.heads.memory import Memory
    from fewvit.heads.records import Shape

HeadLike = Union[str, "type[fewvit.Head]", None]  # As a user names one.
ModelLike = Union["fewvit.Model", PathLike, None]
HeadClass = TypeVar("HeadClass", bound="type[Head]")
UNPACKAGED = "unpackaged:"


@dataclass(frozen=True)
class Plugin:
    """A named head and who provides it. Its code is imported only by `load`."""

    name: str
    provider: str
    source: Callable[[], Any]

    def load(self) -> type[Head]:
        require_torch(f"The head {self.name}")
        from fewvit.heads.contract import Head

        try:
            found = self.source()
        except (Exception, SystemExit) as error:
            raise FewvitError(
                f"The head {self.name!r} from {self.provider} fails to import: "
                f"{fault_in_import(error)}"
            ) from error
        if not (isinstance(found, type) and issubclass(found, Head)):
            raise FewvitError(f"{self.name!r} from {self.provider} does not subclass fewvit.Head.")
        return found

    def options(self) -> dict[str, Option]:
        options = declared(self.load().__init__)
        if clashes := sorted(SETTING_NAMES & options.keys()):
            raise FewvitError(
                f"The head {self.name!r} must rename its option {clashes[0]!r}: a setting "
                "has that name."
            )
        return options

    def summary(self) -> str:
        return inspect.cleandoc(self.load().__doc__ or "").partition("\n")[0]

    def separate(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort a user's options into settings and this head's own."""
        known = self.options()
        for name in sorted(values.keys() - known.keys() - SETTING_NAMES):
            raise FewvitError(
                f"Unknown option {name!r} for the head {self.name!r}. "
                + suggest(name, [*known, *SETTING_NAMES])
            )
        own = {k: coerce(k, v, known[k].kind) for k, v in values.items() if k in known}
        return {k: v for k, v in values.items() if k not in known}, own


@dataclass(frozen=True)
class HeadSpec:
    """How to make a head again. This is what models and indexes store."""

    name: str
    provider: str
    options: dict[str, Any]

    @classmethod
    def of(cls, plugin: Plugin, options: Mapping[str, Any]) -> HeadSpec:
        """Record the defaults too, so that changing one later cannot alter a saved model."""
        defaults = {name: option.default for name, option in plugin.options().items()}
        return cls(plugin.name, plugin.provider, defaults | dict(options))

    def full_options(self) -> dict[str, Any]:
        """Add any that the head has gained since this was saved, at their former values."""
        plugin = self.plugin()
        gained = {k: v for k, v in plugin.load().formerly.items() if k in plugin.options()}
        return gained | self.options

    def plugin(self) -> Plugin:
        """Find the head by name alone: a stored name is never imported as a path."""
        if plugin := _lookup(self.name):
            return plugin
        if self == PLAIN:
            return Plugin(self.name, self.provider, lambda: fewvit.Head)
        if self.provider.startswith(UNPACKAGED):
            remedy = "Pass it with --head FILE.py:Class, or register it before opening the file."
        else:
            remedy = f"Install the package {self.provider!r}."
        raise FewvitError(f"This needs the head {self.name!r} from {self.provider}. {remedy}")

    def array_fit(self) -> Callable[..., Memory] | None:
        """Return the head's fit on NumPy arrays, if its package has one."""
        for entry in _installed("fewvit.fits", name=self.name):
            if entry.dist and entry.dist.name == self.provider:
                return entry.load()
        return None

    def create(self, labels: list[str], shape: Shape, seed: int = 0) -> Head:
        from fewvit.heads.calls import seeded

        with seeded(seed):
            kind = self.plugin().load()
            try:
                head = kind(**self.full_options())
                if not hasattr(head, "training"):
                    raise ValueError("its __init__ must call super().__init__()")
                head.setup(labels, shape)
            except (TypeError, ValueError, AssertionError) as error:
                fault = None if isinstance(error, ValueError) else fault_in_head(error)
                why = fault or first_line(error)
                raise FewvitError(
                    f"The head {self.name!r} cannot start with {self.options}: {why}"
                ) from error
        return head.eval()


PLAIN = HeadSpec("", "fewvit", {})  # The base class, which embeds as the backbone does.
_registered: dict[str, Plugin] = {}


def plugins() -> list[Plugin]:
    require_torch("Choosing a head")
    installed = [
        Plugin(entry.name, entry.dist.name if entry.dist else entry.module, entry.load)
        for entry in _installed()
    ]
    return sorted([*installed, *_registered.values()], key=lambda plugin: plugin.name)


def register(name: str) -> Callable[[HeadClass], HeadClass]:
    """Make the decorated head available under `name` in this process."""

    def decorate(head: HeadClass) -> HeadClass:
        new = Plugin(name, f"{UNPACKAGED}{head.__module__}.{head.__qualname__}", lambda: head)
        for entry in _installed(name=name):
            if (entry.module, entry.attr) == (head.__module__, head.__qualname__):
                return head  # A packaged head may carry the decorator too.
        # The same class again is a notebook cell that ran twice.
        if (old := _lookup(name)) and old.provider != new.provider:
            raise _duplicate([old, new])
        _registered[name] = new
        return head

    return decorate


def find(head: str | type[Head]) -> Plugin:
    """Resolve a head that the user named: `name`, `file.py:Class`, `module:Class` or a class."""
    if isinstance(head, str) and ":" not in head:
        if plugin := _lookup(head):
            return plugin
        raise FewvitError(f"Unknown head {head!r}. {suggest(head, {p.name for p in plugins()})}")
    name = head if isinstance(head, str) else getattr(head, "__name__", repr(head))
    found = Plugin(
        name, "your code", lambda: _import(head) if isinstance(head, str) else head
    ).load()
    for plugin in _registered.values():
        if plugin.source() is found:
            return plugin
    for entry in _installed(module=found.__module__, attr=found.__name__):
        return find(entry.name)
    register(found.__name__)(found)
    return _registered[found.__name__]


def require_among(supplied: Plugin | None, names: Sequence[str], file: object) -> None:
    """Where a file is opened, `--head` only supplies its head's code. It cannot swap the head."""
    if supplied and supplied.name not in names:
        raise FewvitError(
            f"{file} uses the head {names[0]!r}, so --head {supplied.name} would change nothing. "
            "Drop it, or give it to `fewvit index build`."
        )


def _installed(group: str = "fewvit.heads", **match: Any) -> Iterable[EntryPoint]:
    from importlib.metadata import entry_points  # Slow to import, and predicting needs no head.

    return entry_points(group=group, **match)


def _lookup(name: str) -> Plugin | None:
    matches = [plugin for plugin in plugins() if plugin.name == name]
    if len(matches) > 1:
        raise _duplicate(matches)
    return matches[0] if matches else None


def _duplicate(rivals: list[Plugin]) -> FewvitError:
    providers = " and ".join(plugin.provider for plugin in rivals)
    return FewvitError(
        f"The head name {rivals[0].name!r} is claimed by both {providers}. Rename or remove one."
    )


def _import(reference: str) -> Any:
    place, _, attribute = reference.rpartition(":")
    if not place.endswith(".py"):
        return getattr(importlib.import_module(place), attribute)
    path = Path(place).resolve()
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return getattr(sys.modules[name], attribute)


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


class RecipeFile(NamedTuple):
    head: HeadLike
    options: dict[str, Any]  # Settings, and that head's options.
    for_index: dict[str, Any]
    has_other_head: bool


def load_recipe(recipe: PathLike | None, head: HeadLike) -> RecipeFile:
    """If `head` replaces the recipe's own, the options that only that one takes go."""
    keys = {} if recipe is None else read_recipe(recipe)
    keys.pop("description", None)
    if not isinstance(own := keys.pop("head", None), str | None):
        raise FewvitError(f"In the recipe {recipe}, head must be a name in quotes, not {own!r}.")
    for_index = {key: keys.pop(key) for key in INDEX_KEYS if key in keys}
    if not (head and own) or find(head).name == own:
        return RecipeFile(head or own, keys, for_index, False)
    idle = find(own).options().keys() - find(head).options().keys()
    return RecipeFile(head, {k: v for k, v in keys.items() if k not in idle}, for_index, True)
