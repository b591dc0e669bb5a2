"""Looks into compact state."""

import inspect

import numpy as np
import paddle
import pytest

from support.tensors import bits

has_lowprecision = pytest.mark.skipif(
    "use_lowprecision_moment" not in inspect.signature(paddle.optimizer.AdamW).parameters,
    reason="this Paddle has no use_lowprecision_moment",
)


def master_of(optimizer, weight):
    return optimizer.state_dict()["master_weights"][weight.name].numpy()


def nearest_bits(master):
    """Of bfloat16, with ties away from zero."""
    high, low = np.divmod(master.view(np.uint32), 0x10000)
    return (high + (low >= 0x8000)).astype(np.uint16)


def state_bits(optimizer, weight):
    own = optimizer.rule_state.whole(weight)
    return [bits(weight), *(bits(own[name]) for name in own if "pow" not in name)]
