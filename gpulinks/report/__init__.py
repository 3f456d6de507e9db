"""`report.html`: a sample of a run's results in one self-contained file."""

from gpulinks.report.page import write_report

__all__ = ["write_report"]
