"""Compiling generated source with Numba, and keeping the result on disk.

Numba caches only functions from real files. Each source is written once, atomically, under a name
made from its content, so processes that start together can only write the same bytes.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import platformdirs

from lossmith.kernels import vector_maths

_lock = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("LOSSMITH_CACHE") or platformdirs.user_cache_dir("lossmith"))


def compile_kernel(source: str, modules: Sequence[str]) -> Callable[..., None]:
    """The compiled `kernel(cells, rows)` that `source` defines."""
    ours = [name for name in modules if Path(__file__).with_name(f"{name}.py").exists()]
    imports = [f"from lossmith.kernels import {m}" if m in ours else f"import {m}" for m in modules]
    # Numba does not notice a change in the functions that a cached kernel calls.
    text = "\n".join([f"# built on {_fingerprint()}", *imports, "", "", source])
    name = f"lossmith_kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in sys.modules:
            try:
                _load(name, text, _written(name, text))
            except (OSError, RuntimeError):  # nowhere to write: compile for this process alone
                _load(name, text, None)
        return sys.modules[name].kernel


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*_maths.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _written(name: str, text: str) -> Path:
    path = cache_folder() / f"{name}.py"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".partial", delete=False) as partial:
            partial.write(text)
        # Numba's index is valid for one time stamp, which a second writer must not change.
        os.utime(partial.name, (1e9, 1e9))
        Path(partial.name).replace(path)
    return path


def _load(name: str, text: str, path: Path | None) -> None:
    module: Any = types.ModuleType(name)
    exec(compile(text, str(path or "<lossmith>"), "exec"), vars(module))
    sys.modules[name] = module  # Numba imports the module by name when it reads its cache
    try:
        jit = numba.njit("void(float64[::1], int64)", cache=path is not None, **vector_maths.OPTIONS)
        module.kernel = jit(module.kernel)
    except BaseException:
        del sys.modules[name]
        raise
