"""A model that is cast to or from float64 in the middle of a run."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support.ranks import mine
from support.tensors import tensor, values

KINDS = [("SGD", {}), ("AdamW", {}), ("Adam", {"compact_state": True}), ("Muon", {})]


def run(dtypes, kind, options, sharding, folder=None):
    random, layer = np.random.default_rng(0), paddle.nn.Linear(24, 16)
    layer.set_state_dict({"weight": tensor(np.zeros((24, 16))), "bias": tensor(np.zeros(16))})
    layer.to(dtype=dtypes[0])
    clip = pm.ClipGradByGlobalNorm(5)
    optimizer = getattr(pm.optimizer, kind)(
        0.1, parameters=layer.parameters(), grad_clip=clip, **options
    )
    if sharding:
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout(sharding=sharding))
    for dtype in dtypes:
        layer.to(dtype=dtype)
        if folder is not None:
            pm.save_checkpoint(folder, layer, optimizer)
            pm.load_checkpoint(folder, layer, optimizer)
        weights = layer.parameters()
        gradients = [random.integers(-8, 8, each.shape) / 8 for each in weights]
        scale = mine(0.5, 1.5) if sharding == 2 else 1
        paddle.autograd.backward(
            [each.clone() for each in weights], [tensor(each * scale, dtype) for each in gradients]
        )
        optimizer.step()
        optimizer.clear_grad()
    return np.concatenate([values(each).ravel() for each in layer.parameters()])


@pytest.mark.parametrize("sharding", [0, 1, pytest.param(2, marks=pytest.mark.ranks(2))])
@pytest.mark.parametrize("other", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_the_state_follows(shared_path, kind, options, other, sharding):
    expected = run(["float64"] * 6, kind, options, 0 if sharding < 2 else 2)
    dtypes = [other, other, "float64", "float64", other, "float64"]
    tolerance = 1e-5 if other == "float32" and not options else 0.02
    for folder in (None, shared_path):
        error = np.linalg.norm(run(dtypes, kind, options, sharding, folder) - expected)
        assert error < tolerance * np.linalg.norm(expected)
