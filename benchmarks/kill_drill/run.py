"""Kill a run again and again, resume it on 1, 2 and 3 ranks in turn, and compare it with one left alone.

Linux only. Exits with 1 if any step differs, a sample is blamed, or a process is left behind.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

STEPS_PER_KILL = 30
KINDS = list(itertools.product(("rank", "worker", "group"), (signal.SIGKILL, signal.SIGTERM), (False, True)))


def start(folder: Path, ranks: int, steps: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "uniloader", "train", "--resume", f"--num-gpus={ranks}"]
    command += [f"--config-file={Path(__file__).with_name('config.yaml')}"]
    command += [f"OUTPUT_DIR={folder}", f"SOLVER.MAX_ITER={steps}"]
    folder.mkdir(exist_ok=True)
    (folder / "progress").write_bytes(b"")
    with open(folder / "output.txt", "ab") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.001)


def session_of(run: subprocess.Popen[bytes]) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):  # it has just ended
            if os.getsid(process.pid) == run.pid and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def disturb(folder: Path, run: subprocess.Popen[bytes], ranks: int, kind: tuple, rng: random.Random) -> bool:
    """End the run in the given way. Returns whether a save was under way."""
    target, number, in_a_save = kind

    def let_run(steps: int) -> None:
        goal = (folder / "progress").stat().st_size + steps
        wait_until(lambda: (folder / "progress").stat().st_size >= goal or run.poll() is not None, "progress")
        if run.poll() is not None:
            sys.exit(f"The run ended by itself:\n{(folder / 'output.txt').read_text()[-3000:]}")

    let_run(rng.randint(1, 12))
    launcher = psutil.Process(run.pid)
    trainers = [launcher] if ranks == 1 else [child for child in launcher.children() if child.children()]
    victim = rng.choice(trainers if target == "rank" else [w for t in trainers for w in t.children()]).pid
    leftovers = set(folder.glob(".model_*"))
    if in_a_save:
        wait_until(lambda: set(folder.glob(".model_*")) - leftovers, "a save")
    else:
        time.sleep(rng.uniform(0, 0.02))
    was_saving = bool(set(folder.glob(".model_*")) - leftovers)
    os.kill(-run.pid if target == "group" else victim, number)
    if target == "worker":  # the run must outlive its worker; then it is ended all the same
        let_run(8)
        os.killpg(run.pid, number)
    run.wait(120)
    wait_until(lambda: not session_of(run), "orphans to end", 20)
    return was_saving


def finish(folder: Path, ranks: int, steps: int) -> dict[str, torch.Tensor]:
    if start(folder, ranks, steps).wait() != 0:
        sys.exit((folder / "output.txt").read_text()[-3000:])
    return torch.load(folder / "model_final.pth", weights_only=True)["model"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, steps = random.Random(args.seed), STEPS_PER_KILL * (args.kills + 1)
    kinds = [kind for _ in range(args.kills) for kind in rng.sample(KINDS, len(KINDS))]
    with tempfile.TemporaryDirectory() as scratch:
        expected, folder, in_saves = finish(Path(scratch, "alone"), 1, steps), Path(scratch, "killed"), 0
        for attempt, kind in enumerate(kinds[: args.kills]):
            ranks = 1 + attempt % 3
            run = start(folder, ranks, steps)
            try:
                was_saving = disturb(folder, run, ranks, kind, rng)
            finally:
                for process in session_of(run):
                    process.kill()
            in_saves += was_saving
            moment = " during a save" if was_saving else ""
            print(f"{attempt + 1:3}: {ranks} rank(s), {kind[1].name} to a {kind[0]}{moment}", flush=True)
        got = finish(folder, 1 + args.kills % 3, steps)
        blamed = (folder / "bad_samples.jsonl").exists()
    differing = int((got["digests"] != expected["digests"]).sum())
    gap = max(float((got[name] - expected[name]).abs().max()) for name in got if name.startswith("heads"))
    print(f"{args.kills} kills, {in_saves} during a save: {differing} of {steps} steps differ.")
    print(f"Largest difference in a weight: {gap:.1e}. Samples blamed: {'some' if blamed else 'none'}.")
    return int(differing > 0 or blamed or gap > 1e-4 or not expected["digests"].all())


if __name__ == "__main__":
    sys.exit(main())
