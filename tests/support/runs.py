"""Compares a run on ranks with the same run in one process."""

import contextlib
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import amp_global_state

from support.tensors import ROUNDING

# Of a norm, and of the distance that a weight has moved. A rank rounds its own part of each sum.
TOLERANCES = {"float32": (1e-5, 1e-4), "float16": (2**-8, 2**-6), "bfloat16": (2**-5, 2**-3)}


class Run(NamedTuple):
    norms: list
    weights: dict  # at the end, by name


def assert_follows(run, expected, start, dtype):
    """`run` may have only some of the weights. In each run, a weight is its master, rounded."""
    of_norms, of_moves = TOLERANCES[dtype]
    assert run.norms == pytest.approx(expected.norms, rel=of_norms), (run.norms, expected.norms)
    assert run.weights
    for name, weight in run.weights.items():
        wanted = expected.weights[name]
        distance, error, size = (np.linalg.norm(wanted - each) for each in (start[name], weight, 0))
        assert distance > 0 and error < of_moves * distance + 2 * ROUNDING[dtype] * size, name


def assert_same(run, expected):
    assert run.weights.keys() == expected.weights.keys()
    assert all((run.weights[name] == each).all() for name, each in expected.weights.items())


@pytest.fixture(autouse=True)
def fresh_amp_state():
    """`amp.decorate` and `auto_cast` leave theirs behind."""
    state = amp_global_state()
    before = dict(vars(state))
    state.model_parameters = []
    yield
    vars(state).update(before)


def step_and_clear(optimizer, scaler):
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.clear_grad()


def casting(level, dtype, **options):
    if level is None:
        return contextlib.nullcontext()
    return paddle.amp.auto_cast(level=level, dtype=dtype, **options)
