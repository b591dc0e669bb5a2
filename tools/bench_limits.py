"""Times exact=True and the adaptive rules beside the default clip, and ZClip beside its package.

They take turns as in bench.py, on the same gradients, and each call has something to scale.
"""

import argparse
from collections.abc import Callable
from functools import cache
from math import inf, prod
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import paddle
import torch
import zclip
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import paddle_moe as pm
from bench import speedup, take_turns
from contenders import Contender
from workloads import WORKLOADS

GPT2 = "openai-community/gpt2"
OPTIONS: dict[str, dict[str, Any]] = {
    "exact": {"exact": True},
    "ZClip": {"adaptive": pm.adaptive.ZClip(warmup_steps=1)},
    "SkipSpikes": {"adaptive": pm.adaptive.SkipSpikes(window=4)},
    "AdaGC": {"adaptive": pm.adaptive.AdaGC(ratio=0.99, warmup_steps=0)},  # so that it acts
}
HALVES = ["bfloat16", "float16"]
# The gradients, their dtype, whether AdamW steps, and what runs beside the default.
ROWS = [
    ("gpt2", "float32", False, ["exact", "ZClip", "SkipSpikes", "zclip"]),
    *(("gpt2", dtype, False, ["exact"]) for dtype in HALVES),
    ("gpt2", "float32", True, ["exact"]),
    ("moe-fine", "float32", False, ["exact", "ZClip", "SkipSpikes", "zclip"]),
    *(("moe-fine", dtype, False, ["exact"]) for dtype in HALVES),
    ("moe-fine", "float32", True, ["exact", "AdaGC"]),
    *(("real", dtype, False, ["exact"]) for dtype in ("float32", *HALVES)),
    ("real", "float32", True, ["exact"]),
    ("30 decades", "float32", False, ["exact"]),
    ("tiny", "float32", False, ["exact", "ZClip", "SkipSpikes", "AdaGC"]),
]


@cache
def real_gradients() -> list[np.ndarray]:
    """Of the pretrained GPT-2, on 512 tokens of Python's help."""
    tokenizer = Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json"))
    ids = paddle.to_tensor(tokenizer.encode(topics["assignment"]).ids[:512]).reshape([2, -1])
    model = pm.models.GPT2LMHeadModel.from_pretrained(GPT2)
    model(ids, labels=ids).loss.backward()
    return [each.grad.numpy() for each in model.parameters()]


def gradients_of(name: str) -> list[np.ndarray]:
    if name == "real":
        return real_gradients()
    random = np.random.default_rng(0)
    noise = random.normal(size=1 << 20).astype("float32")
    if name == "30 decades":
        name, noise = "gpt2", noise * np.float32(10 ** random.uniform(-14, 16, noise.size))
    return [np.resize(noise[: prod(shape)], shape) for shape in WORKLOADS[name]]


def ours(
    pairs: list[Any], with_step: bool, next_limit: Callable[[], float], **options: Any
) -> Contender:
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout(), **options)
    parameters = [parameter for parameter, _ in pairs]
    optimizer = pm.optimizer.AdamW(parameters=parameters, grad_clip=clip) if with_step else None

    def run(_: float) -> object:
        clip.clip_norm = next_limit()
        return clip(pairs) if optimizer is None else optimizer.step()

    return run


def the_package(arrays: list[np.ndarray], on_gpu: bool) -> Contender:
    tensors = [torch.tensor(each, device="cuda" if on_gpu else "cpu") for each in arrays]
    model, rule = torch.nn.ParameterList(tensors), zclip.ZClip(warmup_steps=1)
    for parameter, gradient in zip(model.parameters(), tensors, strict=True):
        parameter.grad = gradient

    def run(limit: float) -> None:
        rule.max_grad_norm = limit
        rule.step(model)

    return run


def measure(row: tuple[str, str, bool, list[str]], rounds: int, on_gpu: bool) -> None:
    workload, dtype, with_step, names = row
    arrays, pairs = gradients_of(workload), []
    for array in arrays:
        gradient = paddle.to_tensor(array).astype(dtype)
        parameter = paddle.create_parameter(array.shape if with_step else [1], "float32")
        if with_step:
            parameter.main_grad = gradient
        pairs.append((parameter, gradient))
    norm = pm.ops.clip_by_global_norm_([gradient for _, gradient in pairs], inf).item()
    falling = (norm * 0.99**call for call in range(1, 10**6))  # they scale the same tensors
    contenders = {"default": ours(pairs, with_step, falling.__next__)}
    for name in names:
        contenders[name] = (
            ours(pairs, with_step, falling.__next__, **OPTIONS[name])
            if name in OPTIONS
            else the_package(arrays, on_gpu)
        )
    times = take_turns(contenders, [norm * 0.99**n for n in range(1, rounds + 3)], on_gpu)
    cells = [f"{median(times['default']) * 1e3:.4g} ms"]
    for name in names:
        if name in OPTIONS:
            cells.append(f"{name} {speedup(times | {'ours': times[name]}, 'default'):.0%}")
        else:
            cells.append(
                f"ZClip {speedup(times | {'ours': times['ZClip']}, name):.2f}x the package"
            )
    call = "step" if with_step else "clip"
    print(f"| {call} | {workload} | {dtype} | {cells[0]} | {', '.join(cells[1:])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=sorted({row[0] for row in ROWS}))
    parser.add_argument("--vector-path", choices=pm.ops.vector_paths())
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for library in (pm, torch):
        library.set_num_threads(options.threads)
    pm.ops.set_vector_path(options.vector_path or pm.ops.get_vector_path())
    print(f"{paddle.get_device()}, {pm.ops.get_vector_path()}, {options.threads} threads.\n")
    print("| call | gradients | dtype | default | speed over the default's |\n" + "|---" * 5 + "|")
    for row in ROWS:
        if not options.workloads or row[0] in options.workloads:
            measure(row, options.rounds, paddle.get_device() != "cpu")


if __name__ == "__main__":
    main()
