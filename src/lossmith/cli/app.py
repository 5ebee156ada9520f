"""The commands put together, and the way that every one of them ends."""

import functools
import gc
import importlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import lossmith
from lossmith.cli.assess import compare, evaluate
from lossmith.cli.explain import derive, families
from lossmith.cli.fit import fit
from lossmith.cli.groups import with_groups
from lossmith.cli.output import tell
from lossmith.cli.predict import predict
from lossmith.errors import LossmithError, LossmithWarning


def _load_library() -> None:
    """Import the library with the garbage collector held off, which saves a small fit a fifth of its time."""
    if "numpy" not in sys.modules:  # else this is not a process of our own
        gc.disable()
        importlib.import_module("lossmith.api.public")
        gc.freeze()
        gc.enable()


_COMMANDS = {command.__name__: command for command in (fit, predict, evaluate, compare, derive, families)}


@functools.cache
def _program(chosen: str | None) -> Any:
    """Typer is slow to read options, so the commands other than the chosen one are only named."""
    app = typer.Typer(
        add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}, rich_markup_mode="markdown"
    )
    app.callback(invoke_without_command=True)(_lossmith)
    for name, command in _COMMANDS.items():
        app.command(name, help=command.__doc__)(with_groups(command, _load_library) if name == chosen else lambda: None)
    return typer.main.get_command(app)


def _lossmith(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """A loss is a likelihood: say how the data are noisy, and get the loss, its derivation and the fit.

    `lossmith fit rents.csv "rent ~ area + district" --family gamma --sigma "~ area"`
    """
    if version or context.invoked_subcommand is None:
        typer.echo(f"lossmith {lossmith.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 1 for input that cannot be used, 2 for a mistyped command, 130 if interrupted."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    program = _program(next((word for word in words if word in _COMMANDS), None))
    try:
        with _plain_warnings(), _tidy_termination():
            return program(words, prog_name="lossmith", standalone_mode=False) or 0
    except LossmithError as error:
        tell("Error", str(error))
    except OSError as error:  # such as a full disk behind standard output
        tell("Error", str(error))
    except MemoryError:
        tell("Error", "There is not enough memory. Use fewer rows, or fewer terms.")
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        tell("Error", f"{error.format_message()} See '{context.command_path if context else 'lossmith'} --help'.")
        return 2
    return 1


@contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("default", LossmithWarning)
        warnings.showwarning = lambda message, *_, **__: tell("Warning", str(message))
        yield


@contextmanager
def _tidy_termination() -> Iterator[None]:
    """Treat a request to terminate like Ctrl-C, so that scratch files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
