"""A training loop to copy, for a model of `paddle_moe.models` on any parallel layout.

schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, T_max=100)
clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
adamw = pm.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)
trainer = Trainer(model, pm.optimizer.DistributedOptimizer(adamw, layout), schedule, layout)
for result in trainer.train(draw_batches, steps=100):
    print(trainer.step, result.loss.item(), clip.last_norm)
trainer.save("checkpoint").result()
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe.models import CausalLM, GPT2LMHeadModel, StepResult

MicroBatches = list[dict[str, paddle.Tensor]]  # this rank's, each with input_ids and labels


@dataclass
class Trainer:
    """Trains, evaluates, saves and resumes a model. Every rank must make the same calls."""

    model: CausalLM | GPT2LMHeadModel
    optimizer: pm.optimizer.DistributedOptimizer
    schedule: paddle.optimizer.lr.LRScheduler
    layout: pm.Layout
    fp16: bool = False  # turns loss scaling on, which bf16 and fp32 weights do not need
    aux_loss_coef: float = 0.01
    z_loss_coef: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        self.scaler = paddle.amp.GradScaler(enable=self.fp16)
        self.step = 0  # the number of finished steps
        self.last_learning_rate = self.schedule.last_lr

    def train(
        self, draw_batches: Callable[[np.random.Generator], MicroBatches], steps: int
    ) -> Iterator[StepResult]:
        """Trains up to step `steps`, and yields after each update, with the gradients still there.

        `draw_batches` gets the same random generator on every rank, and returns this rank's share
        of the global batch. Gradients are accumulated over its micro-batches.
        """
        layout = self.layout
        self.model.train()
        while self.step < steps:
            # Data and dropout depend on the step alone, so a resumed run repeats them.
            random = np.random.default_rng([self.seed, self.step])
            batches = draw_batches(random)
            # Tensor-parallel ranks share a seed, as they must drop the same activations.
            paddle.seed(int(random.integers(2**30)) + layout.dp_rank * layout.pp + layout.pp_rank)
            with self._auto_cast():
                result = self.model.forward_backward(
                    batches,
                    optimizer=self.optimizer,
                    scaler=self.scaler,
                    aux_loss_coef=self.aux_loss_coef,
                    z_loss_coef=self.z_loss_coef,
                )
            self.scaler.step(self.optimizer)  # clips and updates, or skips a non-finite gradient
            self.scaler.update()
            self.last_learning_rate = self.schedule.last_lr
            self.schedule.step()
            if isinstance(self.model, CausalLM):
                self.model.update_balance()  # for routers that balance their load with a bias
            self.step += 1
            yield result
            self.optimizer.clear_grad()

    def evaluate(self, batches: MicroBatches) -> float:
        """Returns the mean loss over the tokens of all ranks."""
        with self._auto_cast():
            return self.model.evaluate(batches).loss.item()

    def save(self, folder: Path | str) -> Future:
        """Writes a checkpoint in the background. Call `result()` on the last one before exiting."""
        options = {"scaler": self.scaler, "extras": {"step": self.step}, "wait": False}
        return pm.save_checkpoint(folder, self.model, self.optimizer, **options)

    def load(self, folder: Path | str) -> None:
        """Resumes from a checkpoint, which any layout may have written."""
        extras = pm.load_checkpoint(folder, self.model, self.optimizer, scaler=self.scaler)
        self.step = extras["step"]
        if extras.get("scaler"):  # where checkpoints of format version 2 have it
            self.scaler.load_state_dict(extras["scaler"])

    def _auto_cast(self) -> Any:
        """Paddle's GradScaler acts only after an auto_cast to fp16."""
        return paddle.amp.auto_cast(self.fp16, level="O2", dtype="float16")
