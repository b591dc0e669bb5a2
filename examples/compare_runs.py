"""Puts two runs of examples/train.py side by side: compare_runs.py FOLDER FOLDER

Exits with an error if their first steps differ. Later ones may: a token that is within rounding of
two experts can go to either, and from there on two runs drift apart.
"""

import json
import sys
from pathlib import Path
from typing import Any

FIRST_STEPS, TOLERANCE = 5, 1e-4


def read(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def main(first: Path, second: Path) -> None:
    steps = list(zip(read(first), read(second), strict=False))
    gaps = [abs(one["norm"] / other["norm"] - 1) for one, other in steps]
    row = "{:>5}  {:>10}  {:>10}  {:>10}  {:>10}  {:>10}".format
    print(f"\n{'':5}  {'loss':^22}  {'gradient norm':^22}".rstrip())
    print(row("step", *(first.name, second.name) * 2, "differs by"))
    for index in sorted({0, 1, 4, 9, *range(24, len(steps), 25), len(steps) - 1}):
        if index < len(steps):
            numbers = (f"{run[name]:.6f}" for name in ("loss", "norm") for run in steps[index])
            print(row(steps[index][0]["step"], *numbers, f"{gaps[index]:.0e}"))
    agreeing = next((index for index, gap in enumerate(gaps) if gap > TOLERANCE), len(gaps))
    summary = f"The norms agree within {TOLERANCE:g} for the first {agreeing} of {len(gaps)} steps."
    if agreeing < min(FIRST_STEPS, len(gaps)):
        sys.exit(summary)
    print(summary)
    if agreeing < len(gaps):
        print("Then rounding has sent a token to another expert, and the runs drift apart.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
