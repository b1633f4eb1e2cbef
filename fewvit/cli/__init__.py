"""The command line: parse, call, print. Only this package knows click."""

from fewvit.cli import answering, heads, index, training  # noqa: F401 (Each adds its commands.)
from fewvit.cli.app import main as main
