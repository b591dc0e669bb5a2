"""Set-ups that leave something unsaid, on gloo and on the branches for NCCL."""

import contextlib
import gc

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from support.decoders import tiny_decoder
from support.models import ids, one_process_norm, own_slice, run_backward, tiny_gpt2
from support.ranks import mine
from support.runs import casting
from support.tensors import pairs, parameter, set_gradient, tensor, values
from support.zero import distributed

Clip = pm.ClipGradByGlobalNorm
two = pytest.mark.ranks(2)
both_optimizers = pytest.mark.parametrize(
    "optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"]
)


def stepper(way, weights, layout):
    optimizer = distributed(weights, layout) if way == "wrapper" else pm.optimizer.SGD(1.0, weights)

    def step():
        way == "wrapper" or pm.sync_gradients(weights, layout)
        optimizer.step()
        optimizer.clear_grad()

    return step


@two
@both_optimizers
@pytest.mark.parametrize("degrees", [{}, {"tp": 2}, {"sharding": 2}], ids=str)
def test_gradients_that_are_no_copies(optimizers, degrees, timing):
    weight = parameter([mine(3, 4)], name="w")
    optimizer = optimizers.SGD(1.0, [weight], grad_clip=Clip(1, layout=pm.Layout(**degrees)))
    with pytest.raises(RuntimeError, match="'w' differs between ranks"):
        optimizer.step()
    assert (weight.item(), weight.grad.item()) == (0, mine(3, 4))


@two
@pytest.mark.parametrize("way", ["a call", "a stock optimizer", "ours"])
@pytest.mark.parametrize("has_layout", [True, False])
def test_a_zero_layout_with_sync_gradients(way, has_layout, timing):
    layout, weight = pm.Layout(sharding=2), parameter(mine([2, 8], [4, 0]))
    clip = Clip(9, layout=layout if has_layout else None)
    pm.sync_gradients([weight], layout)
    package = pm if way == "ours" else paddle
    optimizer = package.optimizer.SGD(1.0, [weight], grad_clip=clip)
    clip(pairs([weight])) if way == "a call" else optimizer.step()
    assert clip.last_norm == 5


@two
@both_optimizers
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"tp": 2}], ids=str)
def test_a_clip_takes_the_layout_of_its_parameters(optimizers, degrees, timing):
    layout, clip = pm.Layout(**degrees), Clip(1)
    clip([])
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    optimizers.SGD(0.1, model.parameters(), grad_clip=clip).step()
    assert clip.last_norm == pytest.approx(one_process_norm(4), rel=1e-6) and clip.layout is layout


@two
@pytest.mark.parametrize("way", ["wrapper", "sync_gradients"])
@pytest.mark.parametrize("values_of_the_second", [[1, 3], [2, 1], [-1, 2]], ids=str)
def test_copies_that_start_apart_are_refused_and_left_alone(way, values_of_the_second, timing):
    weight = parameter([1, 1], weight=(start := mine([1, 2], values_of_the_second)), name="w")
    step = stepper(way, [weight], pm.Layout())
    with pytest.raises(ValueError, match="'w' has different values on ranks 0 and 1"):
        step()
    assert weight.tolist() == start
    weight.set_value(tensor([1, 2]))  # as a checkpoint would
    step()
    assert weight.tolist() == [0, 1]


@two
@pytest.mark.parametrize("way", ["wrapper", "sync_gradients"])
def test_equal_weights_in_another_order(way):
    weights = [parameter([size], name=f"w{size}") for size in (1, 3)]
    with pytest.raises(ValueError, match="list different parameters in the place of 'w"):
        stepper(way, mine(weights, weights[::-1]), pm.Layout())()


@two
@both_optimizers
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("kind", [nn.ClipGradByGlobalNorm, nn.ClipGradByNorm])
def test_paddles_clip_on_a_sharded_model(optimizers, degrees, kind):
    layout = pm.Layout(**degrees)
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    with pytest.raises(TypeError, match="would see only this rank's part"):
        optimizers.SGD(0.1, model.parameters(), grad_clip=kind(0.1)).step()
    assert pm.check_replicas(model, layout) == []


@two
@pytest.mark.parametrize("degrees", [{}, {"ep": 2}, {"tp": 2}], ids=str)
def test_lamb_needs_whole_weights(degrees):
    layout = pm.Layout(**degrees)
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    refusal = pytest.raises(TypeError, match="Lamb goes by each weight's norm")
    with refusal if degrees else contextlib.nullcontext():
        paddle.optimizer.Lamb(parameters=model.parameters(), grad_clip=Clip(1)).step()
    assert pm.check_replicas(model, layout) == []


@two
@both_optimizers
@pytest.mark.fake_gpu
def test_a_scaler_that_sees_one_ranks_experts(optimizers):
    layout, weights = pm.Layout(ep=2), [parameter([4]), parameter([8], is_expert=True)]
    with paddle.amp.auto_cast(dtype="float16"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=4)
    pm.sync_gradients(weights, layout)
    with pytest.raises(ValueError, match="lower their scales apart"):
        scaler.step(optimizers.SGD(1.0, weights))
    scaler.step(optimizers.SGD(1.0, weights, grad_clip=Clip(np.inf)))
    assert [each.item() for each in weights] == [-1, -1]


@two
@both_optimizers
def test_experts_of_the_users_that_data_parallel_has_left_out(optimizers):
    layout, dense, expert = pm.Layout(ep=2), nn.Linear(1, 1), nn.Linear(1, 1, bias_attr=False)
    expert.weight.no_sync = True
    model, clip = paddle.DataParallel(nn.Sequential(dense, expert)), Clip(np.inf, layout=layout)
    optimizer = optimizers.SGD(0.0, model.parameters(), grad_clip=clip)
    for _ in range(2):
        model(paddle.ones([1, 1])).sum().backward()
        with pytest.raises(RuntimeError, match="has not been through sync_gradients"):
            optimizer.step()
        pm.sync_gradients([expert.weight], layout)
        optimizer.step()
        optimizer.clear_grad()
        expected = abs(dense.weight.item()) / 2**0.5
        assert clip.norms["expert"] == pytest.approx(expected, rel=1e-6)


@two
def test_a_weight_that_is_thawed_inside_data_parallel():
    layer = nn.Linear(1, 1)
    layer.weight.stop_gradient = True
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters(), grad_clip=Clip(9))
    model = paddle.DataParallel(layer)
    layer.weight.stop_gradient = False
    model(tensor([[mine(1, 3)]])).sum().backward()
    with pytest.raises(RuntimeError, match="differs between ranks.* frozen when it was made"):
        optimizer.step()


@two
def test_a_whole_weight_that_is_marked_as_split(random):
    weight = parameter(random.normal(size=(3, 3)), weight=random.normal(size=(3, 3)), name="w")
    weight.is_distributed = True
    with pytest.raises(ValueError, match="'w' has is_distributed=True, but the ranks"):
        Clip(1, layout=pm.Layout(tp=2))(pairs([weight]))


def test_a_gradient_in_main_grad_is_not_taken_for_none():
    with pytest.raises(ValueError, match="paired with None, but has a gradient in main_grad"):
        Clip(1)(pairs([parameter(weight=[0], main_grad=tensor([3]))]))


OTHER_CLIPS = {"ours": lambda: Clip(9), "none": lambda: None, "stock": lambda: nn.ClipGradByNorm(9)}


@pytest.mark.parametrize("way", ["stock", "attached", "fused", "wrapper"])
@pytest.mark.parametrize("other", OTHER_CLIPS)
@pytest.mark.parametrize("bad", [0, 1])
def test_groups_with_different_clips_skip_together(way, other, bad):
    weights, clip = [parameter([1.0]), parameter([1.0])], Clip(9, adaptive=pm.adaptive.ZClip())
    clips = (clip, OTHER_CLIPS[other]())
    groups = [{"params": [p], "grad_clip": each} for p, each in zip(weights, clips, strict=True)]
    optimizer = (paddle if way in ("stock", "attached") else pm).optimizer.SGD(1.0, groups)
    optimizer = clip.attach(optimizer) if way == "attached" else optimizer
    if way == "wrapper":
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout())
    for step in (1, 2):
        set_gradient(weights[bad], [np.nan])
        with pytest.warns(RuntimeWarning, match=f"'{weights[bad].name}' is not finite"):
            optimizer.step()
        for each in weights:
            set_gradient(each, [1])
        optimizer.step()
        assert [each.item() for each in weights] == [-step] * 2
    assert clip.skipped_steps == clip.state_dict()["adaptive"]["ZClip"]["steps"] == 2


@two
@pytest.mark.filterwarnings("ignore:.*step skipped")
def test_a_nan_on_one_rank_in_a_group_without_a_clip(timing):
    weights = [parameter([1.0]), parameter([mine(1, np.nan)], is_expert=True)]
    groups = [{"params": weights[:1], "grad_clip": Clip(9)}, {"params": weights[1:]}]
    distributed(groups, pm.Layout(ep=2)).step()
    assert [each.item() for each in weights] == [0, 0]


@pytest.mark.parametrize("wrap", [False, True])
def test_a_subclass_that_overrides_the_update_is_called(wrap):
    class Halving(pm.optimizer.AdamW):
        def _append_optimize_op(self, block, param_and_grad):
            super()._append_optimize_op(block, param_and_grad)
            pm.ops.scale_([param_and_grad[0]], 0.5)

    weight = parameter([1.0], weight=[5])
    optimizer = Halving(1.0, parameters=[weight], weight_decay=0.0, grad_clip=Clip(9))
    (pm.optimizer.DistributedOptimizer(optimizer, pm.Layout()) if wrap else optimizer).step()
    assert weight.item() == pytest.approx(2)


@pytest.mark.parametrize("hook", ["_create_param_lr", "_apply_optimize", "_add_moments_pows"])
def test_an_override_that_would_not_be_called_is_refused(hook):
    kind = type("Mine", (pm.optimizer.AdamW,), {hook: lambda *_: None})
    with pytest.raises(NotImplementedError, match=f"Mine overrides {hook}"):
        kind(parameters=[parameter([1.0])])


@two
def test_a_subclass_that_overrides_step_sees_reduced_gradients(timing):
    class Reading(pm.optimizer.SGD):
        def step(self):
            seen.append(weight.grad.item())
            super().step()

    seen, weight = [], parameter([mine(1, 3)])
    pm.optimizer.DistributedOptimizer(Reading(1.0, [weight]), pm.Layout()).step()
    assert (seen, weight.item()) == ([2], -2)


@pytest.fixture
def frozen_heap():
    yield gc.freeze
    gc.unfreeze()


@pytest.mark.fake_gpu
@both_optimizers
def test_a_load_of_weights_holds_beside_masters(optimizers, frozen_heap, tmp_path):
    saved, model = (nn.ParameterList([parameter(None, "bfloat16", weight=[v])]) for v in (8, 1))
    optimizer = optimizers.SGD(1.0, model.parameters(), multi_precision=True)
    set_gradient(model[0], [0.25], "bfloat16")
    optimizer.step()
    pm.save_checkpoint(tmp_path, saved)
    frozen_heap()
    pm.load_checkpoint(tmp_path, model)
    optimizer.step()
    assert values(model[0]) == 7.75


@two
@both_optimizers
def test_state_is_cut_with_the_weights_on_a_frozen_heap(optimizers, frozen_heap):
    def run(layout):
        model = tiny_gpt2()
        optimizer = optimizers.AdamW(0.1, epsilon=1e-3, parameters=model.parameters())
        for step in range(2):
            if step and layout:
                frozen_heap()
                pm.shard_model(model, layout)
            model(ids(), labels=ids()).loss.backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
        return pm.gather_state_dict(model, layout) if layout else model.state_dict()

    for ours, theirs in zip(run(pm.Layout(tp=2)).values(), run(None).values(), strict=True):
        np.testing.assert_allclose(values(ours), values(theirs), atol=1e-4)


@both_optimizers
def test_a_weight_that_is_frozen_when_the_groups_are_made_trains_once_thawed(optimizers):
    layer = nn.Linear(1, 1, nn.initializer.Constant(0))
    layer.weight.stop_gradient = True
    optimizer = optimizers.SGD(1.0, pm.create_param_groups(layer, 0.0))
    for is_frozen in (True, False):
        layer.weight.stop_gradient = is_frozen
        layer(tensor([[3]])).sum().backward()
        optimizer.step()
    assert layer.weight.item() == -3


@pytest.mark.parametrize("shard", [False, True])
def test_the_experts_biases_are_exempt_from_decay(shard):
    layer = pm.MoELayer(4, 8, 2, shared_experts=1)
    layer = pm.shard_model(layer, pm.Layout()) if shard else layer
    groups = pm.create_param_groups(layer, 0.1, exempt_norms_and_biases=True)
    exempt = {id(p) for each in groups if not each["weight_decay"] for p in each["params"]}
    names = [name.split(".")[-1] for name, p in layer.named_parameters() if id(p) in exempt]
    assert names == ["b1", "b2", "bias", "bias"]


@pytest.mark.parametrize("field", ["num_layers", "n_layer", "num_local_experts", "colour"])
def test_a_config_refuses_a_field_that_its_family_lacks(field):
    with pytest.raises(ValueError, match=f"A llama has no field '{field}'"):
        pm.models.CausalLMConfig("llama", **{field: 2}, use_cache=False)


def long_run(ranks, degrees, steps):
    marks = [pytest.mark.ranks(ranks), *[pytest.mark.slow] * (steps > 20)]
    return pytest.param(degrees, steps, marks=marks, id=f"{degrees} on {ranks}, {steps} steps")


LAYOUTS = [{}, {"tp": 2}, {"ep": 2}, {"sharding": 2}, {"ep": 2, "sharding": 2}]
OF_FOUR = [
    {"tp": 2, "sharding": 2},
    {"tp": 2, "ep": 2},
    {"tp": 2, "ep": 2, "expert_tp": 1, "sharding": 2},
]


@pytest.mark.fake_gpu
@pytest.mark.filterwarnings("ignore:.*step skipped")
@pytest.mark.parametrize("is_wrapped", [True, False], ids=["wrapper", "sync_gradients"])
@pytest.mark.parametrize(
    ("degrees", "steps"),
    [
        long_run(2, {"tp": 2}, 12),
        *(long_run(2, degrees, 150) for degrees in LAYOUTS),
        *(long_run(4, degrees, 60) for degrees in OF_FOUR),
    ],
)
def test_a_long_bfloat16_run_is_never_refused(degrees, steps, is_wrapped, monkeypatch):
    """Three experts stay idle, backward rounds as atomic adds would, and checks come late."""
    monkeypatch.setattr(
        pm.comm.deferred_read, "delay_on", lambda device: pm.comm.deferred_read.GPU_DELAY
    )
    layout = pm.Layout(**degrees)
    noise = np.random.default_rng(layout.rank)
    model = tiny_decoder("ernie4_5_moe", moe_k=1, moe_layer_start_index=0, num_hidden_layers=1)
    model.layers[0].mlp.correction_bias.set_value(np.array([9, 0, 0, 0], "float32"))
    pm.shard_model(paddle.amp.decorate(model, level="O2", dtype="bfloat16"), layout)
    for each in model.parameters():
        each.register_hook(
            lambda g: (
                (g.astype("float32") * tensor(1 + 1e-3 * noise.normal(size=g.shape))).astype(
                    g.dtype
                )
                if g.dtype == paddle.bfloat16
                else g
            )
        )
    clip = Clip(1.0, adaptive=pm.adaptive.SkipSpikes(8))
    optimizer = pm.optimizer.AdamW(
        0.01, parameters=pm.create_param_groups(model, 0.1), grad_clip=clip
    )
    optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout) if is_wrapped else optimizer
    losses = []
    for step in range(steps):
        batch = own_slice(ids(step % 3), layout)
        with casting("O2", "bfloat16"):
            loss = model(batch, labels=batch).loss
        is_bad = step % 10 == 1 and layout.dp_rank == 0
        (loss * (np.inf if is_bad else {4: 0, 7: 1000}.get(step % 20, 1))).backward()
        is_wrapped or pm.sync_gradients(model, layout)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=step % 2 == 0)
        losses.append(loss.item())
    assert clip.skipped_steps > steps // 10 and sum(losses[-3:]) < sum(losses[:3])
    assert model.layers[0].mlp.tokens_per_expert.tolist()[1:] == [0, 0, 0]
    assert pm.check_replicas(model, layout) == []
