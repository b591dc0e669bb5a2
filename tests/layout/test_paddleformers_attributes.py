"""The marks that PaddleFormers puts on parameters."""

import numpy as np
import pytest

import paddle_moe as pm
from support.ranks import mine
from support.tensors import pairs, parameter

DEEP_EP = {"no_sync": True, "expert": True, "is_moe_param": True, "is_distributed": True}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("labels", [None, ["all"]])
def test_experts_over_the_tensor_parallel_group_count_as_experts(labels):
    layout = pm.Layout(tp=2)
    marks = {"mp_moe": True, "is_distributed": True, "expert": False, "no_sync": False}
    weights = [parameter([12]), parameter([3 + layout.tp_rank], **marks)]
    labelled = {"labels": labels, "label_func": labels and (lambda _: "all")}
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout, verify=True, **labelled)
    clip(pairs(weights))
    assert clip.stat == {"global_grad_norm": 13, "local_grad_norm": 12, "moe_grad_norm": 5}
    assert labels or (clip.norms["expert"], clip.norms["dense"]) == (5, 12)


@pytest.mark.ranks(4)
def test_whole_experts_that_are_marked_as_split():
    def norm_on(layout):
        weight = np.array([[1, 2]]) + layout.ep_rank
        expert = parameter([[0, 3 + layout.ep_rank]], weight=weight, name="up", **DEEP_EP)
        clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
        clip(pairs([expert]))
        return clip.last_norm

    assert norm_on(pm.Layout(ep=2)) == norm_on(pm.Layout(tp=2, ep=2, expert_tp=1)) == 5
    with pytest.raises(ValueError, match="'up' has is_distributed=True.* expert_tp=1"):
        norm_on(pm.Layout(tp=2, ep=2))


@pytest.mark.ranks(4)
def test_experts_that_are_split_as_marked():
    expert = parameter([[0, mine(1, 2, 2, 4)]], weight=[[0, mine(1, 2, 3, 4)]], **DEEP_EP)
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout(tp=2, ep=2))
    clip(pairs([expert]))
    assert clip.last_norm == 5


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_weight_that_every_stage_has_counts_once(tp):
    layout = pm.Layout(pp=2, tp=tp)
    shared = parameter([12], need_clip="pp_non_distributed")
    weights = [shared, parameter([3 + layout.pp_rank])]
    clip = pm.ClipGradByGlobalNorm(6.5, layout=layout, verify=True)
    clip(pairs(weights))
    assert (clip.last_norm, shared.grad.item()) == (13, 6)
    assert layout.placement(shared).counts == (layout.rank == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("on_first_stage", [[5], None])
def test_such_a_weight_must_have_one_gradient_on_all_stages(on_first_stage):
    marks = {"need_clip": "pp_non_distributed", "name": "vision", "weight": [0]}
    weights = [parameter(mine(on_first_stage, [12]), **marks), parameter([1])]
    with pytest.raises(RuntimeError, match="'vision' differs between ranks"):
        pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout(pp=2), verify=True)(pairs(weights))
