"""The `emospike` command."""

import atexit
import gc
import logging
import sys
from typing import Any

import click

from emospike.errors import EmospikeError
from emospike.utils.escaping import escape_control_characters
from emospike_cli.commands import bench, cross_eval, data, evaluate, export, predict, report, sweep, train
from emospike_cli.options import ARGUMENTS_KEY


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_control_characters, message.split("\n")))


def _skip_final_garbage_collection() -> None:
    # Triton, which torch's optimisers import, would report its frozen objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


class EscapingFormatter(logging.Formatter):
    """Escapes control characters, which a path or a label in a log message may contain."""

    def format(self, record: logging.LogRecord) -> str:
        return _escape_lines(super().format(record))


class CommandGroup(click.Group):
    """Records the command line, and reports user errors as one message without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS_KEY] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EmospikeError as error:
            raise click.ClickException(_escape_lines(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(_escape_lines(prefix + str(error.strerror or error))) from None
        except MemoryError:
            raise click.ClickException("out of memory; try fewer features or less data") from None


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="emospike")
def main() -> None:
    """Train, evaluate and time spiking networks that classify expressions of emotion.

    DATA is a directory, a zip archive, a manifest (CSV, TSV or xlsx), ravdess, or the synthetic demo-faces,
    demo-speech or demo-eyes.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("emospike.utils.device_selection").setLevel(logging.INFO)
    # torch and Numba create a million objects. Garbage collection over them, during import and at exit, takes a second.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_garbage_collection)


for module in (train, predict, evaluate, cross_eval, sweep, export, bench, report, data):
    main.add_command(module.command)
