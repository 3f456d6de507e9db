import sys

from gpulinks.cli.main import main

sys.exit(main())
