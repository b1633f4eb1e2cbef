"""The library's messages, as a client should read them: with no folder, command or flag."""

import os
import re
from pathlib import Path

OWNER = "Ask whoever runs the server"
# What takes the place of a sentence that has these words. The first match counts.
ON_THE_PAGE = {
    "pillow-heif": "Save the photo as a JPEG.",
    "`pip install": f"{OWNER} to do this with the full install.",
    "`fewvit index drop`": "Put them back, or drop them in the Gallery and add them again.",
    "`fewvit index merge`": "Choose another name, or use Merge on the class's page.",
    "`fewvit index add`": "Add photos in the Gallery.",
    "`fewvit index rebuild --detect`": "Learn that under Scenes.",
    "`fewvit index build DATA`": "Draw boxes under Scenes, and learn from them.",
    "Use `fewvit index build`": "Add photos in the Gallery.",
    "`fewvit index build`": f"{OWNER} to restore it.",
    "with --recipe accurate --tune": "Start a tuning under Health, with the more accurate model.",
    "with --recipe accurate": f"{OWNER} to rebuild it, if you only want photos named.",
    "faulty ones, with": "Try it on faulty ones, under Recognise.",
    "with --tune": "Start a tuning under Health.",
    "`fewvit index rebuild` first": f"{OWNER} to rebuild it.",
    "`fewvit index rebuild`": "Put them back, and start a tuning under Health.",
    "try --recipe": "Add more to each, in the Gallery.",
    "Add photos, or run": "Add more photos in the Gallery.",
    "`fewvit index calibrate`": f"{OWNER} to calibrate it on new photos.",
    "`fewvit index refit`": "Add or move a photo to get one.",
    "`fewvit evaluate": "Try it on photos of other things, under Recognise.",
    "--names does not carry": "The new model cannot read class names, and goes by photos alone.",
    "--force": f"{OWNER} to restore a copy.",
}
# What takes the place of a flag, within a sentence that is otherwise of use.
IN_PLACE = {
    "add --label-column": "give the label column",
    "with --label-column": "as the label column",
    "--label-column": "the label column",
    "as DATA": "with only its own images",
    "in place of the folder": "along with the folder",
    "\nTo go on without these, add --skip-bad.": "",
}
FOR_A_SHELL = re.compile(
    r"`(fewvit|pip) |pip install|\s--(backbone|device|force|head|model|names|recipe|tune)\b"
)
SENTENCE = re.compile(r"\S.*?(?:\.(?=\s)|$)", re.MULTILINE)
FOLDERS = re.compile(r"(?<=[\s(])(?:/|[A-Z]:\\)(?:[^\s/\\]+[/\\])+")


def for_client(message: str, index: Path) -> str:
    message = message.replace(f"{index.parent}{os.sep}", "")
    for flag, words in IN_PLACE.items():
        message = message.replace(flag, words)
    return SENTENCE.sub(_for_the_page, FOLDERS.sub("", f" {message}")[1:])


def _for_the_page(sentence: re.Match[str]) -> str:
    if not FOR_A_SHELL.search(text := sentence[0]):
        return text
    return next((new for words, new in ON_THE_PAGE.items() if words in text), f"{OWNER}.")
