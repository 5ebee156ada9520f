"""The losses on the way to a fit, whichever solver made it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from lossmith.records import record


@record("history")
class History(Sequence[float]):
    """The mean `training` loss after each of `steps`, and the `held_out` loss if rows were held out.

    `best` is the position of the entry that early stopping kept. As a sequence, a history is its training losses.
    """

    training: tuple[float, ...]
    steps: tuple[int, ...]
    held_out: tuple[float, ...] = ()
    best: int | None = None

    @staticmethod
    def of(losses: Iterable[float]) -> History:
        """A history with an entry for every step."""
        training = tuple(losses)
        return History(training, tuple(range(len(training))))

    def __getitem__(self, index: Any) -> Any:
        return self.training[index]

    def __len__(self) -> int:
        return len(self.training)

    def table(self) -> pd.DataFrame:
        """A row per entry, indexed by step."""
        columns = {"training": self.training} | ({"held_out": self.held_out} if self.held_out else {})
        return pd.DataFrame(columns, index=pd.Index(self.steps, name="step"))
