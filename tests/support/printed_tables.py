"""Runs the benchmarks' scripts, and reads the Markdown tables that they print."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def rows_of(text):
    """The cells of every table's rows, without the titles."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [
        line[2:-2].split(" | ")
        for line, following in zip(lines, [*lines[1:], ""], strict=True)
        if "|---" not in line + following
    ]


def printed_rows(command):
    options = {"capture_output": True, "text": True, "timeout": 200}
    result = subprocess.run([sys.executable, *command.split()], cwd=ROOT, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return rows_of(result.stdout)
