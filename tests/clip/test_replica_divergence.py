"""Replicas that diverge in mid-run are found within six steps, and right jobs are left alone."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.comm import deferred_read
from paddle_moe.reduce import reducer
from support.decoders import plain_batch, tiny_decoder
from support.models import randomise
from support.ranks import counting_collectives, mine
from support.tensors import pairs, parameter, tensor, values
from support.zero import on_both_back_ends

WAYS = ["wrapper", "ZeRO", "sync_gradients", "DataParallel", "DataParallel, fused", "by hand"]


@pytest.fixture(params=["at once", "as late as on a GPU"])
def delay(request, monkeypatch):
    if request.param != "at once":
        monkeypatch.setattr(deferred_read, "delay_on", lambda _: deferred_read.GPU_DELAY)


class Job:
    def __init__(self, way, dtype="float32"):
        layout = pm.Layout(sharding=2 if way == "ZeRO" else 1)
        self.way, self.layout = way, layout
        self.model = self.call = randomise(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)))
        self.model.to(dtype=dtype)
        self.clip = pm.ClipGradByGlobalNorm(1.0)
        if way.startswith("DataParallel"):
            self.call = paddle.DataParallel(self.model)
        elif way == "by hand":
            self.clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
        package = paddle if way == "DataParallel" else pm
        clip = None if way in ("sync_gradients", "by hand") else self.clip
        self.optimizer = package.optimizer.AdamW(
            1e-2, parameters=self.model.parameters(), grad_clip=clip, multi_precision=True
        )
        if way in ("wrapper", "ZeRO"):
            self.optimizer = pm.optimizer.DistributedOptimizer(self.optimizer, layout)
        self.random, self.dtype = np.random.default_rng(layout.rank), dtype

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.clear_grad()
            self.call(
                tensor(self.random.normal(size=(4, 8)), self.dtype)
            ).square().mean().backward()
            if self.way == "sync_gradients":
                pm.sync_gradients(self.model, self.layout)
            elif self.way == "by hand":
                for each in self.model.parameters():
                    paddle.distributed.all_reduce(each.grad)
                self.clip(pairs(self.model.parameters()))
            self.optimizer.step()
        return self

    def weights(self):
        return {name: each.clone() for name, each in self.model.state_dict().items()}


@on_both_back_ends
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["other weights", "those of two steps ago", "one bias", "set_lr"])
def test_one_rank_alone(back_end, delay, way, fault):
    older = (job := Job(way).train(8)).weights()
    job.train(2)
    if job.layout.rank == 0 and fault == "set_lr":
        job.optimizer.set_lr(5e-3)
    elif job.layout.rank == 0 and fault == "one bias":
        job.model[1].bias.set_value(older["1.bias"])
    elif job.layout.rank == 0:
        randomise(job.model, 1) if fault == "other weights" else job.model.set_state_dict(older)
    with pytest.raises(
        (RuntimeError, ValueError), match="come to differ|learning rate is 0.005 on"
    ):
        job.train(6)
    job.model.set_state_dict(older)
    job.optimizer.set_lr(1e-3)
    job.train(8)


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("way", ["wrapper", "ZeRO", "sync_gradients", "by hand"])
def test_a_bf16_run_that_sets_weights_and_rates_alike_on_all_ranks(delay, way):
    older = (job := Job(way, "bfloat16").train(5)).weights()
    for rate in (1e-3, 1e-5, 1e-2):
        job.train(30).model.set_state_dict(older)
        job.optimizer.set_lr(rate)
    job.train(3)
    if job.layout.rank == 0:
        job.model.set_state_dict(older)
    with pytest.raises((RuntimeError, ValueError), match="has come to differ"):
        job.train(6)


@on_both_back_ends
def test_a_tie_between_stages(back_end, delay):
    model = pm.shard_model(tiny_decoder("qwen3"), layout := pm.Layout(pp=2))
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.SGD(0.1, model.parameters()), layout)
    with pytest.raises(
        ValueError, match="replicas of the tied parameter .* differ between the stages"
    ):
        for step in range(4 + 6):
            if step == 4 and layout.rank == 0:
                randomise(model, 1)
            model.forward_backward([plain_batch()], optimizer=optimizer)
            optimizer.step()
            optimizer.clear_grad()
            done = step
    assert done >= 3


@pytest.mark.ranks(2)
def test_replicas_that_are_a_rounding_apart_go_on_and_cost_little():
    job, steps = Job("DataParallel").train(4), 64
    weight = job.model[0].weight
    weight.set_value(weight * mine(1, 1 + 2e-7))
    with counting_collectives() as calls:
        job.train(steps)
    assert steps < len(calls) < 2 * steps
    weight.set_value(weight * mine(1, 1.01))
    with pytest.raises(RuntimeError, match="has come to differ"):
        job.train(steps)


@pytest.mark.ranks(2)
def test_a_change_that_misses_the_sample_is_found_by_the_full_check(monkeypatch):
    monkeypatch.setattr(reducer, "FULL_CHECK_PERIOD", 6)
    weight = (job := Job("wrapper").train(3)).model[0].weight
    weight.set_value(weight + tensor(np.eye(8, 16) * (np.arange(16) == 0) * mine(0, 1)))
    job.train(3)
    with pytest.raises(ValueError, match="has come to differ between ranks 0 and 1"):
        job.train(1)


@pytest.mark.ranks(2)
def test_a_bare_clip_takes_weights_that_never_were_equal():
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout())
    for _ in range(3):
        clip(pairs([parameter([3, 4], weight=mine([1, 2], [5, 6]))]))
    assert clip.last_norm == 5


def blocks_after(extra_layers, count):
    for _ in range(extra_layers):
        nn.Linear(4, 4), nn.LayerNorm(4)
    return nn.Sequential(randomise(nn.Linear(4, 4)), *(nn.LayerNorm(4) for _ in range(count)))


@on_both_back_ends
@pytest.mark.parametrize("extra_layers", [(0, 1), (1, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("frozen", ["the same", "other layers", "the reverse", "other biases"])
def test_ranks_that_have_built_other_layers_and_filter_out_frozen_weights(
    back_end, extra_layers, count, frozen
):
    with paddle.utils.unique_name.guard():
        model = blocks_after(mine(*extra_layers), count)
        layer = model[{"the same": 1, "the reverse": mine(2, 1)}.get(frozen, mine(1, 2))]
        for each in [layer.bias] if frozen == "other biases" else layer.parameters():
            each.stop_gradient = True
        model(tensor(np.eye(4) * mine(1, 2))).square().sum().backward()
        trained = [each for each in model.parameters() if not each.stop_gradient]
        trained.sort(key=lambda each: ".b_" in each.name)  # as groups without decay are
        before = [values(each.grad).tolist() for each in trained]
        if frozen == "the same":
            pm.sync_gradients(trained, pm.Layout())
        else:
            with pytest.raises(ValueError, match="list different parameters in the place of"):
                pm.sync_gradients(trained, pm.Layout())
    assert ([values(each.grad).tolist() for each in trained] == before) == (frozen != "the same")
