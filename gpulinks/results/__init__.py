"""Reading and searching the output directory of a finished run."""

from gpulinks.results.results import Results, build_indexes, load
from gpulinks.results.tables import ImageHit, ParagraphHit

__all__ = ["ImageHit", "ParagraphHit", "Results", "build_indexes", "load"]
