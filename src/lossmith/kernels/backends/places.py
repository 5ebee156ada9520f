"""A graph that PyTorch compiles can hold numbers but not our objects, so it holds their places in a list."""

import threading
from typing import Any

KEPT: list[Any] = []
_PLACES: dict[Any, int] = {}
_KEEPING = threading.Lock()


def place_of(thing: Any) -> int:
    with _KEEPING:
        if _PLACES.setdefault(thing, len(KEPT)) == len(KEPT):
            KEPT.append(thing)
    return _PLACES[thing]
