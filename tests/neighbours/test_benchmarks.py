"""The benchmarks that need PyTorch run, and their figures of memory hold."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.transformers


def printed(command):
    arguments = command.split()
    options = {"capture_output": True, "text": True, "timeout": 200}
    result = subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parents[2], **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def test_muon_alone():
    text = printed("tools/bench_muon.py --workloads few --stack 2 8 24 --counts 1 --rounds 1")
    assert "| 15 matmuls |" in text and "| PyTorch |" in text and "for 1 matrices" in text


def test_muon_on_ranks():
    text = printed("tools/launch.py 2 tools/bench_muon.py --workloads few --rounds 1")
    found = list(map(float, re.findall(r"([\d.]+) bytes of state", text)))
    assert found == pytest.approx([8 / 2, 4 / 2, 12 / 2, 6 / 2], rel=0.01)
