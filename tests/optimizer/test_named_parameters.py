import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from support.models import randomise
from support.tensors import values


def trained(kind, way, is_named):
    model = randomise(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5)))
    first, second = (
        each.named_parameters(name) if is_named else each.parameters()
        for name, each in model.named_children()
    )
    if way == "flat":
        optimizer = kind(0.1, parameters=(each for own in (first, second) for each in own))
    elif way == "groups":
        optimizer = kind(0.1, parameters=[{"params": first}, {"params": second}])
    else:
        optimizer = kind(0.1, parameters=[{"params": first}])
        optimizer._add_param_group({"params": second, "weight_decay": 0.1, "grad_clip": None})
    paddle.sin(model(paddle.eye(4))).sum().backward()
    optimizer.step()
    return np.concatenate([values(each).ravel() for each in model.parameters()])


@pytest.mark.parametrize("way", ["flat", "groups", "added group"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_named_parameters_step_as_paddles_plain_ones(name, way):
    found = trained(getattr(pm.optimizer, name), way, is_named=True)
    expected = trained(getattr(paddle.optimizer, name), way, is_named=False)
    np.testing.assert_allclose(found, expected, atol=1e-6)
