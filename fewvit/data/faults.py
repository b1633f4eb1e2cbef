"""Reporting what shows only once the images have been opened. Examples go by their number."""

from collections.abc import Mapping, Sequence

from fewvit.data.example import Example, caption_of
from fewvit.errors import FewvitError, complain, listing, plural


def report_unreadable(examples: Sequence[Example], errors: dict[int, str], strict: bool) -> None:
    if not errors:
        return
    lines = [f"{_name(examples, i)}: {why}" for i, why in errors.items()]
    named = "\n  " + listing(lines, 1000, "\n  ")
    if len(errors) == len(examples):
        raise FewvitError(f"None of the images can be read:{named}")
    kept = {example.label for i, example in enumerate(examples) if i not in errors}
    lost = sorted({examples[i].label for i in errors} - kept - {""})
    classes = f", which leaves none for {listing(lost)}" if lost else ""
    complain(
        f"Cannot read:{named}\nSkipping {plural(len(errors), 'unreadable image')}{classes}.", strict
    )


def report_conflicts(examples: Sequence[Example], hashes: Mapping[int, str], strict: bool) -> None:
    """Name the photos that have two labels, under any file names."""
    firsts: dict[str, int] = {}
    lines: dict[str, str] = {}
    for number, content in hashes.items():
        first = firsts.setdefault(content, number)
        if examples[first].label != examples[number].label:
            both = (f"{_name(examples, i)} as {examples[i].label!r}" for i in (first, number))
            lines.setdefault(content, " and ".join(both))
    if lines:
        named = listing(list(lines.values()), 20, "\n  ")
        complain(
            f"Found {plural(len(lines), 'photo')} under two labels. Remove the wrong copy:"
            f"\n  {named}",
            strict,
        )


def _name(examples: Sequence[Example], number: int) -> str:
    return caption_of(examples[number].image) or f"image {number}"
