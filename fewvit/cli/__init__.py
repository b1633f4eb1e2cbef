"""The command line: parse, call, print. Only this package knows click."""

from fewvit.cli.app import main

__all__ = ["main"]
