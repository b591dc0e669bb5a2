"""Trains the example with AdamW and with Muon at a few rates, and plots each at its best.

The runs of a seed have the same start and batches. Arguments that it does not know go to the
example.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train

LOG_EVERY = 10


def run(arguments: list[str]) -> tuple[list[float], float]:
    """The mean loss of every few steps, and the held-out loss at the end."""
    records = list(train.Trainer(train.parse(arguments)).run())
    losses = np.reshape([each["loss"] for each in records], (-1, LOG_EVERY)).mean(1)
    return losses.tolist(), records[-1]["held_out_loss"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2, 3e-2])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--chart", type=Path, default=Path("optimizers.png"))
    options, others = parser.parse_known_args(arguments)
    if options.steps < LOG_EVERY or options.steps % LOG_EVERY:
        parser.error(f"--steps must be a multiple of {LOG_EVERY}")
    losses, held_out = {}, {}
    for name, rate in tqdm(list(itertools.product(train.OPTIMIZERS, options.rates)), disable=None):
        own = [*others, *f"--optimizer {name} --rate {rate} --steps {options.steps}".split()]
        runs = [run([*own, "--seed", str(seed)]) for seed in range(options.seeds)]
        losses[name, rate], held_out[name, rate] = (np.mean(e, 0) for e in zip(*runs, strict=True))
    print(f"| rate | {' | '.join(map(str, options.rates))} |\n{'|---' * (len(options.rates) + 1)}|")
    axes = Figure(figsize=(6, 3.4), layout="constrained").subplots()
    for name in train.OPTIMIZERS:
        own = {rate: held_out[name, rate] for rate in options.rates}
        print(f"| {name} | {' | '.join(f'{each:.3f}' for each in own.values())} |")
        best = min(own, key=own.__getitem__)
        steps = np.arange(LOG_EVERY, options.steps + 1, LOG_EVERY)
        axes.plot(steps, losses[name, best], label=f"{name}, at a rate of {best:g}")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    axes.figure.savefig(options.chart, dpi=90)


if __name__ == "__main__":
    main()
