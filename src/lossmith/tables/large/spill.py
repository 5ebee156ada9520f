"""Text that is parsed once, and kept on disk as typed columns."""

from __future__ import annotations

import json
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lossmith.errors import InputError
from lossmith.tables.columns import Codes, Labels, Numbers
from lossmith.tables.large.partitions import reported
from lossmith.tables.large.parts import Part


class Spill:
    """The file has no name, and so cannot be left behind. Each part is a run of NumPy arrays."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._lock, self._starts, self.rows = threading.Lock(), list[int](), 0
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as this object)
            weakref.finalize(self, self._file.close)
            for part in reported(parts):
                self._starts.append(self._file.tell())
                self._write_text([part.origin, int(part.places[0]) if part.rows else 0, part.rows, part.names])
                for name in part.names:
                    self._write(part.column(name))
                self.rows += part.rows
        except OSError as error:
            raise InputError(
                f"Cannot keep the parsed rows in {tempfile.gettempdir()!r}: {error.strerror or error}. Point TMPDIR "
                "to a larger disk, or convert the file to Parquet."
            ) from None

    def read(self) -> Iterator[Part]:
        for start in self._starts:
            with self._lock:
                self._file.seek(start)
                origin, first, rows, names = self._read_text()
                columns = {name: self._read() for name in names}
            yield Part(columns, origin, range(first, first + rows))

    def _write(self, column: Any) -> None:
        if isinstance(column, Labels):
            self._write_text({"levels": column.levels, "declared": column.declared, "doubt": column.doubt})
            np.save(self._file, column.codes.astype(np.int32))
            return
        self._write_text({"kind": column.kind, "written": isinstance(column, Codes)})
        np.save(self._file, column.values)
        if isinstance(column, Codes):
            self._write(column.written)

    def _read(self) -> Any:
        about, values = self._read_text(), np.load(self._file)
        if "levels" in about:
            return Labels(values.astype(np.intp), tuple(about["levels"]), about["declared"], about["doubt"])
        return (
            Codes(values, about["kind"], written=self._read()) if about["written"] else Numbers(values, about["kind"])
        )

    def _write_text(self, value: Any) -> None:
        np.save(self._file, np.frombuffer(json.dumps(value).encode(), np.uint8))

    def _read_text(self) -> Any:
        return json.loads(np.load(self._file).tobytes())
