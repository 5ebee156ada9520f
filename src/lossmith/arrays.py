"""Names for the array types that cross the seams."""

from typing import Any, TypeAlias

import scipy.sparse
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Sparse(scipy.sparse.csr_array):
    """A sparse square matrix that stands where a dense one usually does."""

    def __len__(self) -> int:
        return self.shape[0]
