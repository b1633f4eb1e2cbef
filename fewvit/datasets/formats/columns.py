"""What the names of columns say about them."""

import re
from collections.abc import Sequence

from fewvit.datasets.formats.source import NoLabelsError
from fewvit.errors import listing
from fewvit.images.decoding import SUFFIXES

# Usual names in tiers, of which an earlier one wins.
FILE_NAMES = (
    {"filename", "file", "path", "filepath", "imagepath", "imgpath", "imagefile", "fname"},
    {"image", "img", "photo", "picture", "imagename", "imagefilename", "images", "files"},
    {"imageid", "id", "imgid", "imgname", "photoid", "idcode"},
)
PLAINLY_LABEL = {"label", "labels"}
CLASS_NAMES = PLAINLY_LABEL | {"class", "classname", "labelname", "category", "categoryname"}
LABEL_NAMES = CLASS_NAMES | {"classes", "target", "text", "species", "product", "tag", "classid"}
# These are as likely to be the label as the names above, but give way to a column named label.
RIVAL_NAMES = {"breed", "variety", "cultivar", "subspecies", "genus", "family", "order", "taxon"}
RIVAL_NAMES |= {"scientificname", "commonname", "subcategory", "subclass", "supercategory", "sku"}
RIVAL_NAMES |= {"productname", "diagnosis", "disease", "defect", "character", "choice", "y"}
RIVAL_NAMES |= {"categoryid", "labelid", "groundtruth"}
VAGUE_NAMES = {"name", "individual", "individualid", "identity"}  # Rivals of the above too.
FOLDER_NAMES = re.compile(r"(sub|image)?(folder|dir(ectory)?)(name|path)?|(relative)?path")
GROUP_NAMES = {"group", "groupid", "groups"}
SPLIT_NAMES = {"split", "set", "subset"}
NEVER_LABEL = re.compile(
    r"|unnamed\d*|index|(annotation|task)?id|(image|img|original)?(width|height)|(file)?size|bytes"
    r"|notes?|comments?|date|time(stamp)?|(created|updated)at|leadtime|annotator|fold|isvalid"
    r"|licen[cs]e|credits?|author|photographer|source|url|md5|sha\d+|hash|lat(itude)?|lon(gitude)?"
    r"|(weight|mass|length|area|temp(erature)?|price|cost|duration)(in)?(k?g|[cm]?m|[cfs]|usd|eur)?"
    r"|score|confidence|quantity|description|caption|datetime|(sub)?(folder|dir(ectory)?)(name)?"
)
LABEL_IF_ALONE = re.compile(r"id|author|photographer|source|caption|(sub)?(folder|dir).*")
IMAGE_NAME = re.compile(
    rf"(?i)({'|'.join(map(re.escape, sorted(SUFFIXES)))})(\?\S*)?\s*\Z"  # A URL may have a query.
)


class RivalsError(ValueError):
    """Several columns could be the label."""

    def __init__(self, rivals: Sequence[str], where: str = "") -> None:
        self.rivals = rivals
        self.are_named = all(map(is_label_name, rivals))
        names = f"{listing([repr(name) for name in rivals[:-1]])} and {rivals[-1]!r}"
        super().__init__(
            f"{where + ': ' if where else ''}{names} could each be the label. Choose one with "
            "--label-column."
        )


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def is_label_name(name: str) -> bool:
    return key_of(name) in LABEL_NAMES | RIVAL_NAMES


def is_image_name(text: object) -> bool:
    return isinstance(text, str) and bool(IMAGE_NAME.search(text[-2000:]))


def image_columns(header: Sequence[str]) -> list[str]:
    tiers = ([name for name in header if key_of(name) in tier] for tier in FILE_NAMES)
    return next(filter(None, tiers), [])


def likely_labels(header: Sequence[str]) -> list[str]:
    """Return the columns that are named like a label, or else all that could be one."""
    keys = {name: key_of(name) for name in header}
    unfit = GROUP_NAMES | SPLIT_NAMES | ({"x", "y"} if {"x", "y"} <= {*keys.values()} else set())
    possible = [n for n in header if keys[n] not in unfit and not NEVER_LABEL.fullmatch(keys[n])]
    if len(header) == 1 and LABEL_IF_ALONE.fullmatch(keys[header[0]]):
        return list(header)
    is_plain = not PLAINLY_LABEL.isdisjoint(keys.values())
    usual = CLASS_NAMES if is_plain else LABEL_NAMES | RIVAL_NAMES
    if not is_plain and any(keys[name] in usual for name in possible):
        usual = usual | VAGUE_NAMES
    return [name for name in possible if keys[name] in usual] or possible


def named_column(header: Sequence[str], wanted: str) -> str:
    """Find what `--label-column` names, in any case."""
    matches = [name for name in header if name == wanted]
    matches = matches or [name for name in header if key_of(name) == key_of(wanted)]
    if len(matches) != 1:
        raise ValueError(
            f"--label-column {wanted!r} names {len(matches) or 'none'} of its columns: "
            f"{listing([repr(name) for name in header])}."
        )
    return matches[0]


def only_label(candidates: Sequence[str], header: Sequence[str], where: str = "") -> str:
    if len(candidates) > 1:
        raise RivalsError(candidates, where)
    if not candidates:
        raise NoLabelsError(
            f"no column looks like a label: {listing([repr(name) for name in header])}. Add a "
            "label column, or name it with --label-column."
        )
    return candidates[0]
