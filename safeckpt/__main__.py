"""``python -m safeckpt``."""

import sys

from safeckpt.cli import main

if __name__ == "__main__":
    sys.exit(main())
