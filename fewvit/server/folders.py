"""A folder or a zip that arrives as part of an upload, and is read as the command line reads it."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fewvit
from fewvit.server.errors import refusal
from fewvit.server.settings import MEGABYTE, Limits
from fewvit.server.uploads import Upload, decoded_pixels
from fewvit.server.worker import Outcome

AT_ONCE = 16  # Photos that one request embeds.


class Folder:
    """Its files lie in a temporary folder until the upload ends."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._files = limits, fewvit.Unpacked()
        self._dataset: Any = None
        self._oversized: list[str] = []
        self._taken = 0  # Of its examples, and as many of its scenes with no object.

    def write(self, parts: list[Upload]) -> None:
        if self._dataset:
            raise refusal("state", "This upload has been read. Send more files in another.")
        for part in parts:
            self._files.write(unquote(part.name or ""), part.content)

    def plan(self, label_column: str | None) -> dict[str, Any]:
        try:
            self._files.unzip()
            self._oversized += self._remove_oversized()
            dataset = fewvit.load_data(self._files, label_column)
            warnings = dataset.warnings()
        except fewvit.FewvitError as error:
            raise refusal(error.kind, self._without_place(str(error), *self._oversized)) from None
        self._dataset, self._taken = dataset, 0
        sizes = Counter(example.label for example in dataset.examples)
        return {
            "layout": self._without_place(dataset.layout),
            "photos": len(dataset.examples),
            "classes": dict(sorted(sizes.items())),
            "has_bad": self._has_bad(),
            "warnings": list(map(self._without_place, self._oversized + warnings)),
        }

    def hand_over(
        self, skip_bad: bool, take: Callable[[list[Any], list[Path]], Outcome]
    ) -> Outcome:
        """Give `take` a few examples, which wait on if it fails. The value is how many are left."""
        if not self._dataset:
            raise refusal("state", "This upload has not been read yet. Ask for its plan first.")
        if self._has_bad() and not skip_bad:
            raise refusal("invalid", "The plan names bad files. Mend them, or set `skip_bad`.")
        some = self._dataset.examples[self._taken : self._taken + AT_ONCE]
        backgrounds = self._dataset.backgrounds[self._taken : self._taken + AT_ONCE]
        outcome = take(some, backgrounds)
        self._taken += AT_ONCE
        total = max(len(self._dataset.examples), len(self._dataset.backgrounds))
        return outcome._replace(value=max(0, total - self._taken))

    def close(self) -> None:
        self._files.close()

    def _has_bad(self) -> bool:
        return bool(self._oversized) or self._dataset.is_wrong

    def _remove_oversized(self) -> list[str]:
        """Reading would decode each image and parse each label file, whatever that takes."""
        removed = []
        for file in sorted(filter(Path.is_file, self._files.top.rglob("*"))):
            if cause := self._excess_of(file):
                file.unlink()
                removed.append(f"Leaving out {file}, which is {cause}.")
        return removed

    def _excess_of(self, file: Path) -> str | None:
        if file.stat().st_size > (most := self._limits.body_bytes):
            return f"over the limit of {most / MEGABYTE:g} MB"
        try:
            decoded_pixels(file, self._limits)
        except fewvit.FewvitError as error:
            return str(error) if error.kind == "too large" else None
        return None

    def _without_place(self, *lines: str) -> str:
        root = self._files.root
        text = "\n".join(lines).replace(f"{root}{os.sep}", "")
        return text.replace(f"{root.parent}{os.sep}", "")
