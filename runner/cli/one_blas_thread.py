"""Has numpy's OpenBLAS start no threads in a command's own process.

Our matrices are small, and each thread spins for a tenth of a second when it starts. The variable is set only while
numpy loads, because a measured run must not inherit it.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

VARIABLE = "OPENBLAS_NUM_THREADS"


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        os.environ[VARIABLE] = "1"
        try:
            super().exec_module(module)
        finally:
            del os.environ[VARIABLE]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if name != "numpy" or VARIABLE in os.environ or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = _Loader(name, str(spec.origin))
        return spec


def when_numpy_loads() -> None:
    """Help and refusals never load it."""
    sys.meta_path.insert(0, _Finder())
