"""Walking a forest, compiled. The arguments are the fields of `learned.Forest`."""

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.designs.compiled_products import jit


@jit
def add_leaves(
    x: Array,
    roots: Array,
    outputs: Array,
    columns: Array,
    thresholds: Array,
    children: Array,
    values: Array,
    out: Array,
) -> None:
    """Rows go down a tree a level at a time, so no step waits for the one before, and none is a branch to guess."""
    nodes, walking = np.empty(len(x), np.int64), np.empty(len(x), np.uint64)
    for tree in range(len(roots)):
        for i in range(len(x)):
            nodes[i], walking[i] = roots[tree], i
        count = len(x) if roots[tree] >= 0 else 0
        while count:
            going = np.uint64(0)  # unsigned positions need no check for counting from the end
            for row in walking[:count]:
                at = np.uint64(nodes[row])
                nodes[row] = child = children[at, np.uint64(x[row, np.uint64(columns[at])] > thresholds[at])]
                walking[going] = row
                going += np.uint64(child >= 0)
            count = np.int64(going)  # type: ignore[assignment]
        for i in range(len(x)):
            out[i, outputs[tree]] += values[np.uint64(~nodes[i])]
