"""Beside PyTorch's Muon, which iterates in bfloat16."""

import numpy as np
import pytest

import paddle_moe as pm
from support import muon
from support.tensors import parameter, set_gradient

pytestmark = pytest.mark.transformers


@pytest.mark.parametrize("shape", [(128, 384), (384, 128), (256, 192)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("match_rms_adamw", {}), ("original", {"muon_version": 1, "muon_extra_scale_factor": 1})],
)
def test_the_update_is_within_3_percent(random, shape, theirs, ours):
    import torch

    start = random.normal(0, 0.02, shape)
    weight, other = parameter(weight=start), torch.nn.Parameter(torch.tensor(start.T).float())
    options = {"weight_decay": 0.1, "momentum": 0.95}
    optimizers = [
        pm.optimizer.Muon(0.01, [weight], ns_coeff_type="simple", **options, **ours),
        torch.optim.Muon([other], 0.01, adjust_lr_fn=theirs, **options),
    ]
    for _ in range(3):
        set_gradient(weight, gradient := random.normal(size=shape))
        other.grad = torch.tensor(np.ascontiguousarray(gradient.T)).float()
        for each in optimizers:
            each.step()
        muon.assert_moved_alike({"": weight}, {"": other.detach().numpy().T}, {"": start}, 0.03)
