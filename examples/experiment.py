"""Sets up training.py's loop from the options of train.py, and measures its steps."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

import paddle_moe as pm
from corpus import Corpus, Vocabulary
from model_setup import build_model, pretrained_folder, require_kernels
from paddle_moe.models import StepResult
from run_log import Record
from training import MicroBatches, Trainer

OPTIMIZERS = {"adamw": pm.optimizer.AdamW, "muon": pm.optimizer.Muon}
WARMUP_STEPS = 10
HELD_OUT_SHARE, HELD_OUT_BATCHES = 0.05, 4  # the end of the text, and how much of that is read
RULES = {name.lower(): getattr(pm.adaptive, name)() for name in pm.adaptive.__all__}


class Experiment(Trainer):
    """A Trainer with the text, model and optimizer that the command line asks for."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        degrees = {
            name: getattr(options, name) for name in ("tp", "pp", "ep", "expert_tp", "sharding")
        }
        layout = pm.Layout(**degrees)
        if options.batch % (layout.dp * options.accumulate):
            raise ValueError(
                f"--batch {options.batch} must be a multiple of dp={layout.dp} times "
                f"--accumulate {options.accumulate}."
            )
        require_kernels(options.dtype)
        pretrained = pretrained_folder(options) if options.pretrained else None
        self.vocabulary = Vocabulary(pretrained)
        self.corpus = Corpus(options.text, self.vocabulary)
        if (count := len(self.corpus.tokens)) < options.length:
            raise ValueError(
                f"{options.text} is too short: it has {count} tokens, and a sequence takes "
                f"{options.length}. Use a longer text, or lower --length."
            )
        held_out = max(int(count * HELD_OUT_SHARE), options.length)
        self.trained_on = count - held_out if count >= 2 * held_out else count
        model = build_model(options, layout, pretrained)
        rate = options.rate or (1e-4 if options.pretrained else 3e-3)
        schedule = paddle.optimizer.lr.LinearWarmup(rate, WARMUP_STEPS, rate / 10, rate)
        rules = [RULES[name] for name in options.adaptive]
        self.clip = pm.ClipGradByGlobalNorm(
            options.clip, layout=layout, exact=options.exact, adaptive=rules
        )
        groups = pm.create_param_groups(model, 0.01, exempt_norms_and_biases=True)
        self.inner = OPTIMIZERS[options.optimizer](
            schedule,
            beta2=options.beta2,
            parameters=groups,
            grad_clip=self.clip,
            compact_state=options.compact_state,
        )
        super().__init__(
            model,
            pm.optimizer.DistributedOptimizer(self.inner, layout),
            schedule,
            layout,
            fp16=options.dtype == "float16",
            z_loss_coef=options.z_loss,
            seed=options.seed,
        )

    def run(self) -> Iterator[Record | None]:
        """Yields after each step, while the gradients are still there: None if it is not logged."""
        for result in self.train(self._draw_batches, self.options.steps):
            is_logged = self.step % self.options.log_every == 0 or self.is_due_to_save
            yield self._record(result) if is_logged else None

    @property
    def is_due_to_save(self) -> bool:
        return self.step % self.options.save_every == 0 or self.step == self.options.steps

    def held_out_loss(self) -> float | None:
        """None if the text is too short to spare a sequence."""
        options, length = self.options, self.options.length
        firsts = np.arange(self.trained_on, len(self.corpus.tokens) - length + 1, length)
        firsts, size = (
            firsts[: HELD_OUT_BATCHES * options.batch],
            options.batch // options.accumulate,
        )
        if not len(firsts):
            return None
        return self.evaluate(self._own_batches(np.split(firsts, range(size, len(firsts), size))))

    def _draw_batches(self, random: np.random.Generator) -> MicroBatches:
        options = self.options
        firsts = random.integers(self.trained_on - options.length + 1, size=options.batch)
        return self._own_batches(np.split(firsts, options.accumulate))

    def _own_batches(self, micro_batches: list[np.ndarray]) -> MicroBatches:
        options, layout = self.options, self.layout
        own = (np.array_split(each, layout.dp)[layout.dp_rank] for each in micro_batches)
        return [self.corpus.batch(each, options.length, options.pack) for each in own if len(each)]

    def _record(self, result: StepResult) -> Record:
        record = {"step": self.step, "loss": result.loss.item(), "norm": self.clip.last_norm}
        record |= {"norms": self.clip.norms, "skipped_steps": self.clip.skipped_steps}
        record |= {"limit": self.clip.last_limit, "factor": self.clip.last_factor}
        record["learning_rate"] = self.last_learning_rate
        if result.aux_loss is not None and result.tokens_per_expert is not None:
            record |= {"aux_loss": result.aux_loss.item(), "expert_norms": self._expert_norms()}
            record["tokens_per_expert"] = result.tokens_per_expert.tolist()
        if self.is_due_to_save and (loss := self.held_out_loss()) is not None:
            record["held_out_loss"] = loss
        return record

    def _expert_norms(self) -> list[list[float]]:
        """By layer and expert, over all of its weights."""
        stacks = {name: each for name, each in self.model.named_parameters() if ".experts." in name}
        squares: dict[str, Any] = defaultdict(int)
        for name, norms in pm.gradient_norms(stacks, self.layout).items():
            squares[name.rpartition(".")[0]] += norms**2
        stages = [own := np.sqrt(list(squares.values())).tolist()]
        if self.layout.pp > 1:
            paddle.distributed.all_gather_object(stages := [], own, self.layout.pp_group)
        return [layer for each in stages for layer in each]

    @paddle.no_grad()
    def sample(self, length: int = 40) -> str:
        """Every rank must call it, as every rank holds a part of the model."""
        self.model.eval()
        ids, random = self.corpus.tokens[:8].tolist(), np.random.default_rng(self.options.seed)
        for _ in range(length):
            context = paddle.to_tensor(
                [ids[-getattr(self.model.config, "n_positions", len(ids)) :]]
            )
            logits = self.model(context).logits[0, -1].astype("float32").numpy()
            ids.append(int(np.argmax(logits / 0.7 + random.gumbel(size=logits.shape))))
        return self.vocabulary.decode(ids)
