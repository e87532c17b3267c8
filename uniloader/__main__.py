"""`python -m uniloader`, which is what `torchrun -m` needs."""

import sys

from uniloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
