"""A small LoRA on a sharded model is right, or refused."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.sharding import split_experts, split_parameter
from support.decoders import norm_of, plain_batch, tiny_decoder
from support.models import assert_close, tiny_gpt2
from support.packing import own_batches, step_of
from support.tensors import parameter

two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)


def drawn(seed, *shape):
    return parameter(weight=np.random.default_rng(seed).normal(0, 0.3, shape))


class LoRA(nn.Layer):
    def __init__(self, base, down, up):
        super().__init__()
        self.base, self.down, self.up = base, down, up

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def adapt_experts(experts, down, up):
    def merge(layer, _):
        vars(layer)["w1"] = layer.w1 + layer.down @ layer.up

    def restore(layer, *_):
        del vars(layer)["w1"]

    experts.down, experts.up = down, up
    experts.register_forward_pre_hook(merge)
    experts.register_forward_post_hook(restore)


def adapted(layout, seed=0):
    model = tiny_decoder("mixtral", num_key_value_heads=2)
    pm.shard_model(model, layout).recompute = True
    for each in model.parameters():
        each.stop_gradient = True
    for block in (each for each in model.layers if hasattr(each, "mlp")):
        for name, width in (("q_proj", 16), ("v_proj", 8)):
            down, up = drawn(seed, 16, 2), drawn(seed + 1, 2, width)
            if name == "q_proj" or 2 % layout.tp == 0:
                down.sequence_parallel, up = True, split_parameter(up, layout, granularity=4)
            setattr(block.self_attn, name, LoRA(getattr(block.self_attn, name), down, up))
        down = split_experts(drawn(seed, 4, 16, 2), layout)
        down.sequence_parallel = True
        adapt_experts(
            block.mlp.experts, down, split_experts(drawn(seed, 4, 2, 48), layout, axis=2, parts=2)
        )
    clip = pm.ClipGradByGlobalNorm(0.1)
    adamw = pm.optimizer.AdamW(0.02, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)
    return model, pm.optimizer.DistributedOptimizer(adamw, layout), clip


def step(number, layout, model, optimizer, clip):
    result = model.forward_backward(own_batches(step_of(number), layout), optimizer=optimizer)
    optimizer.step()
    optimizer.clear_grad()
    return result.loss.item(), clip.last_norm


@pytest.mark.slow
@four
def test_a_lora_on_attention_and_experts_changes_its_layout_at_each_checkpoint(shared_path):
    whole = adapted(plain := pm.Layout())
    layouts = [{"tp": 2, "ep": 2}, {"tp": 4}, {"ep": 4, "sharding": 2}, {"pp": 2, "tp": 2}]
    for number, layout in enumerate(pm.Layout(**each) for each in layouts):
        job = adapted(layout, seed=number)
        if number:
            pm.load_checkpoint(shared_path, *job[:2])
        assert step(number, layout, *job) == pytest.approx(step(number, plain, *whole), rel=2e-5)
        pm.save_checkpoint(shared_path, *job[:2])
        own = pm.gather_state_dict(job[0], layout)
        assert_close(own, {name: whole[0].state_dict()[name] for name in own}, 2e-5)
    assert not np.allclose(whole[0].layers[0].mlp.experts.up, drawn(0, 4, 2, 48), atol=0.01)


@two
def test_a_stack_that_is_marked_by_hand_is_saved(shared_path):
    def made(layout, seed):
        layer = pm.shard_model(pm.MoELayer(4, 8, 4), layout)
        own = paddle.split(drawn(seed, 4, 4, 2), layout.ep)[layout.ep_rank]
        layer.experts.added = parameter(weight=own.numpy(), is_expert=True, is_stacked=True)
        return layer

    pm.save_checkpoint(shared_path, made(pm.Layout(ep=2), 0))
    pm.load_checkpoint(shared_path, whole := made(pm.Layout(), 1))
    assert whole.experts.added.tolist() == drawn(0, 4, 4, 2).tolist()


@two
@pytest.mark.parametrize(
    ("path", "shape", "message"),
    [
        ("layers.0.self_attn.q_proj", (16, 8), "serves only this rank's heads"),
        ("layers.0.self_attn.o_proj", (8, 16), "o_proj has an adapter"),
        ("layers.1.mlp.up_proj", (16, 24), "up_proj has an adapter"),
        ("lm_head", (16, 16), "lm_head has an adapter"),
        ("transformer.h.0.attn.c_attn", (16, 24), "c_attn has an adapter"),
    ],
)
def test_adapters_that_would_be_wrong_under_tp(path, shape, message):
    model = tiny_gpt2() if "transformer" in path else tiny_decoder("llama", head_dim=4)
    layers = dict(pm.shard_model(model, pm.Layout(tp=2)).named_sublayers(include_self=True))
    owner, _, name = path.rpartition(".")
    setattr(layers[owner], name, LoRA(layers[path], drawn(0, shape[0], 2), drawn(0, 2, shape[1])))
    for call in (lambda: model(**plain_batch()), lambda: model.forward_backward([plain_batch()])):
        with pytest.raises(ValueError, match=message):
            call()


@two
def test_a_mark_on_a_projection_that_is_whole():
    model = pm.shard_model(tiny_decoder("llama", num_key_value_heads=1), pm.Layout(tp=2))
    attention = model.layers[0].self_attn
    attention.v_proj = LoRA(attention.v_proj, drawn(0, 16, 2), drawn(0, 2, 8))
    attention.v_proj.down.sequence_parallel = True
    with pytest.raises(ValueError, match="Leave it whole, and set neither"):
        model(**plain_batch())


@two
def test_an_unmarked_adapter_on_this_ranks_experts():
    model = pm.shard_model(tiny_decoder("mixtral"), pm.Layout(ep=2))
    adapt_experts(model.layers[0].mlp.experts, drawn(0, 2, 16, 2), drawn(0, 2, 2, 48))
    with pytest.raises(ValueError, match="down does not have is_expert set"):
        model(**plain_batch())


@two
def test_a_stage_that_is_all_frozen():
    def run(layout):
        model = pm.shard_model(tiny_decoder("mixtral"), layout)
        for name, each in model.named_parameters():
            each.stop_gradient = not name.startswith(("layers.1", "norm"))
        clip = pm.ClipGradByGlobalNorm(0.1)
        sgd = pm.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
        job = model, pm.optimizer.DistributedOptimizer(sgd, layout), clip
        return [step(number, layout, *job) for number in range(2)]

    np.testing.assert_allclose(run(pm.Layout(pp=2)), run(pm.Layout()), rtol=2e-5)


class Around(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *given):
        return self.inner(*given)


@two
@pytest.mark.parametrize("degrees", [{"pp": 2}, {"ep": 2}], ids=str)
def test_wrappers_around_the_head_the_blocks_and_their_parts_change_nothing(degrees):
    def run(wraps):
        model = pm.shard_model(tiny_decoder("mixtral"), layout := pm.Layout(**degrees))
        model.recompute, model.lm_head = True, wraps(model.lm_head)
        for index, block in enumerate(model.layers):
            if pm.sharding.is_here(block):
                block.mlp.router, block.mlp.experts = (
                    wraps(block.mlp.router),
                    wraps(block.mlp.experts),
                )
                block.mlp = wraps(block.mlp)
            model.layers[index] = wraps(block)
        result = model.forward_backward(own_batches(step_of(0), layout), aux_loss_coef=1)
        return result.loss.item(), result.aux_loss.item(), norm_of(model, layout)

    assert run(Around) == run(lambda layer: layer)


@two
def test_adapters_on_another_stages_layer_or_for_each_expert_apart():
    model = pm.shard_model(tiny_decoder("mixtral"), pm.Layout(pp=2))
    model.lm_head = LoRA(model.lm_head, drawn(0, 16, 2), drawn(0, 2, 31))
    with pytest.raises(ValueError, match="though its layer is on another stage"):
        model.forward_backward([plain_batch()])
    model = pm.shard_model(tiny_decoder("mixtral"), pm.Layout(ep=2))
    model.layers[0].mlp.experts = wrapper = Around(model.layers[0].mlp.experts)
    wrapper.downs = nn.ParameterList([drawn(n, 16, 2) for n in range(2)])
    with pytest.raises(ValueError, match="downs.0 does not have is_expert set"):
        model(**plain_batch())
