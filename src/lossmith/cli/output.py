"""What the commands print. Names and levels come from users' files, so they are never read as markup."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON. A number that is not finite is null.")]


def show(text: object) -> None:
    print(harmless(str(text), sys.stdout))


def tell(kind: str, message: str) -> None:
    """A line that is not part of the result."""
    print(harmless(f"{kind}: {message}", sys.stderr), file=sys.stderr)


def show_json(value: Any) -> None:
    print(json.dumps(plain(value), indent=2, allow_nan=False))


def present(result: Any, as_json: bool) -> None:
    """Print a result of the library's that has both a text and a dict."""
    if as_json:
        show_json(result.as_dict())
    else:
        show(result)


def plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def harmless(text: str, stream: Any) -> str:
    """Control characters spelled out, as is whatever the stream's encoding lacks."""
    spelled = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return spelled.encode(encoding, "backslashreplace").decode(encoding)
