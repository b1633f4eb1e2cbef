"""`fewvit serve`."""

import os
from pathlib import Path
from typing import Any

import click

from fewvit.cli import flags
from fewvit.threads import cores


@click.command(cls=flags.Command)
@flags.index
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. 0 picks a free one.",
)
@click.option("--read-only", is_flag=True, help="Refuse every edit.")
@click.option("--collect", is_flag=True, help="Keep unknown and doubtful photos in the inbox.")
@flags.supply_head
@flags.device
def serve(path: str, host: str, port: int, **chosen: Any) -> None:
    """Serve an HTTP API and a page. If INDEX does not exist, start an empty one.

    If FEWVIT_TOKEN is set, clients must send it. It is required if --host is an address that
    other machines can reach.
    """
    from fewvit.server import running
    from fewvit.server.settings import Settings

    token = os.environ.get("FEWVIT_TOKEN", "").strip() or None
    running.serve(Settings(Path(path), token=token, cores=cores(), **chosen), host, port)
