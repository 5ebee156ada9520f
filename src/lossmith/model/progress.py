"""Progress on a terminal, shown only once a fit has taken long enough to wonder about."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lossmith.tables.large.partitions import watcher

_PATIENCE_SECONDS = 1.0


class _Display:
    def __init__(self, title: str) -> None:
        self.title, self.started, self.passes = title, time.monotonic(), 0
        self.status: Any = None

    def show(self, detail: str) -> None:
        if (seconds := time.monotonic() - self.started) < _PATIENCE_SECONDS:
            return
        from rich.console import Console
        from rich.text import Text

        if self.status is None:
            self.status = Console(stderr=True).status("")
            self.status.start()
        self.status.update(Text(f"{self.title}: {detail} ({seconds:.0f} s)"))


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def progress(title: str) -> Iterator[None]:
    """Within this block, reports reach the terminal. A block inside another leaves the display to the outer one."""
    if _display.get() is not None or sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    display = _Display(title)
    token = _display.set(display)
    watching = watcher.set(lambda count: display.show(f"pass {display.passes + 1}, part {count:,}"))
    try:
        yield
    finally:
        watcher.reset(watching)
        _display.reset(token)
        if display.status is not None:
            display.status.stop()


def report(detail: str, share: float | None = None) -> None:
    """Show how far the work has come, with a bar if its `share` of the most that it can take is known."""
    if (display := _display.get()) is not None:
        display.show(detail if share is None else f"[{'=' * round(20 * share):<20}] {detail}")


def report_pass(rows: int, loss: float) -> None:
    if (display := _display.get()) is not None:
        display.passes += 1
        display.show(f"pass {display.passes} over {rows:,} rows, mean loss {loss:.8g}")
