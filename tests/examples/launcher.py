"""Starts the ranks of each job on its standard input, and answers with their exit statuses.

They are forked from here, as importing the trainers takes far longer than a run.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import sys
import time

PATIENCE = 120


def run_rank(command, env):
    os.environ.update(env)
    sys.argv, sys.path[0] = command, os.path.dirname(command[0])
    runpy.run_path(command[0], run_name="__main__")


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in ("accelerate", "lightning", "torch._dynamo", "uniloader.loader", "uniloader.modeling"):
        importlib.import_module(module)
    context = multiprocessing.get_context("fork")
    for line in sys.stdin:
        command, envs = json.loads(line)
        ranks = [context.Process(target=run_rank, args=(command, env)) for env in envs]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.02)
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        print(json.dumps(statuses), file=answers, flush=True)


if __name__ == "__main__":
    main()
