"""Trains the example with a few corrupted batches, under a fixed limit and under each rule.

All runs of a seed see the same batches, so each is measured against a run with no corruption. Every
rule has its default options, and the fixed limit as its ceiling.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train

BURST, AFTER = 3, 10  # corrupted batches in a row, and the steps after them that are averaged
LIMITS = {
    "fixed limit": [],
    "ZClip": ["--adaptive", "zclip"],
    "AdaGC": ["--adaptive", "adagc"],
    "SkipSpikes": ["--adaptive", "skipspikes"],
}


def run(seed: int, steps: int, corrupted: set[int], options: list[str]) -> tuple[np.ndarray, int]:
    """The loss of each step, NaN for a corrupted one, and how many steps were skipped."""
    trainer = train.Trainer(train.parse(["--seed", str(seed), "--steps", str(steps), *options]))
    clean, losses = trainer.corpus.tokens, []
    garbage = np.full_like(clean, 255)  # as in a file of padding; UTF-8 never has this byte
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is a spike")
        for record in trainer.run():
            losses.append(record["loss"] if trainer.corpus.tokens is clean else np.nan)
            trainer.corpus.tokens = garbage if trainer.step in corrupted else clean
    return np.array(losses), trainer.clip.skipped_steps


def draw(losses: dict[str, np.ndarray], clean: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    whole, excess = figure.subplots(1, 2)
    whole.plot(clean.mean(0), "k", label="no corruption", linewidth=0.7)
    for name, each in losses.items():
        whole.plot(each.mean(0), label=name, linewidth=0.7)
        excess.plot((each - clean).mean(0), linewidth=1)
        excess.fill_between(
            range(each.shape[1]), (each - clean).min(0), (each - clean).max(0), alpha=0.15
        )
    whole.set(title="Loss on the sound batches", xlabel="step")
    whole.legend(fontsize="small")
    excess.set(title="Loss added, and the seeds' range", xlabel="step")
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--bursts", type=int, nargs="+", default=[120, 180], metavar="STEP")
    parser.add_argument("--chart", type=Path, default=Path("limits.png"))
    options = parser.parse_args(arguments)
    if not all(0 < each <= options.steps - BURST - AFTER for each in options.bursts):
        parser.error(f"--bursts must lie between 1 and {options.steps - BURST - AFTER}")
    corrupted = {start + index for start in options.bursts for index in range(BURST)}
    after = [start + BURST + index for start in options.bursts for index in range(AFTER)]
    seeds = range(options.seeds)

    clean, losses = np.array([run(seed, options.steps, set(), [])[0] for seed in seeds]), {}
    print(
        f"| limit | loss added in the {AFTER} steps after | in the last {AFTER} | steps skipped |"
    )
    print("|---" * 4 + "|")
    for name, given in tqdm(LIMITS.items(), disable=None):
        runs = [run(seed, options.steps, corrupted, given) for seed in seeds]
        losses[name] = np.array([each for each, _ in runs])
        excess = losses[name] - clean
        means = (excess[:, after].mean(1), excess[:, -AFTER:].mean(1))
        cells = [f"{m.mean():.3f} ({m.min():.3f} to {m.max():.3f})" for m in means]
        print(f"| {name} | {' | '.join(cells)} | {np.mean([count for _, count in runs]):.1f} |")
    draw(losses, clean, options.chart)


if __name__ == "__main__":
    main()
