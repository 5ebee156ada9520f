"""Options that several commands share, each declared once as a field of a dataclass."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_groups(command: Callable[..., None], before: Callable[[], None]) -> Callable[..., None]:
    """The command as Typer wants it: each parameter that is a dataclass is spread into its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    spread = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        before()
        with given["reading"].connection() if "reading" in given else contextlib.nullcontext():
            command(**given)

    run.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return run
