"""That the reference model learns to answer at a mask token, from colour and from motion."""

import re
import subprocess
import sys

import pytest

from tests.engine.runs import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_answers_on_held_out_clips_depend_on_the_clips():
    command = [sys.executable, ROOT / "benchmarks/video_learning.py", "--parts", "questions"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    scores = re.findall(r"top1 on (\w+): ([\d.]+), against ([\d.]+) with", output)
    gains = {kind: float(right) - float(shuffled) for kind, right, shuffled in scores}
    assert list(gains) == ["colour", "direction"]
    assert min(gains.values()) >= 30, gains
