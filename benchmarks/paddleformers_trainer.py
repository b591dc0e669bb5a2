"""Times PaddleFormers' trainer with and without TrainerMixin. It needs the neighbours extra.

The two take turns at short runs of a GPT-OSS. A round's time is the median of its run's steps.
"""

import contextlib
import io
import tempfile
from collections import defaultdict
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import paddle
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import GptOssConfig, GptOssForCausalLM
from paddleformers.utils.log import logger

import harness
from harness import Table, Timing
from paddle_moe.paddleformers import TrainerMixin

WARM_UP, TIMED = 2, 5
Times = dict[str, list[float]]


class OurTrainer(TrainerMixin, Trainer):
    pass


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: Times = defaultdict(list)
        self._starts: dict[str, float] = {}

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        step = optimizer.step

        def timed_step() -> None:
            self._start("clip and step")
            step()
            self._stop("clip and step")

        optimizer.step = timed_step

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start("whole step")

    def on_optimizer_begin(self, *_: Any, **__: Any) -> None:
        self._start("with clear_grad")

    def on_optimizer_end(self, *_: Any, **__: Any) -> None:
        self._stop("with clear_grad")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stop("whole step")

    def _start(self, part: str) -> None:
        self._starts[part] = harness.idle_clock()

    def _stop(self, part: str) -> None:
        self.times[part].append(harness.idle_clock() - self._starts[part])


def make_model(width: int, layers: int) -> GptOssForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 4}
    counts = {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = GptOssConfig(vocab_size=1024, fuse_rms_norm=False, **sizes, **counts, **experts)
    return GptOssForCausalLM(config)


def run(kind: type[Trainer], model: GptOssForCausalLM, tokens: int) -> Times:
    rows = np.random.default_rng(0).integers(1024, size=(WARM_UP + TIMED, tokens + 1))
    data, watch = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows], Stopwatch()
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = TrainingArguments(
            folder,
            device=paddle.get_device()[:3],
            max_steps=len(rows),
            max_grad_norm=0.01,
            per_device_train_batch_size=1,
            amp_master_grad=False,
            **quiet,
        )
        kind(model, args=arguments, train_dataset=data, callbacks=[watch]).train()
    return {part: seconds[WARM_UP:] for part, seconds in watch.times.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=3, threads=2)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.start(arguments)
    logger.set_level("ERROR")
    table = Table("tensors", "elements", "part", "ours", "Paddle's own", "our speed over theirs")
    for width in options.widths:
        model = make_model(width, options.layers)
        trainers = {"ours": OurTrainer, "theirs": Trainer}
        turns = {name: partial(run, kind, model, options.tokens) for name, kind in trainers.items()}
        runs = harness.take_turns(turns, options.rounds, warm_up=0)
        size = sum(int(each.size) for each in model.parameters())
        for part in runs["ours"][0]:
            ours, theirs = (Timing([median(each[part]) for each in runs[name]]) for name in runs)
            cells = [part, ours, theirs, f"{ours.speed_over(theirs):.2f}x"]
            table.row(len(model.parameters()), f"{size / 1e6:.1f} M", *cells)


if __name__ == "__main__":
    main()
