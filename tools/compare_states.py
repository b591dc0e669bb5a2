"""Trains the example with full state, with compact state, and with moments rounded to nearest.

The runs of a seed have the same start and batches. Arguments that it does not know go to the
example, as in --config tools/one_layer.json.
"""

import argparse
import itertools
import multiprocessing
import sys
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from matplotlib.figure import Figure
from tqdm import tqdm

import paddle_moe as pm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train

STATES, BETAS = ("full", "compact", "nearest"), (0.95, 0.999)
LOG_EVERY = 10
Case = tuple[float, str, int]  # beta2, the state and the seed


def run(arguments: list[str], case: Case) -> tuple[list[float], float, float]:
    """The logged losses, and at the end the held-out loss and the mean of the second moments."""
    beta2, state, seed = case
    own = ["--beta2", str(beta2), "--seed", str(seed), "--log-every", str(LOG_EVERY)]
    pm.set_num_threads(1)
    trainer = train.Trainer(
        train.parse(arguments + own + ["--compact-state"] * (state == "compact"))
    )
    records, moments = [], {}
    for record in trainer.run():
        records += [record] if record else []
        moments = moments or {n: t for n, t in trainer.inner.state_dict().items() if "moment" in n}
        for each in moments.values() if state == "nearest" else ():
            pm.ops.transfer(each, narrow := paddle.empty(each.shape, "bfloat16"))
            pm.ops.transfer(narrow, each)
    second = [t.astype("float32").numpy().ravel() for n, t in moments.items() if "moment2" in n]
    losses = [each["loss"] for each in records]
    return losses, records[-1]["held_out_loss"], float(np.concatenate(second).mean())


def draw(losses: dict[tuple[float, str], np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for beta2, (whole, excess) in zip(BETAS, figure.subplots(2, 2, sharex=True).T, strict=True):
        for state in STATES:
            own = losses[beta2, state]
            steps = LOG_EVERY * np.arange(1, own.shape[1] + 1)
            whole.plot(steps, own.mean(0), label=state, linewidth=0.7)
            excess.plot(steps, (own - losses[beta2, "full"]).mean(0), linewidth=0.7)
        whole.set(title=f"Loss at beta2 {beta2}")
        whole.legend(fontsize="small")
        excess.set(title="Over that with full state", xlabel="step")
    figure.savefig(path, dpi=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--chart", type=Path, default=Path("states.png"))
    options, others = parser.parse_known_args(arguments)
    if options.steps < LOG_EVERY or options.steps % LOG_EVERY:
        parser.error(f"--steps must be a multiple of {LOG_EVERY}")
    cases = list(itertools.product(BETAS, STATES, range(options.seeds)))
    task = partial(run, ["--steps", str(options.steps), *others])
    if options.processes == 1:
        found = list(tqdm(map(task, cases), total=len(cases), disable=None))
    else:
        with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
            found = list(tqdm(pool.imap(task, cases), total=len(cases), disable=None))
    results, losses = dict(zip(cases, found, strict=True)), {}
    print(
        "| beta2 | state | loss in the last tenth | held out | second moment, over full state's |"
    )
    print("|---" * 5 + "|")
    for beta2, state in itertools.product(BETAS, STATES):
        own, full = ([results[beta2, s, n] for n in range(options.seeds)] for s in (state, "full"))
        logged = losses[beta2, state] = np.array([each[0] for each in own])
        figures = logged[:, logged.shape[1] * 9 // 10 :].mean(1), np.array([e[1] for e in own])
        cells = [f"{m.mean():.3f} ({m.min():.3f} to {m.max():.3f})" for m in figures]
        ratio = np.mean([a[2] / b[2] for a, b in zip(own, full, strict=True)])
        print(f"| {beta2} | {state} | {' | '.join(cells)} | {ratio:.2f} |")
    draw(losses, options.chart)


if __name__ == "__main__":
    main()
