"""The clip inside the user's own code, and optimizers that are called in unusual ways."""

import contextlib
import copy
import sys

import numpy as np
import paddle
import pytest
from paddle.nn.clip import ClipGradBase

import paddle_moe as pm
from paddle_moe.interop.context import clip_context
from support.tensors import backward, pairs, parameter, set_gradient

Clip = pm.ClipGradByGlobalNorm
both_optimizers = pytest.mark.parametrize(
    "optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"]
)


class Wrapper(ClipGradBase):
    """Doubles the gradients, and calls the clip from `depth` frames further down."""

    def __init__(self, clip, depth=0):
        super().__init__()
        self.clip, self.depth = clip, depth

    def _dygraph_clip(self, params_grads):
        def descend(left):
            return descend(left - 1) if left else self.clip([(p, 2 * g) for p, g in params_grads])

        return descend(self.depth)


class Subclass(Clip):
    def _dygraph_clip(self, params_grads):
        return super()._dygraph_clip([(p, 2 * g) for p, g in params_grads])


def in_groups(optimizers, clip, gradients=(3, 4, 12), kind="SGD", **options):
    weights = [parameter([each]) for each in gradients]
    groups = [{"params": [each]} for each in weights]
    return weights, getattr(optimizers, kind)(1.0, parameters=groups, grad_clip=clip, **options)


def items(weights):
    return [each.item() for each in weights]


def step_one_group(optimizer, index):
    group = optimizer._param_groups[index]
    optimizer._apply_optimize(None, None, {**group, "params": pairs(group["params"])}, index)


@both_optimizers
@pytest.mark.parametrize("depth", [0, 7, 200])
def test_a_wrapped_clip_has_one_norm_over_all_groups(optimizers, depth):
    clip = Clip(1)
    weights, optimizer = in_groups(optimizers, Wrapper(clip, depth))
    for step in (1, 2):
        is_late = step == 1 and optimizers is paddle.optimizer
        with pytest.warns(match="its Wrapper gets all") if is_late else contextlib.nullcontext():
            optimizer.step()
        assert clip.last_norm == 26
        assert items(weights) == pytest.approx([-step * each / 13 for each in (3, 4, 12)])


@both_optimizers
@pytest.mark.parametrize("gradients", [(np.nan, 4, 12), (3, 4, np.nan)])
@pytest.mark.filterwarnings("ignore:The optimizer calls the clip once")
def test_a_wrapped_clip_skips_all_groups(optimizers, gradients):
    weights, optimizer = in_groups(optimizers, Wrapper(clip := Clip(1), 30), gradients)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="step skipped"):
            optimizer.step()
    assert (items(weights), clip.skipped_steps) == ([0, 0, 0], 2)


@both_optimizers
@pytest.mark.parametrize("wrap_first", [False, True])
def test_groups_that_reach_one_clip_by_different_ways_are_refused(optimizers, wrap_first):
    clip = Clip(1)
    groups = [
        {"params": [parameter([3])], "grad_clip": Wrapper(clip) if wrap_first else clip},
        {"params": [parameter([4])], "grad_clip": Wrapper(clip)},
    ]
    with pytest.raises(ValueError, match="through different grad_clip objects"):
        optimizers.SGD(1.0, groups).step()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("how", ["subclass", "on the object", "__call__"])
@pytest.mark.parametrize("method", ["step", "_apply_optimize"])
def test_our_optimizers_call_an_override(grouped, how, method):
    class Called(Clip):
        def __call__(self, params_grads):
            return super().__call__([(p, 2 * g) for p, g in params_grads])

    clip = {"subclass": Subclass, "on the object": Clip, "__call__": Called}[how](1)
    if how == "on the object":
        inner = clip._dygraph_clip
        clip._dygraph_clip = lambda given: inner([(p, 2 * g) for p, g in given])
    weights = [parameter([3]), parameter([4])]
    given = [{"params": [each]} for each in weights] if grouped else weights
    optimizer = pm.optimizer.SGD(1.0, given, grad_clip=clip)
    if method == "step":
        optimizer.step()
    elif grouped:
        step_one_group(optimizer, 0), step_one_group(optimizer, 1)
    else:
        optimizer._apply_optimize(None, None, pairs(weights))
    assert (clip.last_norm, items(weights)) == (10, pytest.approx([-0.6, -0.8]))


@both_optimizers
@pytest.mark.parametrize("earlier", ["a whole step", "the first group alone", "the second alone"])
def test_a_group_that_is_stepped_alone_gets_no_old_verdict(optimizers, earlier):
    clip = Clip(1)
    weights, optimizer = in_groups(optimizers, clip, (0.3, 0.4))
    clip.attach(optimizer)
    optimizer.step() if "whole" in earlier else step_one_group(optimizer, int("second" in earlier))
    optimizer.clear_grad()
    backward(weights[1], [12])
    before = weights[1].item()
    step_one_group(optimizer, 1)
    assert (clip.last_norm, weights[1].item()) == (12, pytest.approx(before - 1))


@both_optimizers
def test_groups_that_are_stepped_by_hand_in_any_order_share_a_norm(optimizers):
    clip = Clip(1)
    weights, optimizer = in_groups(optimizers, clip)
    clip.attach(optimizer)
    for index in (2, 0, 1):
        step_one_group(optimizer, index)
    assert items(weights) == pytest.approx([-3 / 13, -4 / 13, -12 / 13])


@pytest.mark.parametrize("kind", ["Adam", "Momentum"])
@pytest.mark.parametrize("replacement", [None, Clip(1), paddle.nn.ClipGradByValue(1)], ids=str)
def test_a_multi_tensor_optimizer_goes_on_without_the_clip_that_skipped(kind, replacement):
    weight = parameter([np.nan])
    optimizer = getattr(paddle.optimizer, kind)(
        0.1, parameters=[weight], grad_clip=Clip(1), use_multi_tensor=True
    )
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    optimizer._grad_clip = replacement
    set_gradient(weight, [1])
    optimizer.step()
    assert weight.item() == pytest.approx(-0.1)


@both_optimizers
def test_a_skipped_step_does_not_outlast_the_scaler(optimizers):
    weight = parameter([np.nan])
    optimizer = optimizers.SGD(1.0, [weight], grad_clip=Clip(1))
    optimizer._set_auxiliary_var("found_inf", False)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert optimizer._get_auxiliary_var("found_inf")
    if optimizers is pm.optimizer:  # Paddle's cannot be copied after a step
        assert copy.deepcopy(optimizer)._get_auxiliary_var("found_inf") is False
    set_gradient(weight, [1])
    optimizer.step()
    assert weight.item() == -1


@both_optimizers
def test_the_work_of_a_step_is_linear_in_the_number_of_groups(optimizers):
    def calls(count):
        events, clip = [], Clip(1)
        sys.setprofile(lambda frame, *_: events.append("paddle_moe" in frame.f_code.co_filename))
        clip.attach(in_groups(optimizers, clip, [1] * count)[1]).step()
        sys.setprofile(None)
        return sum(events)

    assert calls(200) < 10.5 * calls(20)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_paddle_still_has_the_frames_that_we_look_for(kind):
    class Spy(ClipGradBase):
        def _dygraph_clip(self, params_grads):
            seen.append(clip_context()[2:5])
            return params_grads

    seen, spy = [], Spy()
    weights, optimizer = in_groups(paddle.optimizer, spy, [1], kind)
    optimizer.step()
    step_one_group(optimizer, 0)
    plain = getattr(paddle.optimizer, kind)(parameters=weights, grad_clip=spy)
    plain.apply_gradients(pairs(weights))
    spy([])
    expected = [(optimizer, spy, True), (optimizer, spy, False), (plain, None, False)]
    assert seen == [*expected, (None, None, False)]


@pytest.mark.filterwarnings("ignore:The optimizer calls the clip once")
def test_two_clips_in_one_wrapper_are_refused_until_they_are_attached():
    class Chain(Wrapper):
        def _dygraph_clip(self, params_grads):
            return self.clip(measuring(params_grads))

    measuring, clip = Clip(np.inf), Clip(np.inf)
    weights, optimizer = in_groups(paddle.optimizer, Chain(clip))
    with pytest.raises(ValueError, match=r"Chain calls .* several clips.* clip\.attach"):
        optimizer.step()
    assert items(weights) == [0, 0, 0]
    clip.attach(in_groups(paddle.optimizer, Chain(clip))[1]).step()
    assert measuring.last_norm == clip.last_norm == 13
