"""Trains transformers' Qwen3-MoE in bf16 on real text, with our kernels and with PyTorch's.

PyTorch runs forward and backward on memory that it shares with Paddle's parameters, so this needs
none of Paddle's kernels. The text is the source of Python's standard library, as bytes.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import paddle_moe as pm

pytestmark = [pytest.mark.transformers, pytest.mark.xdist_group("real text")]
RATE, BETAS, DECAY = 2e-3, (0.9, 0.95), 0.1


class Size(NamedTuple):
    steps: int
    width: int
    rows: int
    length: int


SIZES = {"cpu": Size(30, 64, 4, 32), "gpu": Size(300, 256, 16, 256)}


def pytorch_adamw(model):
    """With fp32 master weights, which PyTorch leaves to its user."""
    import torch

    weights = list(model.parameters())
    masters = [each.detach().float() for each in weights]
    optimizer = torch.optim.AdamW(masters, RATE, BETAS, weight_decay=DECAY, fused=True)

    def step():
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.float()
        norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        torch._foreach_copy_([each.data for each in weights], masters)
        return norm.item()

    return step


def ours(model, kind="AdamW", exact=False, **options):
    from torch_views import alias, parameter

    named = []
    for name, theirs in model.named_parameters():
        own = parameter(theirs.shape, "bfloat16")
        theirs.data, theirs.grad = alias(own).copy_(theirs.data), alias(own._grad_ivar())
        named.append((name, own))
    clip = pm.ClipGradByGlobalNorm(1.0, exact=exact)
    options |= {"beta1": BETAS[0], "beta2": BETAS[1], "weight_decay": DECAY, "grad_clip": clip}
    given = named if kind == "Muon" else [own for _, own in named]
    optimizer = getattr(pm.optimizer, kind)(RATE, parameters=given, **options)

    def step():
        optimizer.step()
        return clip.last_norm

    return step


@functools.cache
def train(device, make_step, **options):
    """The mean loss of the first and of the last steps, and each step's error in the norm."""
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    from torch_views import synchronize

    size, place = SIZES[device], "cuda" if device == "gpu" else "cpu"
    source = b"".join(each.read_bytes() for each in sorted(Path(os.__file__).parent.glob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).to(place)
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=size.width,
        moe_intermediate_size=size.width // 2,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
    )
    model = Qwen3MoeForCausalLM(config).to(place, torch.bfloat16)
    step, losses, errors = make_step(model, **options), [], []
    shape, random = (size.steps, size.rows, 1), torch.Generator().manual_seed(0)
    for starts in torch.randint(len(text) - size.length, shape, generator=random):
        ids = text[(starts + torch.arange(size.length)).to(place)].long()
        model.zero_grad(set_to_none=False)
        (loss := model(ids, labels=ids).loss).backward()
        squares = sum(each.grad.double().square().sum() for each in model.parameters())
        norm = squares.sqrt().item()  # which also waits for PyTorch's stream
        errors.append(abs(step() / norm - 1))
        synchronize()
        losses.append(loss.item())
    return losses[0], np.mean(losses[-size.steps // 6 :]), np.array(errors)


@pytest.mark.parametrize("options", [{}, {"exact": True, "compact_state": True}], ids=str)
def test_our_adamw_follows_pytorchs_loss(device, options):
    first, expected, _ = train(device, pytorch_adamw)
    _, last, errors = train(device, ours, **options)
    assert (errors < 1e-6).all()
    assert expected < 0.7 * first and last == pytest.approx(expected, rel=0.03)


def test_our_muon_learns(device):
    first, last, errors = train(device, ours, kind="Muon")
    assert (errors < 1e-6).all() and last < 0.7 * first
