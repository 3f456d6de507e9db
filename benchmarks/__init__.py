"""The benchmarks behind the docs. Each verifies its result and is then timed against its peers."""

import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("gpulinks_kernels") is None:  # running from a source tree without installation
    sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
