"""Trains the example in several ways on the same start and batches, and compares the losses.

spikes      with a few corrupted batches, under a fixed max norm and under each adaptive rule
optimizers  with AdamW and with Muon at a few learning rates, plotting each at its best
states      with full optimizer state, with compact state, and with moments rounded to nearest

Arguments that it does not know go to the example, as in --config benchmarks/one_layer.json.
"""

import argparse
import itertools
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from matplotlib.figure import Figure
from tqdm import tqdm

import paddle_moe as pm
from harness import Table, positive_int

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train
from experiment import OPTIMIZERS, Experiment

LOG_EVERY = 10
BURST, AFTER = 3, 10  # corrupted batches in a row, and the steps after them that are averaged
CLIP_RULES = {
    "fixed limit": [],
    "ZClip": ["--adaptive", "zclip"],
    "AdaGC": ["--adaptive", "adagc"],
    "SkipSpikes": ["--adaptive", "skipspikes"],
}
STATES, BETAS = ("full", "compact", "nearest"), (0.95, 0.999)


def run_seeds(
    run: Callable[[list[str], Any], tuple[Any, ...]],
    variants: Sequence[Any],
    options: argparse.Namespace,
) -> dict[Any, list[np.ndarray]]:
    """Returns each variant's results, each as an array whose first axis is the seed."""
    common = [*options.example, "--steps", str(options.steps)]
    seeds = [[*common, "--seed", str(seed)] for seed in range(options.seeds)]
    tasks = [partial(run, arguments, variant) for variant in variants for arguments in seeds]
    progress = partial(tqdm, total=len(tasks), disable=None)
    if options.processes == 1:
        found = [task() for task in progress(tasks)]
    else:
        context = multiprocessing.get_context("spawn")
        with context.Pool(options.processes, pm.set_num_threads, (1,)) as pool:
            found = [each.get() for each in progress([pool.apply_async(task) for task in tasks])]
    by_variant = (found[at : at + len(seeds)] for at in range(0, len(found), len(seeds)))
    return {
        variant: [np.array(result) for result in zip(*runs, strict=True)]
        for variant, runs in zip(variants, by_variant, strict=True)
    }


def mean_and_range(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ({values.min():.3f} to {values.max():.3f})"


def run_with_spikes(
    corrupted: set[int], arguments: list[str], rule: str | None
) -> tuple[list[float], int]:
    """Returns each step's loss, NaN if corrupted, and the skipped steps. None is the clean run."""
    trainer = Experiment(train.parse([*arguments, *CLIP_RULES.get(rule, [])]))
    clean, losses = trainer.corpus.tokens, []
    garbage = np.full_like(clean, 255)  # as in a file of padding; UTF-8 never has this byte
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is a spike")
        for record in trainer.run():
            losses.append(record["loss"] if trainer.corpus.tokens is clean else np.nan)
            trainer.corpus.tokens = garbage if rule and trainer.step in corrupted else clean
    return losses, trainer.clip.skipped_steps


def compare_spikes(options: argparse.Namespace) -> Figure:
    """Every rule has its default options, and the fixed max norm as its ceiling."""
    corrupted = {start + index for start in options.bursts for index in range(BURST)}
    after = [start + BURST + index for start in options.bursts for index in range(AFTER)]
    results = run_seeds(partial(run_with_spikes, corrupted), [None, *CLIP_RULES], options)
    clean, _ = results.pop(None)
    titles = [f"loss added in the {AFTER} steps after", f"in the last {AFTER}", "steps skipped"]
    table, figure = Table("limit", *titles), Figure(figsize=(10, 3.2), layout="constrained")
    whole, added = figure.subplots(1, 2)
    whole.plot(clean.mean(0), "k", label="no corruption", linewidth=0.7)
    for rule, (losses, skipped) in results.items():
        excess = losses - clean
        means = (excess[:, after].mean(1), excess[:, -AFTER:].mean(1))
        table.row(rule, *map(mean_and_range, means), f"{skipped.mean():.1f}")
        whole.plot(losses.mean(0), label=rule, linewidth=0.7)
        added.plot(excess.mean(0), linewidth=1)
        added.fill_between(range(options.steps), excess.min(0), excess.max(0), alpha=0.15)
    whole.set(title="Loss on the sound batches", xlabel="step")
    whole.legend(fontsize="small")
    added.set(title="Loss added, and the seeds' range", xlabel="step")
    return figure


def run_optimizer(arguments: list[str], variant: tuple[str, float]) -> tuple[np.ndarray, float]:
    """Returns the mean loss of every few steps, and the held-out loss at the end."""
    own = ["--optimizer", variant[0], "--rate", str(variant[1])]
    records = list(Experiment(train.parse(arguments + own)).run())
    losses = np.reshape([each["loss"] for each in records], (-1, LOG_EVERY)).mean(1)
    return losses, records[-1]["held_out_loss"]


def compare_optimizers(options: argparse.Namespace) -> Figure:
    variants = list(itertools.product(OPTIMIZERS, options.rates))
    results = run_seeds(run_optimizer, variants, options)
    table, figure = Table("rate", *options.rates), Figure(figsize=(6, 3.4), layout="constrained")
    axes, steps = figure.subplots(), np.arange(LOG_EVERY, options.steps + 1, LOG_EVERY)
    for name in OPTIMIZERS:
        held_out = {rate: results[name, rate][1].mean() for rate in options.rates}
        table.row(name, *(f"{each:.3f}" for each in held_out.values()))
        best = min(held_out, key=held_out.__getitem__)
        axes.plot(steps, results[name, best][0].mean(0), label=f"{name}, at a rate of {best:g}")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    return figure


def run_state(arguments: list[str], variant: tuple[float, str]) -> tuple[list[float], float, float]:
    """Returns the logged losses, and at the end the held-out loss and the mean second moment."""
    beta2, state = variant
    own = ["--beta2", str(beta2), "--log-every", str(LOG_EVERY)]
    own += ["--compact-state"] * (state == "compact")
    trainer, records, moments = Experiment(train.parse(arguments + own)), [], {}
    for record in trainer.run():
        records += [record] if record else []
        moments = moments or {n: t for n, t in trainer.inner.state_dict().items() if "moment" in n}
        for each in moments.values() if state == "nearest" else ():
            pm.ops.copy_scale_add(each, narrow := paddle.empty(each.shape, "bfloat16"))
            pm.ops.copy_scale_add(narrow, each)
    second = [t.astype("float32").numpy().ravel() for n, t in moments.items() if "moment2" in n]
    losses = [each["loss"] for each in records]
    return losses, records[-1]["held_out_loss"], float(np.concatenate(second).mean())


def compare_states(options: argparse.Namespace) -> Figure:
    results = run_seeds(run_state, list(itertools.product(BETAS, STATES)), options)
    titles = ["loss in the last tenth", "held out", "second moment, over full state's"]
    table, figure = Table("beta2", "state", *titles), Figure(figsize=(10, 5), layout="constrained")
    steps = np.arange(LOG_EVERY, options.steps + 1, LOG_EVERY)
    for beta2, (whole, added) in zip(BETAS, figure.subplots(2, 2, sharex=True).T, strict=True):
        full_losses, _, full_moment = results[beta2, "full"]
        for state in STATES:
            losses, held_out, moment = results[beta2, state]
            cells = map(mean_and_range, (losses[:, len(steps) * 9 // 10 :].mean(1), held_out))
            table.row(beta2, state, *cells, f"{(moment / full_moment).mean():.2f}")
            whole.plot(steps, losses.mean(0), label=state, linewidth=0.7)
            added.plot(steps, (losses - full_losses).mean(0), linewidth=0.7)
        whole.set(title=f"Loss at beta2 {beta2}")
        whole.legend(fontsize="small")
        added.set(title="Over that with full state", xlabel="step")
    return figure


def main(arguments: list[str] | None = None) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    subparsers = parser.add_subparsers(dest="name", required=True)

    def add(name: str, compare: object, seeds: int, steps: int) -> argparse.ArgumentParser:
        own = subparsers.add_parser(name, allow_abbrev=False)
        own.add_argument("--seeds", type=positive_int, default=seeds)
        own.add_argument("--steps", type=positive_int, default=steps)
        own.add_argument("--processes", type=positive_int, default=1)
        own.add_argument("--chart", type=Path, default=Path(f"{name}.png"))
        own.set_defaults(compare=compare)
        return own

    spikes = add("spikes", compare_spikes, seeds=3, steps=250)
    spikes.set_defaults(chart=Path("limits.png"))  # as the manual calls it
    spikes.add_argument("--bursts", type=int, nargs="+", default=[120, 180], metavar="STEP")
    optimizers = add("optimizers", compare_optimizers, seeds=2, steps=500)
    optimizers.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2, 3e-2])
    add("states", compare_states, seeds=3, steps=2000)
    options, options.example = parser.parse_known_args(arguments)
    if options.name == "spikes":
        if not all(0 < each <= options.steps - BURST - AFTER for each in options.bursts):
            parser.error(f"--bursts must lie between 1 and {options.steps - BURST - AFTER}")
    elif options.steps % LOG_EVERY:
        parser.error(f"--steps must be a multiple of {LOG_EVERY}")
    options.compare(options).savefig(options.chart, dpi=90)


if __name__ == "__main__":
    main()
