"""The inner step of a dense cross product, with its sums held in vector registers.

BLAS has no weighted symmetric product, and on tall, narrow matrices its general one does twice the work. LLVM does not
find this arrangement by itself, so it is spelled out in vector types, which it maps to whatever processor it has.
"""

from __future__ import annotations

import itertools
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A tile is HEIGHT lines of up to three vectors of LANES numbers: three quarters of the processor's registers.
LANES = HEIGHT = 8 if binding.get_host_cpu_features().get("avx512f") else 4

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_ZEROS, _FIRST_LANE = ir.Constant(_VECTOR, None), ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)


def _tile(vectors: int) -> Any:
    """out[line + a, cell + b] += the sum over i < count of left[first + i, line + a] * right[i, cell + b].

    `right` and `out` are padded to whole tiles. Lines beyond the last column of `left` repeat it.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, count, line, cell = args[3:]
        left, right, out = (
            context.make_array(kind)(context, builder, a) for kind, a in zip(signature.args, args[:3], strict=False)
        )
        left_kind, right_kind, out_kind = signature.args[:3]

        def plus(index: Any, step: int) -> Any:
            return builder.add(index, index.type(step))

        def vector_at(kind: Any, array: Any, row: Any, k: int) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, kind, array, [row, plus(cell, k * LANES)])
            return builder.bitcast(pointer, _VECTOR.as_pointer())

        last = plus(builder.extract_value(left.shape, 1), -1)
        wanted = [plus(line, a) for a in range(HEIGHT)]
        columns = [builder.select(builder.icmp_signed("<", column, last), column, last) for column in wanted]
        places = itertools.product(range(HEIGHT), range(vectors))
        sums = {place: cgutils.alloca_once_value(builder, _ZEROS) for place in places}
        with cgutils.for_range(builder, count) as loop:
            loaded = [builder.load(vector_at(right_kind, right, loop.index, k), align=8) for k in range(vectors)]
            row = builder.add(first, loop.index)
            for a, column in enumerate(columns):
                value = builder.load(cgutils.get_item_pointer(context, builder, left_kind, left, [row, column]))
                value = context.cast(builder, value, left_kind.dtype, types.float64)
                spread = builder.shuffle_vector(
                    builder.insert_element(_ZEROS, value, line.type(0)), _ZEROS, _FIRST_LANE
                )
                for k in range(vectors):
                    product = builder.fmul(spread, loaded[k], flags=["contract"])
                    builder.store(builder.fadd(builder.load(sums[a, k]), product, flags=["contract"]), sums[a, k])
        for (a, k), total in sums.items():
            pointer = vector_at(out_kind, out, wanted[a], k)
            builder.store(builder.fadd(builder.load(pointer, align=8), builder.load(total)), pointer, align=8)

    def tile(context: Any, left: Any, right: Any, out: Any, first: Any, count: Any, line: Any, cell: Any) -> Any:
        return types.void(left, right, out, *[types.intp] * 4), generate

    return intrinsic(tile)


narrow_tile, middle_tile, wide_tile = _tile(1), _tile(2), _tile(3)
