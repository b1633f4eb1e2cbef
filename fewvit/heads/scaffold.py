"""`fewvit heads new`: a package to start from."""

import re
from pathlib import Path

from fewvit.errors import FewvitError
from fewvit.files import PathLike, write_together
from fewvit.heads import registry
from fewvit.outputs import begins_with, claim_folder

MARK = "# Started with `fewvit heads new`."

HEAD = '''\
import torch
from torch import Tensor, nn

from fewvit import Head, Memory, class_means


class {kind}(Head):
    """Cosine similarity to class means, with a learned scale."""

    def __init__(self, scale: float = 10.0) -> None:  # Set it with -o scale=20.
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        """Turn a support set, (images, width) and (images,), into a memory."""
        prototypes = class_means(nn.functional.normalize(embeddings), labels)
        return Memory(prototypes, metric="cosine", scale=self.scale, normalize=True)
'''

TEST = """\
import fewvit
from {module} import {kind}


def test_the_head_keeps_the_contract():
    fewvit.check_head({kind})
"""

PROJECT = """\
{mark}
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{package}"
version = "0.1.0"
description = "The {name} head for fewvit"
requires-python = ">=3.11"
# fewvit is not listed: it loads this package, and is not on PyPI to be fetched by name.
dependencies = []

[project.entry-points."fewvit.heads"]
{name} = "{module}:{kind}"

[tool.hatch.build.targets.wheel]
include = ["/{module}.py"]

[tool.pytest.ini_options]
pythonpath = ["."]
"""


def write_package(name: str, out: PathLike, force: bool) -> Path:
    """Write the package into `out`, and return the path of its head."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise FewvitError(f"{name!r} cannot name a head. Use letters and digits, as in my-head.")
    words = re.split(r"[_-]", name.lower())
    package, module = "-".join(["fewvit", "head", *words]), "_".join(["fewvit", "head", *words])
    for plugin in registry.plugins():
        if plugin.name == name and plugin.provider != package:
            raise FewvitError(
                f"{plugin.provider} already provides a head {name!r}. Choose another name."
            )
    kind = "".join(word.capitalize() for word in words) + "Head"
    names = {"mark": MARK, "name": name, "package": package, "module": module, "kind": kind}
    templates = {"pyproject.toml": PROJECT, f"{module}.py": HEAD, f"tests/test_{module}.py": TEST}
    files = {file: text.format_map(names).encode() for file, text in templates.items()}
    with claim_folder(out, force, _is_scaffold) as output:
        write_together(output.path, files)
    return output.path / f"{module}.py"


def _is_scaffold(folder: Path) -> bool:
    return begins_with(folder / "pyproject.toml", MARK.encode())
