"""Times the exact norm and adaptive clipping beside the default clip, and ZClip beside its package.

Our contenders share one set of gradients, and each call has something to scale.
"""

from collections.abc import Iterator
from functools import cache
from math import inf
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import paddle
import torch
import zclip
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import contenders
import harness
import paddle_moe as pm
from contenders import Pairs, Setup, falling_from
from harness import Call, Table
from torch_views import alias, synchronize
from workloads import WORKLOADS, shrunk

GPT2 = "openai-community/gpt2"
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "exact": {"exact": True},
    "ZClip": {"adaptive": pm.adaptive.ZClip(warmup_steps=1)},
    "SkipSpikes": {"adaptive": pm.adaptive.SkipSpikes(window=4)},
    "AdaGC": {"adaptive": pm.adaptive.AdaGC(ratio=0.99, warmup_steps=0)},  # so that it acts
}
HALF_DTYPES = ["bfloat16", "float16"]


class Case(NamedTuple):
    call: str
    gradients: str
    dtype: str
    beside_default: list[str]


CASES = [
    Case("clip", "gpt2", "float32", ["exact", "ZClip", "SkipSpikes", "zclip"]),
    *(Case("clip", "gpt2", dtype, ["exact"]) for dtype in HALF_DTYPES),
    Case("step", "gpt2", "float32", ["exact"]),
    Case("clip", "moe-fine", "float32", ["exact", "ZClip", "SkipSpikes", "zclip"]),
    *(Case("clip", "moe-fine", dtype, ["exact"]) for dtype in HALF_DTYPES),
    Case("step", "moe-fine", "float32", ["exact", "AdaGC"]),
    *(Case("clip", "real", dtype, ["exact"]) for dtype in ("float32", *HALF_DTYPES)),
    Case("step", "real", "float32", ["exact"]),
    Case("clip", "30 decades", "float32", ["exact"]),
    Case("clip", "tiny", "float32", ["exact", "ZClip", "SkipSpikes", "AdaGC"]),
]


@cache
def real_gradients() -> list[paddle.Tensor]:
    """Returns the pretrained GPT-2's gradients on 512 tokens of Python's help."""
    tokenizer = Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    ids = paddle.to_tensor(tokenizer.encode(topics["assignment"]).ids[:512]).reshape([2, -1])
    model = pm.models.GPT2LMHeadModel.from_pretrained(GPT2)
    model(ids, labels=ids).loss.backward()
    return [each.grad.clone() for each in model.parameters()]


def pairs_of(case: Case, small: bool) -> Pairs:
    optimizer = "AdamW" if case.call == "step" else None
    if case.gradients == "real":
        pairs = contenders.pairs_of(
            Setup([tuple(each.shape) for each in real_gradients()], case.dtype, optimizer)
        )
        for (_, gradient), real in zip(pairs, real_gradients(), strict=True):
            alias(gradient).copy_(alias(real))
    else:
        shapes = WORKLOADS["gpt2" if case.gradients == "30 decades" else case.gradients]
        pairs = contenders.pairs_of(
            Setup(shrunk(shapes) if small else shapes, case.dtype, optimizer)
        )
    if case.gradients == "30 decades":
        for each in (alias(gradient) for _, gradient in pairs):
            each.mul_(10 ** torch.empty_like(each).uniform_(-14, 16))
    synchronize()
    return pairs


def ours(pairs: Pairs, with_step: bool, max_norms: Iterator[float], **options: Any) -> Call:
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout(), **options)
    if not with_step:
        return contenders.clipping(clip, lambda: clip(pairs), max_norms)
    optimizer = pm.optimizer.AdamW(parameters=[weight for weight, _ in pairs], grad_clip=clip)
    return contenders.clipping(clip, optimizer.step, max_norms)


def zclip_package(pairs: Pairs, max_norms: Iterator[float]) -> Call:
    gradients = [alias(gradient).clone() for _, gradient in pairs]
    model, rule = torch.nn.ParameterList(gradients), zclip.ZClip(warmup_steps=1)
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        weight.grad = gradient

    def run() -> None:
        rule.max_grad_norm = next(max_norms)
        rule.step(model)

    return run


def measure(case: Case, rounds: int, small: bool) -> list[object]:
    pairs = pairs_of(case, small)
    norm = pm.ops.clip_by_global_norm_([gradient for _, gradient in pairs], inf).item()
    max_norms = falling_from(norm)  # one for all of ours, which scale the same tensors
    calls = {
        name: ours(pairs, case.call == "step", max_norms, **OPTIONS[name])
        if name in OPTIONS
        else zclip_package(pairs, falling_from(norm))
        for name in ["default", *case.beside_default]
    }
    timings = harness.time_in_turns(calls, rounds)
    speeds = [
        f"{name} {timings[name].speed_over(timings['default']):.0%}"
        if name in OPTIONS
        else f"ZClip {timings['ZClip'].speed_over(timings[name]):.2f}x the package"
        for name in case.beside_default
    ]
    return [timings["default"], ", ".join(speeds)]


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=15, threads=2)
    names = sorted({case.gradients for case in CASES})
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--vector-path", choices=pm.ops.vector_paths())
    parser.add_argument("--small", action="store_true", help="use a few tiny random tensors")
    options = parser.start(arguments)
    pm.ops.set_vector_path(options.vector_path or pm.ops.get_vector_path())
    print(f"{paddle.get_device()}, {pm.ops.get_vector_path()}, {options.threads} threads.")
    table = Table("call", "gradients", "dtype", "default", "speed over the default's")
    for case in CASES:
        if case.gradients in options.workloads and not (options.small and case.gradients == "real"):
            table.row(*case[:3], *measure(case, options.rounds, options.small))


if __name__ == "__main__":
    main()
