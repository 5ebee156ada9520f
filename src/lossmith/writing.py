"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lossmith.errors import InputError


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path to write, which takes the place of `target` only if the block ends without an error."""
    require_writable(target)
    path = _as_path(target)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout, cannot be replaced
            yield path
            return
        path = path.resolve()  # so that a link stays a link
        scratch = path.with_name(f".lossmith-{secrets.token_hex(8)}{path.suffix}")
        try:
            scratch.touch()
            if path.exists():
                shutil.copymode(path, scratch)
            yield scratch
            with scratch.open("ab") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {os.fspath(target)!r}: {error.strerror or error}.") from None


@contextmanager
def new_folder(target: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch folder to fill, which becomes `target` only if the block ends without an error."""
    path = _as_path(target).resolve()
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{os.fspath(target)!r} exists already, and is not an empty folder. Give a new name.")
    scratch = path.with_name(f".lossmith-{secrets.token_hex(8)}")
    try:
        scratch.mkdir()
        yield scratch
        if path.exists():
            path.rmdir()
        scratch.rename(path)
    except OSError as error:
        raise InputError(f"Cannot write {os.fspath(target)!r}: {error.strerror or error}.") from None
    finally:
        if scratch.exists():
            # Once it has another name, a writer that is still at work can add nothing to it.
            shutil.rmtree(scratch.rename(scratch.with_suffix(".old")), ignore_errors=True)


def _as_path(target: str | os.PathLike[str]) -> Path:
    if not isinstance(target, str | os.PathLike) or not os.fspath(target) or "\0" in str(target):
        raise InputError(f"Give the name of a file to write, not {target!r:.60}.")
    return Path(os.path.expanduser(target))  # noqa: PTH111  (which leaves an unknown ~name as it is)


def means_folder(target: str | os.PathLike[str]) -> bool:
    """Whether a path is a folder, or is written as one."""
    return _as_path(target).is_dir() or os.fspath(target).endswith(("/", os.sep))


def require_apart(outputs: Iterable[str | os.PathLike[str]], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse an output that would take the place of an input, or of another output."""
    taken = {Path(name).expanduser().resolve() for name in inputs}
    for name in outputs:
        if (path := _as_path(name).resolve()) in taken:
            raise InputError(f"Writing {os.fspath(name)!r} would replace a file that is in use. Give another name.")
        taken.add(path)


def write_text(target: str | os.PathLike[str], text: str) -> None:
    """Write `text` as UTF-8, atomically."""
    with replacing(target) as scratch:
        scratch.write_text(text, encoding="utf-8")


def require_writable(target: str | os.PathLike[str]) -> None:
    """Refuse a path that cannot be written, which is worth knowing before a long fit."""
    path = _as_path(target)
    if path.is_dir():
        raise InputError(f"Cannot write {os.fspath(target)!r}: it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {os.fspath(target)!r}: there is no folder {str(path.parent)!r}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {os.fspath(target)!r}: permission is denied.")
