import numpy as np
import pytest

import paddle_moe as pm
from support.spiky import Job, whole_gradients
from support.tensors import parameter, set_gradient, sparse_parameter

four = pytest.mark.ranks(4)


@pytest.mark.parametrize(
    ("degrees", "way"),
    [
        ({}, "fused"),
        pytest.param({"tp": 2, "ep": 2}, "fused", marks=four),
        pytest.param({"ep": 4, "tp": 2, "expert_tp": 1}, "fused", marks=four),
        pytest.param({"ep": 2, "sharding": 4}, "wrapped", marks=four),
        pytest.param({"tp": 2, "sharding": 2}, "wrapped", marks=four),
    ],
    ids=str,
)
def test_it_gives_the_unsharded_norms(degrees, way):
    job = Job(pm.Layout(**degrees), None, way, clip_norm=1.0)
    job.backward(8)
    if way == "wrapped":
        with pytest.raises(ValueError, match="after its step"):
            pm.gradient_norms(job.model.named_parameters(), job.layout)
        job.optimizer.step()
    norms = pm.gradient_norms(job.model.named_parameters(), job.layout)
    assert list(norms) == list(job.shapes) and norms["late"] == 0
    for name, gradient in whole_gradients(job.shapes, 8).items():
        rows = gradient.reshape(4, -1) if "experts" in name else gradient.ravel()
        assert np.shape(norms[name]) == rows.shape[:-1]
        np.testing.assert_allclose(norms[name], np.linalg.norm(rows, axis=-1), 1e-6)


@pytest.mark.ranks(2)
def test_stages_ties_and_sparse_gradients():
    layout = pm.Layout(pp=2)
    named = {"own": parameter([1 + layout.pp_rank]), "rows": sparse_parameter([0, 0, 1], [1, 2, 4])}
    named[f"tied {layout.pp_rank}"] = parameter([7], is_firstly_shared=layout.pp_rank == 0)
    assert list(pm.gradient_norms(named, layout).values()) == [1 + layout.pp_rank, 5, 7]


@four
def test_experts_that_are_tied_across_stages():
    layout = pm.Layout(pp=2, ep=2)
    marks = {"is_expert": True, "is_stacked": True, "is_firstly_shared": layout.pp_rank == 0}
    stack = parameter([[3 + layout.ep_rank], [1]], **marks)
    assert pm.gradient_norms({"stack": stack}, layout)["stack"].tolist() == [3, 1, 4, 1]


@pytest.mark.ranks(2)
def test_a_stack_that_is_spread_over_tp():
    layout, whole = pm.Layout(tp=2), parameter(np.zeros((4, 1)), is_stacked=True)
    stack = pm.sharding.split_parameter(whole, layout, axis=0)
    set_gradient(stack, [[3 + layout.tp_rank], [1]])
    with pytest.raises(ValueError, match="Set mp_moe=True"):
        pm.gradient_norms({"stack": stack}, layout)
    stack.mp_moe = True
    assert pm.gradient_norms({"stack": stack}, layout)["stack"].tolist() == [3, 1, 4, 1]
