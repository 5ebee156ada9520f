"""Walking a forest, compiled. The arguments are the fields of `learned.Forest`."""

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
    for tree in range(len(roots)):
        for i in range(len(x)):
            node = roots[tree]
            while node >= 0:
                node = children[node, int(x[i, columns[node]] > thresholds[node])]
            out[i, outputs[tree]] += values[~node]
