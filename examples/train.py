"""Trains a mixture-of-experts language model on a text file, alike on any parallel layout.

  python examples/train.py book.txt --tensorboard
  python examples/train.py book.txt --pretrained HuggingFaceTB/SmolLM2-135M-Instruct \\
      --export smol-moe --out runs/smol
  python tools/launch.py 2 examples/train.py book.txt --pp 2 --accumulate 4 --pack --recompute \\
      --out runs/staged
  python tools/launch.py 4 examples/train.py book.txt --tp 2 --ep 2 --sharding 2 --accumulate 2 \\
      --out runs/four
  python tools/launch.py 2 examples/train.py book.txt --ep 2 --out runs/four --resume --steps 400
  python tools/launch.py 2 examples/train.py book.txt --pretrained openai-community/gpt2 \\
      --tp 2 --experts 0 --out runs/tuned

It needs the demo extra: pip install --editable ".[cpu,demo]"

It shows a progress bar, and writes log.jsonl, chart.png and a checkpoint into --out. The chart has
the loss, the gradient norm beside the max norm, and each expert's load and gradient norm. The last
5% of the text is held out, and the held-out loss is computed at each save.

tools/launch.py runs `python -m paddle.distributed.launch` on one machine: on the CPU with gloo,
even if there are GPUs, or with --gpus on NCCL. `make demo TEXT=book.txt` runs one process and then
two expert-parallel ranks, and prints their losses and gradient norms side by side.

The training loop is in examples/training.py, and can be copied on its own.
"""

import argparse
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import paddle
from tqdm import tqdm

import paddle_moe as pm
from charts import draw
from experiment import OPTIMIZERS, RULES, Experiment
from run_log import RunLog, read_log

DTYPES = ("float32", "bfloat16", "float16")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "text", nargs="?", type=Path, help="a UTF-8 file (default: Python's help topics)"
    )

    model = parser.add_argument_group("model")
    add, start = model.add_argument, model.add_mutually_exclusive_group().add_argument
    start("--pretrained", metavar="NAME", help="hub name or folder of a GPT-2 or CausalLM model")
    start("--config", type=Path, help="config.json of a new byte-level model (default: tiny GPT-2)")
    add("--revision", help="of the pretrained model on the hub")
    add("--experts", type=int, help="upcycle a dense model to so many, 0 for none (default: 4)")
    add("--top-k", type=int, help="experts for each token, when upcycling (default: 2)")

    add = parser.add_argument_group("parallel layout").add_argument
    add("--tp", type=int, default=1, help="tensor-parallel ranks")
    add("--pp", type=int, default=1, help="pipeline stages (1F1B), which --accumulate keeps busy")
    add("--ep", type=int, default=1, help="expert-parallel ranks")
    add("--expert-tp", type=int, help="tensor-parallel ranks of an expert (default: --tp)")
    add("--sharding", type=int, default=1, help="ranks that shard the optimizer state (ZeRO)")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, default=200, help="the step to stop at (default: 200)")
    add("--batch", type=int, default=8, help="global batch size, in sequences (default: 8)")
    add("--length", type=int, default=64, help="sequence length, in tokens (default: 64)")
    add(
        "--accumulate",
        type=int,
        default=1,
        metavar="N",
        help="gradient accumulation over N micro-batches of each batch",
    )
    add(
        "--recompute",
        action="store_true",
        help="activation recomputation: keep only each block's input for backward",
    )
    add(
        "--pack",
        action="store_true",
        help="sequence packing: no attention between documents, which empty lines divide",
    )
    add(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="of the weights. Mixed precision in bf16 or fp16 needs a GPU, and fp16 uses loss "
        "scaling (default: float32)",
    )
    add("--z-loss", type=float, default=0.0, metavar="WEIGHT", help="of the routers' z-loss")
    add("--seed", type=int, default=0, help="of new weights, batches and dropout (default: 0)")

    add = parser.add_argument_group("optimizer").add_argument
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="AdamW or Muon (default: adamw)")
    add("--rate", type=float, help="learning rate (default: 3e-3, or 1e-4 if pretrained)")
    add("--beta2", type=float, default=0.999, help="Adam's (default: 0.999)")
    add("--compact-state", action="store_true", help="halve the memory of the optimizer state")

    add = parser.add_argument_group("gradient clipping").add_argument
    add("--clip", type=float, default=1.0, help="max norm of the gradients (default: 1)")
    add("--exact", action="store_true", help="sum the gradient norm with no rounding error")
    add(
        "--adaptive",
        nargs="+",
        type=str.lower,
        choices=RULES,
        default=[],
        help="adaptive gradient clipping: rules that follow the recent norms",
    )

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        default=Path("runs/train"),
        help="the run's folder (default: runs/train)",
    )
    add("--resume", action="store_true", help="go on from the checkpoint in --out, on any layout")
    add(
        "--save-every",
        type=int,
        default=500,
        metavar="STEPS",
        help="save a checkpoint so often, and at the end (default: 500)",
    )
    add(
        "--log-every",
        type=int,
        default=1,
        metavar="STEPS",
        help="a logged step waits for the GPU, to read its figures (default: 1)",
    )
    add(
        "--tensorboard",
        action="store_true",
        help="also write event files, for `tensorboard --logdir OUT`: the losses, learning rate, "
        "gradient norms, clip coefficient, skipped steps, and each MoE layer's highest and lowest "
        "expert load over the mean. Non-finite values are left out",
    )
    add("--export", type=Path, metavar="FOLDER", help="write the trained model for transformers")
    add(
        "--sample",
        action="store_true",
        help="print a sample before and after training, as is always done with --pretrained",
    )
    add("--quiet", action="store_true", help="show no progress bar")

    options = parser.parse_args(arguments)
    least = {"experts": 0, "seed": 0, "steps": 1, "batch": 1, "length": 2, "save_every": 1}
    least |= {"accumulate": 1, "log_every": 1, "top_k": 1, "z_loss": 0}
    for name, bound in least.items():
        if (value := getattr(options, name)) is not None and not value >= bound:
            parser.error(f"--{name.replace('_', '-')} must be {bound} or more")
    if options.tensorboard and find_spec("tensorboardX") is None:
        parser.error("--tensorboard needs tensorboardX. Run: pip install tensorboardX")
    return options


def is_taken(export: Path, resumes: bool) -> bool:
    """A resumed run replaces the model that it finds there, whole."""
    return export.is_file() or (export.is_dir() and any(export.iterdir()) and not resumes)


def run(experiment: Experiment, checkpoint: Path, log: RunLog | None) -> None:
    """Trains to the last step, and saves on the way. Only rank 0 has a log and a progress bar."""
    options, saving = experiment.options, None
    hidden = options.quiet or log is None
    progress = tqdm(experiment.run(), total=options.steps, initial=experiment.step, disable=hidden)
    for record in progress:
        if record and log:
            figures = {name: f"{record[name]:.3f}" for name in ("loss", "norm")}
            progress.set_postfix(figures, refresh=False)
            log.write(record)
        if experiment.is_due_to_save:
            saving = experiment.save(checkpoint)
    if saving is not None:
        saving.result()


def main(options: argparse.Namespace) -> None:
    checkpoint, log, chart = (
        options.out / name for name in ("checkpoint", "log.jsonl", "chart.png")
    )
    if (checkpoint / "checkpoint.json").exists() and not options.resume:
        raise FileExistsError(f"{options.out} holds a run. Add --resume, or choose another --out.")
    if options.export and is_taken(options.export, options.resume):
        raise FileExistsError(f"{options.export} is in use. Choose a new folder for --export.")
    experiment = Experiment(options)
    if options.resume:
        experiment.load(checkpoint)
    leads = experiment.layout.rank == 0
    say = print if leads else lambda *_: None
    say(f"{experiment.layout}, {paddle.get_device()}, vector path {pm.ops.get_vector_path()}")
    shows_samples = options.sample or options.pretrained  # a new model's are not words for long
    if shows_samples:
        say(f"Before: {experiment.sample()!r}")

    if leads:
        with closing(RunLog(log, experiment.step, options.tensorboard)) as run_log:
            run(experiment, checkpoint, run_log)
    else:
        run(experiment, checkpoint, None)

    if options.export:
        experiment.model.save_pretrained(options.export)
        say(f"Exported the model to {options.export}.")
    if shows_samples:
        say(f"After: {experiment.sample()!r}")
    if leads and (records := read_log(log, experiment.step)):
        draw(records, options.clip, chart)
        first, last = records[0], records[-1]
        say(f"Loss {first['loss'] or np.nan:.4f} at step {first['step']}, ", end="")
        say(f"{last['loss'] or np.nan:.4f} at step {last['step']}. ", end="")
        if last.get("held_out_loss") is not None:
            say(f"Held out: {last['held_out_loss']:.4f}. ", end="")
        say(f"See {log} and {chart}.")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold any character
    try:
        main(parse())
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")
