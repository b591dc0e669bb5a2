import copy
import gc
import json
import sys
import weakref

import numpy as np
import paddle
import pytest
from paddle.incubate.distributed.models import moe

import paddle_moe as pm
from paddle_moe.comm import deferred_read
from support.programs import static_program
from support.tensors import (
    bits,
    needs_paddle_3,
    norm_of,
    pairs,
    parameter,
    set_gradient,
    sparse_parameter,
    tensor,
    values,
)

Clip = pm.ClipGradByGlobalNorm


def test_it_stands_in_for_paddles_class():
    assert Clip is pm.ClipGradForMOEByGlobalNorm
    assert isinstance(Clip(1), paddle.nn.clip.ClipGradBase)
    ours, theirs = (kind(2, None, None, "g") for kind in (Clip, moe.ClipGradByGlobalNorm))
    assert str(ours) == str(theirs)
    assert {name: getattr(ours, name) for name in vars(theirs)} == vars(theirs)


@pytest.mark.parametrize("limit", [0.5, 1e4])
@pytest.mark.parametrize("theirs", [moe.ClipGradByGlobalNorm, paddle.nn.ClipGradByGlobalNorm])
def test_it_agrees_with_paddle(random, theirs, limit):
    arrays = [random.normal(size=shape) for shape in [(7,), (30, 40), (5,)]]

    def clipped(kind):
        parameters = [parameter(array) for array in arrays] + [parameter(weight=[1.0])]
        parameters[2].need_clip = False
        return [values(gradient) for _, gradient in kind(limit)(pairs(parameters))]

    for got, want in zip(clipped(Clip), clipped(theirs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("sum_dtype", [None, "float32", "float64"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_get_l2_norm_pow_agrees_with_paddle(dtype, sum_dtype):
    given = pairs([parameter([3], dtype), parameter([4]), parameter([9], need_clip=False)])
    total, kind = Clip.get_l2_norm_pow(given, sum_dtype)
    expected, expected_kind = moe.ClipGradByGlobalNorm.get_l2_norm_pow(given, sum_dtype)
    assert (total.tolist(), total.dtype, kind) == (expected.tolist(), expected.dtype, expected_kind)
    assert Clip.get_l2_norm_pow([(given[0][0], None)]) == (None, None)


def test_get_l2_norm_pow_does_not_overflow():
    assert Clip.get_l2_norm_pow(pairs([parameter([300, 400], "float16")]))[0].item() == 250_000
    assert Clip.get_l2_norm_pow(pairs([parameter([3e20, 4e20])]))[0].item() == pytest.approx(25e40)


def test_gradients_keep_dtype_shape_and_storage(device):
    given = pairs(
        [parameter([3], "float16"), parameter([4]), parameter(0.0), parameter([12], "float64")]
    )
    before = [(g.dtype, g.shape, g.data_ptr()) for _, g in given]
    clip = Clip(6.5)
    assert clip.last_norm is None
    result = clip(given)
    assert clip.last_norm == 13
    assert [(g.dtype, g.shape, g.data_ptr()) for _, g in result] == before
    assert [values(g).tolist() for _, g in result] == [[1.5], [2], 0, [6]]


def test_no_gradients(device):
    clip = Clip(1)
    assert clip([]) == clip([(parameter(weight=[1.0]), None)]) == []
    assert clip.last_norm == 0


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_norm_types(kernels, random, order, dtype):
    given = pairs([parameter(random.normal(size=size), dtype) for size in (3, 70_001)])
    norm = norm_of([values(g) for _, g in given], order)
    clip = Clip(np.inf, norm_type=order)
    clip(given)
    assert clip.last_norm == pytest.approx(norm, rel=1e-12 if dtype == "float64" else 1e-6)
    clip.clip_norm = clip.last_norm / 2
    clip(given)
    assert norm_of([values(g) for _, g in given], order) == pytest.approx(norm / 2, rel=1e-6)


def test_sparse_rows_are_merged_first():
    weight, clip = sparse_parameter([0, 0, 1], [1, 2, 4]), Clip(2.5)
    assert Clip.get_l2_norm_pow(pairs([weight]))[0].item() == 25
    paddle.optimizer.SGD(1.0, [weight], grad_clip=clip).step()
    assert clip.last_norm == 5
    assert values(weight).ravel().tolist() == [-1.5, -2, 0]


def test_a_gradient_listed_twice_counts_once(device):
    weight, clip = parameter([3, 4]), Clip(2.5)
    clip(pairs([weight, weight]))
    assert (clip.last_norm, values(weight.grad).tolist()) == (5, [1.5, 2])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_a_non_finite_gradient_skips_the_step(kernels, bad, order):
    given = pairs(
        [parameter([3]), parameter([3, bad], name="first"), parameter([bad], name="second")]
    )
    before = [bits(g) for _, g in given]
    clip = Clip(1, norm_type=order)
    with pytest.warns(RuntimeWarning, match="parameter 'first' is not finite: step skipped"):
        assert clip(given) == []
    np.testing.assert_equal(clip.last_norm, bad)
    assert [bits(g) for _, g in given] == before
    assert len(clip(given[:1])) == clip.skipped_steps == 1


@pytest.mark.parametrize("need_clip", [True, False])
def test_a_skipped_step_leaves_weights_and_moments(need_clip):
    weight = parameter([3, 4], weight=[1, 2], need_clip=need_clip)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[weight], grad_clip=Clip(1))
    optimizer.step()
    before = [bits(each) for each in (weight, *optimizer.state_dict().values())]
    set_gradient(weight, [3, np.inf])
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert [bits(each) for each in (weight, *optimizer.state_dict().values())] == before


@pytest.mark.parametrize("kind", [paddle.optimizer.Adam, paddle.optimizer.Momentum])
@pytest.mark.parametrize("grouped", [False, True])
def test_paddles_multi_tensor_optimizers_skip_and_go_on(kind, grouped):
    weights, clip = [parameter([np.nan]), parameter([1.0])], Clip(1)
    parameters = [{"params": [each]} for each in weights] if grouped else weights
    optimizer = clip.attach(kind(0.1, parameters=parameters, grad_clip=clip, use_multi_tensor=True))
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert [each.item() for each in weights] == [0, 0]
    set_gradient(weights[0], [0.0])
    optimizer.step()
    assert [each.item() for each in weights] == pytest.approx([0, -0.1])


def test_nonfinite_raise(device):
    weight, clip = parameter([3, np.inf], name="w"), Clip(1, nonfinite="raise")
    with pytest.raises(FloatingPointError, match="parameter 'w'"):
        clip(pairs([weight]))
    assert (values(weight.grad).tolist(), clip.skipped_steps) == ([3, np.inf], 0)


def test_nonfinite_propagate(device):
    [(_, gradient)] = Clip(1, nonfinite="propagate")(pairs([parameter([3, np.nan])]))
    assert np.isnan(values(gradient)).all()


def test_norms_by_label(device):
    marks = [{}, {"is_expert": True}, {"no_sync": True}, {"is_gate": True}, {"is_norm": True}]
    clip = Clip(100)
    clip(
        pairs(
            [parameter([size], **mark) for size, mark in zip([2, 3, 4, 6, 4], marks, strict=True)]
        )
    )
    assert clip.norms == {"dense": 2, "expert": 5, "gate": 6, "norm": 4}
    assert clip.stat == {"global_grad_norm": 9, "moe_grad_norm": 5, "local_grad_norm": 56**0.5}


def test_norms_by_the_users_labels():
    clip = Clip(100, label_func=lambda p: p.name[0], labels=["a", "b", "c"])
    clip(pairs([parameter([3], name="a1"), parameter([12], name="b"), parameter([4], name="a2")]))
    assert (clip.norms, clip.last_norm) == ({"a": 5, "b": 12, "c": 0}, 13)
    with pytest.raises(ValueError, match="gives 'd' for parameter 'd'"):
        clip(pairs([parameter([1], name="d")]))


@pytest.mark.parametrize(("order", "dense", "experts"), [(2, 12, 5), (1, 12, 7), (np.inf, 12, 4)])
def test_stat_has_the_experts_norm_whatever_the_labels(order, dense, experts):
    clip = Clip(100, norm_type=order, label_func=lambda p: p.name, labels=["a", "expert"])
    marked = [parameter([3], name="a", is_expert=True), parameter([4], name="a", is_expert=True)]
    clip(pairs([*marked, parameter([12], name="expert")]))
    assert (clip.stat["local_grad_norm"], clip.stat["moe_grad_norm"]) == (dense, experts)


def test_state_dict():
    clip, resumed = Clip(1), Clip(2)
    with pytest.warns(RuntimeWarning, match="1 so far"):
        clip(pairs([parameter([np.nan])]))
    resumed.set_state_dict(json.loads(json.dumps(clip.state_dict())))
    with pytest.warns(RuntimeWarning, match="2 so far"):
        resumed(pairs([parameter([np.nan])]))
    assert (copy.deepcopy(resumed).skipped_steps, resumed.clip_norm) == (2, 2)
    for state, error, message in [
        ({"moment1": 0}, ValueError, "Missing: skipped_steps. Unexpected: moment1"),
        ({"skipped_steps": -1}, ValueError, "skipped_steps is -1"),
        ([], TypeError, "state_dict must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            resumed.set_state_dict(state)
    assert resumed.skipped_steps == 2


def test_on_a_gpu_a_skipped_step_is_reported_later_or_on_demand(monkeypatch):
    monkeypatch.setattr(deferred_read, "delay_on", lambda device: deferred_read.GPU_DELAY)
    weight, clip = parameter([np.nan], name="w"), Clip(1)
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=clip)
    for _ in range(deferred_read.GPU_DELAY):
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="'w' is not finite.*1 so far"):
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="so far"):
        assert (clip.skipped_steps, weight.item()) == (deferred_read.GPU_DELAY + 1, 0)


@pytest.mark.parametrize(
    "show",
    [
        lambda model: pm.create_param_groups(model, 0.0),
        lambda model: pm.shard_model(model, pm.Layout()),
        lambda model: pm.sync_gradients(model.named_parameters(), pm.Layout()),
        lambda model: pm.check_replicas(model, pm.Layout()),
    ],
)
def test_messages_use_the_name_in_a_model_that_we_have_seen(show):
    model = paddle.nn.LayerDict({"mlp": pm.MoELayer(2, 2, 2)})
    show(model)
    pm.check_replicas(model["mlp"], pm.Layout())  # a part of it says less
    weight = model["mlp"].experts.w1
    with pytest.warns(RuntimeWarning, match=r"parameter 'mlp\.experts\.w1'"):
        Clip(1)([(weight, tensor([np.nan]))])
    with pytest.raises(TypeError, match=r"parameter 'mlp\.experts\.w1'"):
        Clip(1)([(weight, paddle.to_tensor([1]))])


def test_new_parameters_on_every_step_leave_nothing_behind():
    def growth(use):
        sizes = []
        for _ in range(2):
            for _ in range(200):
                use(pairs([parameter([1]) for _ in range(5)]))
            gc.collect()
            sizes.append(sys.getallocatedblocks())
        return sizes[1] - sizes[0]

    # Paddle keeps a little of each of the thousand parameters, and our cache the last few dozen.
    assert growth(Clip(1)) - growth(len) < 900


def test_changes_between_steps_are_seen(device):
    first, second, clip = parameter([3]), parameter([4]), Clip(np.inf)

    def norm():
        clip(pairs([first, second]))
        return clip.last_norm

    assert norm() == 5
    second.need_clip = False
    assert norm() == 3
    second.need_clip = True
    first.clear_gradient(set_to_zero=False)
    assert norm() == 4
    set_gradient(first, [7.5])
    assert norm() == 8.5


def test_a_new_parameter_at_an_old_address_is_not_taken_for_the_old():
    clip = Clip(np.inf)
    for index in range(300):
        clip(pairs([parameter([3], is_expert=index % 2 == 1)]))
        assert clip.norms["expert"] == 3 * (index % 2)


def test_it_keeps_no_parameter_alive():
    weight, clip = parameter([3]), Clip(1)
    clip(pairs([weight]))
    reference = weakref.ref(weight)
    del weight
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("fused_step", [False, True])
def test_a_steady_step_runs_no_python_for_each_tensor(fused_step):
    def calls(count):
        parameters, clip = [parameter([1.0], is_expert=True) for _ in range(count)], Clip(1)
        optimizer = pm.optimizer.AdamW(parameters=parameters, grad_clip=clip)
        events = []
        for profiler in (None, lambda *event: events.append(event[1])):
            for each in parameters:
                each.main_grad = tensor([1.0])  # a new object each step, as fleet makes it
            given = pairs(parameters)
            gc.collect()  # or it may happen, with its callbacks, inside the call
            sys.setprofile(profiler)
            optimizer.step() if fused_step else clip(given)
            sys.setprofile(None)
        return len(events)

    assert calls(200) == calls(2)


def test_a_copy_works_on_its_own():
    clip = Clip(2, norm_type=1)
    clip(pairs([parameter([1])]))
    twin = copy.deepcopy(clip)
    twin(pairs([parameter([3, 4])]))
    assert (clip.last_norm, twin.last_norm, twin.clip_norm) == (1, 7, 2)
    assert copy.copy(clip).last_norm == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"clip_norm": -1}, ValueError, "clip_norm is -1.0"),
        ({"clip_norm": np.nan}, ValueError, "clip_norm is nan"),
        ({"clip_norm": None}, TypeError, "clip_norm must be a number"),
        ({"norm_type": 3}, ValueError, "norm_type is 3"),
        ({"nonfinite": "ignore"}, ValueError, "nonfinite is 'ignore'"),
        ({"is_expert_param_func": "expert"}, TypeError, "is_expert_param_func must be a function"),
        ({"verify": "yes"}, TypeError, "verify must be True or False"),
        ({"moe_group": [0, 1]}, TypeError, "moe_group must be"),
        ({"layout": 2}, TypeError, "layout must be"),
        ({"layout": pm.Layout(), "moe_group": pm.Layout().ep_group}, ValueError, "Both layout and"),
        ({"label_func": str}, ValueError, "label_func and labels go together"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Clip(**{"clip_norm": 1, **options})


def test_a_bad_gradient_is_named_and_changes_nothing():
    good, clip = parameter([3, 4]), Clip(1)
    with pytest.raises(TypeError, match="gradient of parameter 'w' has dtype int32"):
        clip([*pairs([good]), (parameter(weight=[0], name="w"), paddle.to_tensor([1], "int32"))])
    with pytest.raises(TypeError, match="must hold .* pairs"):
        clip([*pairs([good]), good])
    assert (values(good.grad).tolist(), clip.last_norm) == ([3, 4], None)


@pytest.mark.parametrize("zero", [0, 0.0, -0.0])
def test_a_max_norm_of_zero_is_refused(zero):
    """Other trainers take it to turn clipping off."""
    with pytest.raises(ValueError, match=r"make every gradient 0.*float\('inf'\)"):
        pm.ClipGradByGlobalNorm(zero)
    clip = pm.ClipGradByGlobalNorm(1)
    with pytest.raises(ValueError, match="make every gradient 0"):
        clip.clip_norm = zero
    assert clip.clip_norm == 1


@needs_paddle_3
def test_the_max_norm_of_a_static_program_cannot_be_set():
    clip = pm.ClipGradByGlobalNorm(2)
    clip.clip_norm = 1
    with static_program():
        weight = paddle.create_parameter([2], "float32")
        pm.optimizer.SGD(grad_clip=clip).minimize(weight.sum())
    with pytest.raises(RuntimeError, match="clip_norm was fixed when it was built"):
        clip.clip_norm = 0.5
