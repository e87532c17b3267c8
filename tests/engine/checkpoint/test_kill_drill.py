import subprocess
import sys

import pytest

from tests.engine.runs import ROOT


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])])
def test_no_sample_is_lost_or_repeated(kills):
    command = [sys.executable, ROOT / "benchmarks/kill_drill/run.py", "--kills", str(kills)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and f": 0 of {30 * (kills + 1)} steps differ" in done.stdout, (
        done.stdout + done.stderr
    )
