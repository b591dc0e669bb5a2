"""Ordinary programs around a model that would train wrongly or hang, were they not caught."""

import time

import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from support.decoders import plain_batch, tiny_decoder
from support.models import own_slice, randomise, tiny_gpt2
from support.tensors import values
from support.zero import on_both_back_ends


def own_batch(layout):
    return {name: own_slice(each, layout) for name, each in plain_batch().items()}


def weights(model):
    return [values(each).tolist() for each in model.parameters()]


@on_both_back_ends
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("way", ["dp", "dp by backward", "a tie"])
def test_paddles_optimizer_does_not_step_unreduced_gradients(back_end, way, grouped):
    layout = pm.Layout(pp=2 if way == "a tie" else 1)
    model = pm.shard_model(tiny_decoder("qwen3"), layout)
    given = pm.create_param_groups(model, 0.1) if grouped else model.parameters()
    optimizer, before = paddle.optimizer.AdamW(parameters=given), weights(model)
    if way == "dp by backward":
        model(**own_batch(layout)).loss.backward()
    else:
        model.forward_backward([own_batch(layout)])
    with pytest.raises(RuntimeError, match="sync_gradients"):
        optimizer.step()
    assert weights(model) == before
    for _ in range(4):
        pm.sync_gradients(model, layout)
        optimizer.step()
        optimizer.clear_grad()
        model.forward_backward([own_batch(layout)])
    assert weights(model) != before and pm.check_replicas(model, layout) == []
    with pytest.raises(RuntimeError, match="sync_gradients"):  # past the first steps too
        optimizer.step()


@on_both_back_ends
def test_gradients_that_are_averaged_by_hand_are_stepped(back_end):
    model = pm.shard_model(tiny_decoder("qwen3"), layout := pm.Layout())
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    model.forward_backward([own_batch(layout)])
    for each in model.parameters():
        dist.all_reduce(each.grad.contiguous())
    optimizer.step()
    assert pm.check_replicas(model, layout) == []


@on_both_back_ends
def test_a_model_without_stages_is_not_sharded_over_a_pipeline(back_end):
    layout, layer = pm.Layout(pp=2), pm.MoELayer(4, 8, 4)
    for model in (layer, paddle.nn.Sequential(paddle.nn.Linear(4, 4), layer)):
        with pytest.raises(ValueError, match="no policy splits this .* into pipeline stages"):
            pm.shard_model(model, layout)
    assert layer.layout is None
    assert pm.shard_model(layer, layout, is_stage=True).layout is layout
    stage = paddle.nn.LayerDict({f"block {layout.pp_rank}": pm.MoELayer(4, 8, 4)})
    assert pm.shard_model(stage, layout) is stage


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.ranks(2))])
@pytest.mark.parametrize("make", [tiny_gpt2, lambda: tiny_decoder("llama")])
def test_a_models_methods_through_data_parallel(shared_path, make, world):
    pm.shard_model(model := randomise(make()), pm.Layout())
    wrapped = paddle.DataParallel(model)
    with pytest.raises(TypeError, match=r"Leave the wrapper out: .* model\.forward_backward"):
        wrapped.forward_backward([plain_batch()])
    assert wrapped.evaluate([plain_batch()]).loss == model.evaluate([plain_batch()]).loss
    wrapped.save_pretrained(shared_path)
    assert weights(type(model).from_pretrained(shared_path, progress=False)) == weights(model)
    own = type("Own", (paddle.DataParallel,), dict.fromkeys(("evaluate", "forward_backward"), 7))
    assert own(model).evaluate == own(model).forward_backward == 7


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_stage_may_take_longer_than_gloos_timeout():
    """The last stage waits for the first one's batches, and after backward for its results."""

    def pause(*_):
        time.sleep(32 * (layout.pp_rank == 0))

    layout, expected = pm.Layout(pp=2), tiny_decoder("qwen3")(**plain_batch()).loss.item()
    model = pm.shard_model(tiny_decoder("qwen3"), layout)
    optimizer = pm.optimizer.SGD(parameters=model.parameters())
    for each in model.layers[0].parameters()[:1]:
        each.register_hook(pause)
    slow_loader = (pause() or each for each in [plain_batch()])
    result = model.forward_backward(slow_loader, optimizer=optimizer)
    optimizer.step()
    assert result.loss.item() == pytest.approx(expected)
