"""What the benchmarks share. Each runs the real command line, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.threads import cores

DATA = Path(os.environ.get("FEWVIT_DATA", "../shared/data")).absolute()
GROCERY = DATA / "grocery"
DOMAINS = ("grocery", "coffee", "hands", "clothing")
WORK = Path(os.environ.get("FEWVIT_WORK", Path(__file__).parent / "work")).absolute()
WORK.mkdir(parents=True, exist_ok=True)
FAST = ("--recipe", "fast")
FEWVIT = [sys.executable, "-m", "fewvit"]


class Finished(NamedTuple):
    output: str
    seconds: float
    megabytes: float  # Peak resident memory.


def run(*command: object, **environment: object) -> Finished:
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    words = [sys.executable, str(Path(__file__).with_name("watch.py")), *map(str, command)]
    process = subprocess.run(words, stdout=subprocess.PIPE, text=True, env=variables, check=False)
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(words[2:])}")
    *lines, measured = process.stdout.splitlines(keepends=True)
    return Finished("".join(lines), *map(float, measured.split()))


def fewvit(*arguments: object) -> Any:
    """Run a command, and return its JSON: one value, or a list for several lines."""
    values = [json.loads(line) for line in run(*FEWVIT, *arguments, "--json").output.splitlines()]
    return values[0] if len(values) == 1 else values


def as_flags(*options: str) -> list[str]:
    return [word for option in options for word in ("-o", option)]


def trained(name: str, data: Path, *arguments: object) -> Path:
    """Train into the work folder, unless a finished model is there. Delete it to train afresh."""
    model = WORK / name
    if not (model / "model.json").exists():
        fewvit("episode-train", data, "--out", model, "--resume", *arguments)
    show(f"{name} training", **json.loads((model / "model.json").read_text())["summary"])
    return model


def indexed(data: Path, *arguments: object) -> Path:
    index = WORK / "scratch.fv"
    fewvit("index", "build", data, "--out", index, "--force", *arguments)
    return index


def show(work: str, **figures: Any) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
    print(json.dumps({"work": work, **rounded}), flush=True)


def show_cpu() -> None:
    from fewvit.encoders.open_vino import library, this_cpu

    name = library().core.get_property("CPU", "FULL_DEVICE_NAME")
    show("cpu", name=name, cores=cores(), **this_cpu()._asdict())


def main(*parts: Any) -> None:
    """Run the parts that the command line names, or all of them."""
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - named.keys():
        raise SystemExit(f"Unknown part {unknown.pop()}. Choose from: {', '.join(named)}")
    for name in sys.argv[1:] or named:
        named[name]()
