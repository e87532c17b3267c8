#!/usr/bin/env python
"""Train and evaluate a model on the tasks of a config: the same as `uniloader train`."""

import sys

from uniloader.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
