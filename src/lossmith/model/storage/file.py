"""The model file: versioned JSON that holds records and nothing that runs."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import lossmith
from lossmith.errors import InputError
from lossmith.families.registry import registered_families
from lossmith.model.fitted import Model
from lossmith.model.storage.codec import Malformed, decode, encode
from lossmith.model.storage.soundness import require_sound
from lossmith.writing import write_text

FORMAT = 1
# Room for the covariance of as many coefficients as a model may have.
MAX_FILE_BYTES = 1_500_000_000
# Parsed, each value takes far more memory than its text. A long array counts as one.
MAX_VALUES = 5_000_000

_REMEDY = "Use the file as it was saved, or fit and save the model again."


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    try:
        contents = encode(model)
        decode(contents)  # so that no file is written that would not open
    except Malformed as error:
        raise InputError(f"This fit cannot be saved: {error}.") from None
    text = json.dumps(sealed(contents), indent=1, allow_nan=False) + "\n"
    _require_within_limits("The saved model", len(text), text)
    write_text(path, text)


def sealed(contents: Any) -> dict[str, Any]:
    """The whole document for an encoded model."""
    return {"lossmith": lossmith.__version__, "format": FORMAT, "checksum": _checksum(contents), "model": contents}


def load_model(path: str | os.PathLike[str]) -> Model:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Give the path of a saved model, not a {type(path).__name__}.")
    name = repr(os.fspath(path))
    document = _read(Path(path).expanduser(), name)
    if not {"lossmith", "format"} <= document.keys() or type(document["format"]) is not int:
        raise _not_a_model(name)
    if document["format"] > FORMAT:
        raise InputError(
            f"{name} has format {document['format']}, from a newer lossmith ({document['lossmith']!s:.20}). "
            f"This one reads format {FORMAT}. Upgrade lossmith."
        )
    registered_families()  # which declares their kinds of record
    try:
        if document["format"] < 1 or document.get("checksum") != _checksum(document.get("model")):
            raise Malformed("its contents do not match its checksum")
        model = decode(document.get("model"))
        if not isinstance(model, Model):
            raise Malformed("it holds no model")
        require_sound(model)
    except MemoryError:
        raise
    except Exception as error:  # values of the right types can contradict each other in any number of ways
        reason = str(error).rstrip(".?") if isinstance(error, Malformed | InputError) else "its parts do not agree"
        newer = "" if document["lossmith"] == lossmith.__version__ else ", or needs a newer lossmith"
        raise InputError(f"{name} is damaged{newer}: {reason:.300}. {_REMEDY}") from error
    return model


def _read(path: Path, name: str) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            _require_within_limits(name, os.fstat(stream.fileno()).st_size)
            opening = stream.read(1024)
            if not opening.lstrip().startswith("{"):
                raise _not_a_model(name)
            text = opening + stream.read(MAX_FILE_BYTES)
        _require_within_limits(name, len(text), text)
        return json.loads(text)
    except FileNotFoundError:
        raise InputError(f"There is no file {name}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except InputError:
        raise
    except UnicodeError:
        raise _not_a_model(name) from None
    except (ValueError, RecursionError):
        raise InputError(f"{name} is damaged or cut short: it is not valid JSON. {_REMEDY}") from None


def _not_a_model(name: str) -> InputError:
    return InputError(f"{name} is not a lossmith model. Give a file written by fit.save or lossmith fit --save.")


def _require_within_limits(what: str, size: int, text: str = "") -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{what} is too large: it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise InputError(f"{what} is too large: the limit is {MAX_VALUES:,} values.")


def _checksum(contents: Any) -> str:
    """Of the values and not their layout, so that it survives new line ends or indentation."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
