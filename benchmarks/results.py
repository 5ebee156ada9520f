"""The outcome of each race, and the tables of the manual's page on speed."""

import json
from dataclasses import asdict, dataclass

from harness import SIZES


@dataclass
class Result:
    name: str
    rows: int | None
    target: float | None
    seconds: float
    peer: str | None = None  # the fastest that counts
    peer_seconds: float | None = None
    peer_stopped: bool = False
    beaten: bool = False  # some peer reached a better score

    def add_peer(self, name, seconds, stopped=False):
        if self.peer is None or seconds < self.peer_seconds:
            self.peer, self.peer_seconds, self.peer_stopped = name, seconds, stopped

    def ratio(self):
        """The speed-up, in bold where it misses the target."""
        ratio = self.peer_seconds / self.seconds
        text = (">" if self.peer_stopped else "") + (f"{ratio:.2g}x" if ratio < 10 else f"{ratio:,.0f}x")
        return (f"**{text}**" if ratio < (self.target or 0) else text) + (" (a peer scored better)" * self.beaten)

    def append_to(self, path):
        with path.open("a") as file:
            print(json.dumps(asdict(self)), file=file)

    @classmethod
    def read(cls, path):
        """The latest result of each case."""
        results = [cls(**json.loads(line)) for line in path.read_text().splitlines()]
        return list({(result.name, result.rows): result for result in results}.values())


def size_name(rows):
    return f"{rows // 10**6}M" if rows >= 10**6 else f"{rows // 1000}k" if rows >= 1000 else str(rows)


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.01 else f"{seconds * 1e3:.2g}"


def table(heads, lines):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [heads, ["---"] * len(heads), *lines])


def single_line(result):
    peer = [f"{result.peer} {milliseconds(result.peer_seconds)}", result.ratio()] if result.peer else ["none", ""]
    return [result.name, milliseconds(result.seconds), *peer, f"{result.target:.3g}x" if result.target else ""]


def matrix_line(name, by_rows):
    def cell(result):
        return milliseconds(result.seconds) + (f", {result.ratio()}" if result.peer else "")

    peers = dict.fromkeys(result.peer for result in by_rows.values() if result.peer)
    return [name, *(cell(by_rows[rows]) if rows in by_rows else "" for rows in SIZES), "; ".join(peers)]


def tables(results):
    lines = {}
    for result in results:
        if result.rows:
            lines.setdefault(result.name, {})[result.rows] = result
    parts = []
    if singles := [single_line(result) for result in results if not result.rows]:
        parts.append(table(["Case", "lossmith, ms", "Fastest peer, ms", "Ratio", "Aim"], singles))
    if lines:
        heads = ["ms, and ratio", *(f"{size_name(rows)} rows" for rows in SIZES), "Fastest peer"]
        parts.append(table(heads, [matrix_line(name, by_rows) for name, by_rows in lines.items()]))
    return "\n\n".join(parts)
