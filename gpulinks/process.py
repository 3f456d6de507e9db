"""Process-wide configuration for the command and for workers. The library never applies it to a caller's process."""

import sys


class _PandasImportBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("pandas is hidden from Arrow", name=name)


def disable_arrow_pandas_support() -> None:
    """Prevent Arrow from importing pandas, which it does only to test whether a list is a pandas object.

    Arrow attempts the import once and caches the failure. Other code can still import pandas afterwards.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, blocker := _PandasImportBlocker())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(blocker)
