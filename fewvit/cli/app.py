"""The `fewvit` command, and how its errors and warnings reach the terminal."""

import io
import logging
import re
import sys
from contextlib import suppress
from typing import Any

import click

import fewvit
from fewvit import ranks
from fewvit.cli.flags import Command
from fewvit.cli.output import lines_of
from fewvit.errors import FewvitError, log
from fewvit.files import REMEDIES
from fewvit.heads.registry import fault_in_head

HELP = {"help_option_names": ["-h", "--help"], "show_default": True}
# As torch and ONNX Runtime say it.
OUT_OF_MEMORY = re.compile(r"out of memory|(can't|[Ff]ailed to) allocate memory|bad_alloc")


class Commands(click.Group):
    command_class, group_class = Command, type

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FewvitError as error:
            raise click.ClickException(lines_of(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            remedy = f" {REMEDIES[error.errno]}." if error.errno in REMEDIES else ""
            raise click.ClickException(lines_of(f"{error}.{remedy}")) from None
        except KeyboardInterrupt:
            ctx.exit(130)
        except Exception as error:
            if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
                raise click.ClickException(
                    "Out of memory. Use a smaller --backbone or -o size, or for training a lower "
                    "-o chunk."
                ) from None
            if fault := fault_in_head(error):
                raise click.ClickException(lines_of(fault)) from None
            raise


class Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        start = "\r\x1b[K" if sys.stderr.isatty() else ""  # Clear any progress bar.
        with suppress(OSError):  # A log on a full disk must not stop the work.
            click.echo(start + prefix + lines_of(record.getMessage()), err=True)


@click.group("fewvit", cls=Commands, context_settings=HELP)
@click.version_option(fewvit.__version__, prog_name="fewvit")
def main() -> None:
    """Recognise images from a few photos of each class.

    `fewvit index build DATA --out INDEX` makes a recogniser, and `fewvit predict INDEX IMAGE` uses
    it. To try it with no photos of your own, run `fewvit demo`.

    DATA is a folder with one subfolder per class, or a label file (a table, or a labelling
    tool's export), or a folder or zip that holds one. INDEX is the file that a recogniser is kept
    in.
    """
    log.handlers, log.propagate = [Stderr()], False
    log.setLevel(logging.INFO if ranks.current().leads else logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
