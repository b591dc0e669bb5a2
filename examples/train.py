"""Trains a language model with mixture-of-experts layers on a text file, the same on any layout.

python examples/train.py book.txt
python -m paddle.distributed.launch --nproc_per_node 4 examples/train.py book.txt --tp 2 --ep 2
python examples/train.py book.txt --pretrained distilbert/distilgpt2 --experts 0
python examples/train.py book.txt --pretrained HuggingFaceTB/SmolLM2-135M-Instruct --export smol-moe
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from corpus import Corpus, Vocabulary
from huggingface_hub import snapshot_download
from tqdm import tqdm

import paddle_moe as pm
from charts import Record, draw
from paddle_moe.models import CausalLM, CausalLMConfig, GPT2Config, GPT2LMHeadModel, StepResult

SMALL = GPT2Config(
    vocab_size=256,
    n_positions=128,
    n_embd=64,
    n_layer=2,
    n_head=4,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
)
DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS = {"adamw": pm.optimizer.AdamW, "muon": pm.optimizer.Muon}
BALANCE_WEIGHT = 0.01
WARMUP_STEPS = 10
HELD_OUT_SHARE, HELD_OUT_BATCHES = 0.05, 4  # the end of the text, and how much of that is read
RULES = {name.lower(): getattr(pm.adaptive, name)() for name in pm.adaptive.__all__}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="in UTF-8 (default: Python's own help topics)")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--pretrained", metavar="NAME", help="a GPT-2 or CausalLM on the hub, or its folder")
    start(
        "--config", type=Path, help="a config.json for a new model of bytes (default: a small one)"
    )
    add("--revision", help="of the pretrained model on the hub")
    add("--tp", type=int, default=1, help="tensor-parallel ranks")
    add("--pp", type=int, default=1, help="pipeline stages, which --accumulate keeps busy")
    add("--ep", type=int, default=1, help="expert-parallel ranks")
    add("--expert-tp", type=int, help="tensor-parallel ranks of an expert (default: --tp)")
    add("--sharding", type=int, default=1, help="data-parallel ranks that share the state (ZeRO)")
    add("--dtype", choices=DTYPES, default="float32", help="of the weights (default: float32)")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="(default: adamw)")
    add("--compact-state", action="store_true", help="keep half the bytes of optimizer state")
    add("--experts", type=int, help="upcycle to so many, 0 for none (default: 4 if it is dense)")
    add("--top-k", type=int, help="experts for each token, when upcycling (default: 2)")
    add("--z-loss", type=float, default=0.0, metavar="WEIGHT", help="of the routers' z-loss")
    add("--steps", type=int, default=200, help="the step to stop at (default: 200)")
    add("--batch", type=int, default=8, help="sequences a step, over all ranks (default: 8)")
    add("--accumulate", type=int, default=1, metavar="N", help="cut a batch into N micro-batches")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add("--pack", action="store_true", help="keep documents apart, which empty lines divide")
    add("--length", type=int, default=64, help="tokens a sequence (default: 64)")
    add("--rate", type=float, help="learning rate (default: 3e-3, or 1e-4 if pretrained)")
    add("--beta2", type=float, default=0.999, help="Adam's (default: 0.999)")
    add("--clip", type=float, default=1.0, help="limit of the gradient norm (default: 1)")
    add("--exact", action="store_true", help="add up the norm with no rounding")
    add(
        "--adaptive", nargs="+", type=str.lower, choices=RULES, default=[], help="limits that adapt"
    )
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("runs/train"), help="for the log, chart and checkpoint")
    add("--save-every", type=int, default=500, metavar="STEPS", help="and take the held-out loss")
    add("--log-every", type=int, default=1, metavar="STEPS", help="logging waits for a GPU")
    add("--export", type=Path, metavar="FOLDER", help="write the trained model for transformers")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, on any layout")
    add("--quiet", action="store_true", help="show no progress bar")
    add("--sample", action="store_true", help="print a sample, as is done for a pretrained model")
    options = parser.parse_args(arguments)
    least = {"experts": 0, "seed": 0, "steps": 1, "batch": 1, "length": 2, "save_every": 1}
    least |= {"accumulate": 1, "log_every": 1, "top_k": 1, "z_loss": 0}
    for name, bound in least.items():
        if (value := getattr(options, name)) is not None and not value >= bound:
            parser.error(f"--{name.replace('_', '-')} must be {bound} or more")
    return options


def small_files(options: argparse.Namespace) -> Path:
    """The folder with the pretrained model's config and tokenizer."""
    if (folder := Path(options.pretrained).expanduser()).is_dir():
        return folder
    names = ["config.json", "tokenizer.json"]
    try:
        found = snapshot_download(
            options.pretrained, revision=options.revision, allow_patterns=names
        )
    except Exception as error:  # the hub's errors share no base class across its versions
        raise OSError(
            f"'{folder}' is not a folder, and the hub did not give it: {error}"
        ) from error
    return Path(found)


def is_gpt2(config: Path) -> bool:
    try:
        return json.loads(config.read_bytes()).get("model_type", "gpt2") == "gpt2"
    except (ValueError, AttributeError):  # which the model's own reader will name
        return False


def require_kernels(dtype: str) -> None:
    try:
        paddle.matmul(*[paddle.ones([1, 1], dtype)] * 2)
    except RuntimeError:
        raise ValueError(
            f"Paddle cannot multiply {dtype} matrices on {paddle.get_device()}. Use a GPU, or "
            "leave out --dtype."
        ) from None


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        degrees = {
            name: getattr(options, name) for name in ("tp", "pp", "ep", "expert_tp", "sharding")
        }
        self.layout = layout = pm.Layout(**degrees)
        if options.batch % (layout.dp * options.accumulate):
            raise ValueError(
                f"--batch {options.batch} must be a multiple of dp={layout.dp} times "
                f"--accumulate {options.accumulate}."
            )
        require_kernels(options.dtype)
        self.source = small_files(options) if options.pretrained else None
        self.vocabulary = Vocabulary(self.source)
        self.corpus = Corpus(options.text, self.vocabulary)
        if (count := len(self.corpus.tokens)) < options.length:
            raise ValueError(
                f"{options.text} is too short: it has {count} tokens, and a sequence takes "
                f"{options.length}. Use a longer text, or lower --length."
            )
        held_out = max(int(count * HELD_OUT_SHARE), options.length)
        self.trained_on = count - held_out if count >= 2 * held_out else count
        config = options.config if self.source is None else self.source / "config.json"
        paddle.seed(options.seed)
        self.model = self._gpt2() if config is None or is_gpt2(config) else self._decoder()
        self.model.recompute = options.recompute
        rate = options.rate or (1e-4 if options.pretrained else 3e-3)
        self.schedule = paddle.optimizer.lr.LinearWarmup(rate, WARMUP_STEPS, rate / 10, rate)
        rules = [RULES[name] for name in options.adaptive]
        self.clip = pm.ClipGradByGlobalNorm(
            options.clip, layout=layout, exact=options.exact, adaptive=rules
        )
        groups = pm.create_param_groups(self.model, 0.01, exempt_norms_and_biases=True)
        self.inner = OPTIMIZERS[options.optimizer](
            self.schedule,
            beta2=options.beta2,
            parameters=groups,
            grad_clip=self.clip,
            compact_state=options.compact_state,
        )
        self.optimizer = pm.optimizer.DistributedOptimizer(self.inner, layout)
        self.scaler = paddle.amp.GradScaler(enable=options.dtype == "float16")
        self.step = 0

    def _gpt2(self) -> GPT2LMHeadModel:
        options = self.options
        if options.export and options.experts != 0:
            raise ValueError("transformers has no GPT-2 with experts. Add --experts 0 to --export.")
        if options.pretrained:
            model = GPT2LMHeadModel.from_pretrained(options.pretrained, revision=options.revision)
        else:
            model = GPT2LMHeadModel(
                GPT2Config.from_json_file(options.config) if options.config else SMALL
            )
        return pm.shard_model(self._upcycled(model).to(dtype=options.dtype), self.layout)

    def _decoder(self) -> CausalLM:
        options, z_loss = self.options, self.options.z_loss > 0
        if options.pretrained:
            model = CausalLM.from_pretrained(
                options.pretrained,
                layout=self.layout,
                dtype=options.dtype,
                revision=options.revision,
                progress=not options.quiet,
                z_loss=z_loss,
            )
        else:
            config = CausalLMConfig.from_json_file(options.config)
            model = CausalLM(config, layout=self.layout, dtype=options.dtype, z_loss=z_loss)
        if not (own := model.config.num_experts):
            return self._upcycled(model)
        top_k = model.config.num_experts_per_tok
        if options.experts not in (None, own) or options.top_k not in (None, top_k):
            raise ValueError(
                f"The model has {own} experts already, and {top_k} for each token. "
                "Leave out --experts and --top-k."
            )
        return model

    def _upcycled(self, model: Any) -> Any:
        options = self.options
        if count := 4 if options.experts is None else options.experts:
            top_k, z_loss = min(options.top_k or 2, count), options.z_loss > 0
            pm.upcycle(model, count, top_k, seed=options.seed, z_loss=z_loss)
        elif options.z_loss:
            raise ValueError("A dense model has no routers. Leave out --z-loss.")
        return model

    def save(self, folder: Path) -> Any:
        """Returns a future. Training goes on while the files are written."""
        options = {"scaler": self.scaler, "extras": {"step": self.step}, "wait": False}
        return pm.save_checkpoint(folder, self.model, self.optimizer, **options)

    def load(self, folder: Path) -> None:
        extras = pm.load_checkpoint(folder, self.model, self.optimizer, scaler=self.scaler)
        self.step = extras["step"]
        if extras.get("scaler"):  # where checkpoints of format version 2 have it
            self.scaler.load_state_dict(extras["scaler"])

    def run(self) -> Iterator[Record | None]:
        """Yields after each step, while the gradients are still there: None if it is not logged."""
        options, layout = self.options, self.layout
        self.model.train()
        while self.step < options.steps:
            # Data and dropout follow from the step alone, so a resumed run sees the same.
            random = np.random.default_rng([options.seed, self.step])
            firsts = random.integers(self.trained_on - options.length + 1, size=options.batch)
            paddle.seed(int(random.integers(2**30)) + layout.dp_rank * layout.pp + layout.pp_rank)
            with self._casting():
                result = self.model.forward_backward(
                    self._own_batches(np.split(firsts, options.accumulate)),
                    optimizer=self.optimizer,
                    scaler=self.scaler,
                    aux_loss_coef=BALANCE_WEIGHT,
                    z_loss_coef=options.z_loss,
                )
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            if isinstance(self.model, CausalLM):
                self.model.update_balance()
            self.step += 1
            is_logged = self.step % options.log_every == 0 or self.is_due_to_save
            yield self._record(result) if is_logged else None
            self.optimizer.clear_grad()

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
        with self._casting():
            batches = self._own_batches(np.split(firsts, range(size, len(firsts), size)))
            return self.model.evaluate(batches).loss.item()

    def _casting(self) -> Any:
        """The scaler acts only after an auto_cast to float16."""
        return paddle.amp.auto_cast(self.scaler.is_enable(), level="O2", dtype="float16")

    def _own_batches(self, micro_batches: list[np.ndarray]) -> list[dict[str, paddle.Tensor]]:
        options, layout = self.options, self.layout
        own = (np.array_split(each, layout.dp)[layout.dp_rank] for each in micro_batches)
        return [self.corpus.batch(each, options.length, options.pack) for each in own if len(each)]

    def _record(self, result: StepResult) -> Record:
        record = {"step": self.step, "loss": result.loss.item(), "norm": self.clip.last_norm}
        record |= {"norms": self.clip.norms, "skipped_steps": self.clip.skipped_steps}
        record |= {"limit": self.clip.last_limit, "factor": self.clip.last_factor}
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


def as_json(record: Record) -> str:
    """JSON has no NaN, so the norms of a skipped step become null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def read_log(log: Path, last_step: int) -> list[Record]:
    """A run that was cut short has logged steps past its checkpoint, the last perhaps in part."""
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {"step": last_step + 1}
            records += [record] if record["step"] <= last_step else []
        except (ValueError, TypeError, KeyError):
            if line.endswith((b"\n", b"\r")):
                raise ValueError(
                    f"Line {number} of {log} is no record. Delete that line."
                ) from None
    return records


def is_taken(export: Path, resumes: bool) -> bool:
    """A resumed run replaces the model that it finds there, whole."""
    return export.is_file() or (export.is_dir() and any(export.iterdir()) and not resumes)


def main(options: argparse.Namespace) -> None:
    checkpoint, log, chart = (
        options.out / name for name in ("checkpoint", "log.jsonl", "chart.png")
    )
    if (checkpoint / "checkpoint.json").exists() and not options.resume:
        raise FileExistsError(f"{options.out} holds a run. Add --resume, or choose another --out.")
    if options.export and is_taken(options.export, options.resume):
        raise FileExistsError(f"{options.export} is in use. Choose a new folder for --export.")
    trainer = Trainer(options)
    if options.resume:
        trainer.load(checkpoint)
    leads = trainer.layout.rank == 0
    say = print if leads else lambda *_: None
    say(f"{trainer.layout}, {paddle.get_device()}, vector path {pm.ops.get_vector_path()}")
    shows_samples = options.sample or options.pretrained  # a new model's are not words for long
    if shows_samples:
        say(f"Before: {trainer.sample()!r}")

    if leads:
        options.out.mkdir(parents=True, exist_ok=True)
        log.write_text("".join(f"{as_json(each)}\n" for each in read_log(log, trainer.step)))
    hidden = options.quiet or not leads
    progress = tqdm(trainer.run(), total=options.steps, initial=trainer.step, disable=hidden)
    saving = None
    for record in progress:
        if record and leads:
            figures = {name: f"{record[name]:.3f}" for name in ("loss", "norm")}
            progress.set_postfix(figures, refresh=False)
            with log.open("a") as file:
                print(as_json(record), file=file)
        if trainer.is_due_to_save:
            saving = trainer.save(checkpoint)
    if saving is not None:
        saving.result()

    if options.export:
        trainer.model.save_pretrained(options.export)
        say(f"Exported the model to {options.export}.")
    if shows_samples:
        say(f"After: {trainer.sample()!r}")
    if leads and (records := read_log(log, trainer.step)):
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
