import copy
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet import meta_parallel

import paddle_moe as pm
from paddle_moe import sharding
from paddle_moe.sharding import ColumnParallelLinear, RowParallelLinear, declare_parts
from paddle_moe.sharding import SubModuleReplacementDescription as Replace
from support import muon
from support.models import assert_close, randomise
from support.ranks import init_fleet
from support.tensors import tensor, values

pytestmark = pytest.mark.ranks(2)
HEAD = 8
# Widths and groups. The default granularity would cut 96 unevenly.
KINDS = {
    "gate and up": ([96, 96], 1, None),
    "interleaved gate and up": ([96, 96], 96, None),
    "qkv": ([32, 16, 16], 1, HEAD),
    "qkv with 12 heads": ([96, 32, 32], 1, HEAD),
    "qkv in groups": ([96, 32, 32], 4, HEAD),
    "qkv without head_size": ([96, 32, 32], 1, None),
}


def columns_of(widths, groups):
    owners = np.tile(np.repeat(range(len(widths)), np.array(widths) // groups), groups)
    return [np.flatnonzero(owners == part) for part in range(len(widths))]


class Block(nn.Layer):
    """Multiplies the first part by the others, whose heads its own heads share."""

    def __init__(self, widths, groups, head_size):
        super().__init__()
        self.fused, self.out = nn.Linear(5, sum(widths)), nn.Linear(widths[0], 5)
        self.widths, self.groups = widths, groups
        declare_parts(self.fused.weight, widths, groups=groups, head_size=head_size)
        randomise(self)

    def forward(self, x):
        wide = paddle.tanh(self.fused(x))
        own = [each * wide.shape[-1] // sum(self.widths) for each in self.widths]
        groups = max(1, self.groups * own[0] // self.widths[0])
        first, *others = (
            wide.index_select(paddle.to_tensor(each), 1).reshape([len(x), -1, HEAD])
            for each in columns_of(own, groups)
        )
        for index, each in enumerate(others):
            first = first * (index + each.repeat_interleave(own[0] // own[1], 1))
        return self.out(first.flatten(1))


def policy_of(*layers, **parameters):
    class Own(sharding.Policy):
        def module_policy(self):
            cuts = {f"fused.{name}": cut for name, cut in parameters.items()}
            listed = [*layers, Replace("out", RowParallelLinear)]
            return {Block: sharding.ModulePolicyDescription({}, cuts, listed)}

    return Own


BY_LAYERS = policy_of(Replace("fused", ColumnParallelLinear))


@pytest.fixture
def x(random):
    return tensor(random.normal(size=(7, 5)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["layers", "parameters", "no policy"])
def test_a_declared_weight_gives_the_unsharded_output(x, kind, way):
    layout, model = pm.Layout(tp=2), Block(*KINDS[kind])
    expected, state = values(model(x)), copy.deepcopy(model.state_dict())
    cut = sharding.split_parameter
    if way == "no policy":
        for name in ("bias", "weight"):
            setattr(model.fused, name, cut(getattr(model.fused, name), layout))
        granularity = None if kind == "gate and up" else 1
        model.out = RowParallelLinear(model.out, layout, granularity=granularity)
    else:
        model.fused.bias.name = "named_by_the_user"
        policy = BY_LAYERS if way == "layers" else policy_of(bias=cut, weight=cut)
        pm.shard_model(model, layout, policy)
    np.testing.assert_allclose(values(model(x)), expected, atol=1e-5)
    assert_close(pm.gather_state_dict(model, layout), state)


def test_widths_as_an_argument(x):
    model = Block([96, 32, 32], 1, None)
    model.fused = randomise(nn.Linear(5, 160))
    expected = values(model(x))
    policy = policy_of(Replace("fused", ColumnParallelLinear, {"parts": [96, 32, 32]}))
    pm.shard_model(model, pm.Layout(tp=2), policy)
    np.testing.assert_allclose(values(model(x)), expected, atol=1e-5)


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_stack_of_experts(is_declared):
    layout, stack = pm.Layout(tp=2), paddle.create_parameter([1, 1, 6], "float32")
    stack.set_value(tensor([[range(6)]]))
    if is_declared:
        declare_parts(stack, [4, 2])
    own = sharding.split_experts(stack, layout, axis=2, parts=None if is_declared else [4, 2])
    assert own.flatten().tolist() == [[0, 1, 4], [2, 3, 5]][layout.tp_rank]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (KINDS["qkv"], {"parts": 2}, r"parts is 2, but .* ratio \[2, 1, 1\]"),
        (KINDS["gate and up"], {"parts": 1}, "parts is 1, but .* 2 equal parts"),
        (([48, 24, 24], 1, HEAD), {}, "tp=2 does not divide the number of key heads=3"),
        (([48, 24, 24], 3, HEAD), {}, "tp=2 does not divide the number of groups=3"),
        (([32, 8, 8], 1, None), {"granularity": HEAD}, "no multiple of granularity=8"),
    ],
)
def test_a_cut_that_would_be_another_function_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        ColumnParallelLinear(Block(*kind).fused, pm.Layout(tp=2), **options)


def test_a_row_parallel_layer_that_does_not_match_is_refused(x):
    layout, model = pm.Layout(tp=2), Block(*KINDS["qkv with 12 heads"])
    model.fused = ColumnParallelLinear(model.fused, layout)
    model.out = RowParallelLinear(model.out, layout)
    with pytest.raises(ValueError, match="The input is 48 wide.*granularity=1"):
        model(x)


def test_a_bias_that_contradicts_its_weight_is_refused():
    model, cut = Block(*KINDS["qkv"]), sharding.split_parameter
    with pytest.raises(ValueError, match="parts is 2, but .*its weight's"):
        pm.shard_model(model, pm.Layout(tp=2), policy_of(weight=cut, bias=partial(cut, parts=2)))
    declare_parts(model.fused.bias, 2)
    with pytest.raises(ValueError, match="has 2 equal parts, but its weight"):
        pm.shard_model(model, pm.Layout(tp=2), BY_LAYERS)


def test_a_late_declaration_must_fit_the_shards():
    column = ColumnParallelLinear(nn.Linear(5, 64), pm.Layout(tp=2), parts=[32, 16, 16])
    declare_parts(column.weight, [32, 16, 16], head_size=HEAD)
    for parts, groups in ((2, 1), ([32, 16, 16], 2)):
        with pytest.raises(ValueError, match="Call declare_parts before you shard it"):
            declare_parts(column.weight, parts, groups=groups)


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("kind", ["qkv with 12 heads", "qkv in groups"])
def test_muon_follows_it_across_checkpoints(x, shared_path, kind, by_head):
    widths, groups, _ = KINDS[kind]
    parts = muon.equal_parts(160, 160 // HEAD) if by_head else columns_of(widths, groups)
    rule = muon.Muon(lambda name, _: {"fused.weight": parts, "out.weight": muon.WHOLE}.get(name))
    twin, mode = Block(*KINDS[kind]), "split_head" if by_head else "split_qkv"
    start = {name: values(each) for name, each in twin.named_parameters()}
    weights, x = dict(start), paddle.concat([x, paddle.sin(3 * x)])
    for step, tp in enumerate((2, 1, 2)):
        layout = pm.Layout(tp=tp)
        model = pm.shard_model(Block(*KINDS[kind]), layout, BY_LAYERS)
        optimizer = pm.optimizer.Muon(0.02, model, muon_qkv_update_mode=mode)
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout)
        if step:
            pm.load_checkpoint(shared_path / str(step - 1), model, optimizer)
        paddle.sin(model(x)).sum().backward()
        optimizer.step()
        pm.save_checkpoint(shared_path / str(step), model, optimizer)
        paddle.sin(twin(x)).sum().backward()
        rule.step(weights, {name: values(each.grad) for name, each in twin.named_parameters()})
        twin.clear_gradients()
        twin.set_state_dict({name: each.astype("f") for name, each in weights.items()})
    muon.assert_moved_alike(pm.gather_state_dict(model, layout), weights, start, 1e-3)


@pytest.mark.slow
@pytest.mark.fake_gpu
@pytest.mark.parametrize(
    ("gather_output", "sees_model"), [(False, True), (True, True), (True, False)]
)
def test_one_of_fleets_layers_and_its_bias(x, gather_output, sees_model):
    layout, whole = init_fleet(mp_degree=2), Block(*KINDS["qkv"]).fused
    layer = meta_parallel.ColumnParallelLinear(5, 64, has_bias=True, gather_output=gather_output)
    parts = columns_of([32, 16, 16], 1)
    cut = [np.arange(64)] if gather_output else parts
    own = np.concatenate([np.split(each, 2)[layout.tp_rank] for each in cut])
    start = {name: values(each) for name, each in whole.named_parameters()}
    layer.set_state_dict({name: each[..., own].astype("f") for name, each in start.items()})
    declare_parts(layer.weight, [32, 16, 16], head_size=HEAD)
    if sees_model:
        assert_close(pm.gather_state_dict(layer, layout), whole.state_dict())
    optimizer = pm.optimizer.Muon(0.02, layer if sees_model else layer.parameters())
    optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout)
    for each in (layer, whole):
        paddle.sin(each(x)).sum().backward()
    optimizer.step()
    gradients = {name: values(each.grad) for name, each in whole.named_parameters()}
    muon.Muon(lambda name, _: parts if name == "weight" else None).step(
        weights := dict(start), gradients
    )
    muon.assert_moved_alike(pm.gather_state_dict(layer, layout), weights, start, 1e-3)


@pytest.mark.parametrize(("degrees", "width"), [({}, 16), ({"ep": 2, "expert_tp": 1}, 32)], ids=str)
def test_an_expert_is_sharded_over_expert_tp(x, degrees, width):
    layout, model = pm.Layout(tp=2, **degrees), Block(*KINDS["qkv"])
    expected = values(model(x))
    sharding.declare_experts(experts := nn.LayerList([model]), layout)
    pm.shard_model(experts, layout, BY_LAYERS)
    assert model.out.weight.shape == [width, 5]
    np.testing.assert_allclose(values(model(x)), expected, atol=1e-5)


def test_an_expert_whose_ranks_have_other_tokens_is_refused():
    layout, experts = pm.Layout(expert_tp=2), nn.LayerList([Block(*KINDS["qkv"])])
    sharding.declare_experts(experts, layout)
    with pytest.raises(ValueError, match="needs the same tokens on all ranks of expert_tp=2"):
        pm.shard_model(experts, layout, BY_LAYERS)


class Stack(nn.Layer):
    def __init__(self, bias_shape):
        super().__init__()
        self.w1 = declare_parts(self.create_parameter([2, 5, 8]), 2)
        self.b1 = self.create_parameter(bias_shape)


@pytest.mark.parametrize("bias_shape", [[2, 8], [2, 1, 8]], ids=str)
def test_a_stacks_bias_with_other_columns_is_refused(bias_shape):
    cut, layout = partial(sharding.split_experts, axis=-1), pm.Layout(tp=2)
    message = "is sharded as a single part, and the weight .* as 2 equal parts"

    class Own(sharding.Policy):
        def module_policy(self):
            return {Stack: sharding.ModulePolicyDescription({}, {"b1": cut, "w1": cut})}

    model, by_hand = Stack(bias_shape), Stack(bias_shape)
    with pytest.raises(ValueError, match=message):
        pm.shard_model(model, layout, Own)
    assert model.w1.shape == [2, 5, 8]
    declare_parts(model.b1, 2)
    assert pm.shard_model(model, layout, Own).b1.shape[-1] == 4
    by_hand.w1, by_hand.b1 = cut(by_hand.w1, layout), cut(by_hand.b1, layout)
    with pytest.raises(ValueError, match=message):
        pm.create_param_groups(by_hand, 0.1)


def test_a_bias_that_was_sharded_apart_from_its_weight_is_refused():
    layer, layout = Block(*KINDS["qkv"]).fused, pm.Layout(tp=2)
    layer.bias.name = "named_by_the_user"
    for name in ("bias", "weight"):
        setattr(layer, name, sharding.split_parameter(getattr(layer, name), layout))
    with pytest.raises(ValueError, match="so their columns do not match"):
        pm.gather_state_dict(layer, layout)


@pytest.mark.slow
@pytest.mark.fake_gpu
@pytest.mark.parametrize("kind", ["gate and up", "qkv in groups"])
def test_in_bfloat16(x, kind):
    layout, model = pm.Layout(tp=2), Block(*KINDS[kind]).to(dtype="bfloat16")
    expected, state = values(model.fused(x.astype("bfloat16"))), copy.deepcopy(model.state_dict())
    pm.shard_model(model, layout, BY_LAYERS)
    own = {"gate and up": [np.r_[:64, 96:160], np.r_[64:96, 160:192]]}
    columns = own.get(kind, np.split(np.arange(160), 2))[layout.tp_rank]
    np.testing.assert_array_equal(values(model.fused(x.astype("bfloat16"))), expected[:, columns])
    assert_close(pm.gather_state_dict(model, layout), state)
