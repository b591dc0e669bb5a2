import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe import _paddle
from paddle_moe.sharding import tensor_files
from support import ranks
from support.models import assert_close, ids, own_slice, state_bits, tiny_gpt2
from support.tensors import bits, set_gradient, tensor

# Written by this file's `write_version_1` on tp 2 x ep 2. It must load in every later release.
VERSION_1 = Path(__file__).parents[1] / "data/checkpoint-v1"


def job(layout, seed=0, optimizers=pm.optimizer, **changes):
    model = pm.shard_model(
        tiny_gpt2(seed, experts=2, **{"n_layer": 1, "n_embd": 8} | changes), layout
    )
    clip, schedule = (
        pm.ClipGradByGlobalNorm(0.5, layout=layout),
        paddle.optimizer.lr.StepDecay(0.05, 1, 0.8),
    )
    groups = pm.create_param_groups(model, 0.1)
    return model, clip.attach(
        optimizers.AdamW(schedule, epsilon=1e-3, parameters=groups, grad_clip=clip)
    )


def train(model, optimizer, layout, steps):
    for step in steps:
        batch = own_slice(ids(step), layout)
        output = model(batch, labels=batch)
        (output.loss + output.aux_loss).backward()
        pm.sync_gradients(model.parameters(), layout)
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
    return pm.gather_state_dict(model, layout)


def everything(model, optimizer):
    state = {name: each for name, each in optimizer.state_dict().items() if name != "LR_Scheduler"}
    return state_bits(model.state_dict()), state_bits(state), optimizer.get_lr()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "degrees", [{"tp": 2, "ep": 2}, {"ep": 2}, {"tp": 4}, {"ep": 2, "expert_tp": 2}], ids=str
)
def test_it_resumes_on_any_layout(shared_path, degrees):
    first, second = pm.Layout(tp=2, ep=2), pm.Layout(**degrees)
    model, optimizer = job(first)
    train(model, optimizer, first, range(3))
    pm.save_checkpoint(shared_path, model, optimizer, extras={"step": 3})
    expected = train(model, optimizer, first, range(3, 6))
    model, optimizer = job(second, seed=1)
    assert pm.load_checkpoint(shared_path, model, optimizer) == {"step": 3}
    resumed = train(model, optimizer, second, range(3, 6))
    assert_close(resumed, expected)
    assert degrees != {"tp": 2, "ep": 2} or state_bits(resumed) == state_bits(expected)


@pytest.mark.parametrize("optimizers", [pm.optimizer, paddle.optimizer], ids=["fused", "stock"])
def test_version_1_resumes_in_one_process(optimizers):
    layout = pm.Layout()
    expected = train(*job(layout), layout, range(6))
    model, optimizer = job(layout, 1, optimizers)
    assert pm.load_checkpoint(VERSION_1, model, optimizer) == {"step": 3, "note": "größer"}
    assert_close(train(model, optimizer, layout, range(3, 6)), expected)


def test_masters_stay_float32(tmp_path):
    def make():
        layer = paddle.nn.Linear(1, 1, bias_attr=False).to(dtype="bfloat16")
        layer.weight.set_value(tensor([[1]], "bfloat16"))
        return layer, pm.optimizer.SGD(0.001, layer.parameters(), multi_precision=True)

    layer, optimizer = make()
    set_gradient(layer.weight, [[-1]], "bfloat16")
    optimizer.step()
    pm.save_checkpoint(tmp_path, layer, optimizer)
    layer, optimizer = make()
    pm.load_checkpoint(tmp_path, layer, optimizer)
    assert bits(optimizer.state_dict()["master_weights"][layer.weight.name]) == bits(
        tensor([1.001])
    )
    with pytest.raises(ValueError, match="multi_precision=True"):
        pm.load_checkpoint(tmp_path, layer, pm.optimizer.SGD(0.1, layer.parameters()))


def test_going_back_to_before_the_first_step_forgets_the_moments(tmp_path):
    layout = pm.Layout()
    model, optimizer = job(layout)
    pm.save_checkpoint(tmp_path, model, optimizer)
    expected = state_bits(train(model, optimizer, layout, range(2)))
    pm.load_checkpoint(tmp_path, model, optimizer)
    assert state_bits(train(model, optimizer, layout, range(2))) == expected


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "missing": ("rank-00003", Path.unlink, "rank-00003.safetensors is missing"),
    "truncated": (
        "rank-00003",
        lambda f: os.truncate(f, 100),
        "rank-00003.safetensors has 100 bytes",
    ),
    "altered": ("rank-00003", flip_a_byte, "rank-00003.safetensors does not hold"),
    "no manifest": ("checkpoint", Path.unlink, "checkpoint.json is missing"),
    "cut manifest": (
        "checkpoint",
        lambda f: os.truncate(f, 100),
        "checkpoint.json is not valid JSON",
    ),
    "newer": (
        "checkpoint",
        lambda f: f.write_text(json.dumps(json.loads(f.read_bytes()) | {"version": 2})),
        "format version 2",
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_on_all_ranks_and_nothing_changes(
    shared_path, name, damage, message
):
    layout = pm.Layout(ep=2)
    if layout.rank == 0:
        shutil.copytree(VERSION_1, shared_path, dirs_exist_ok=True)
        damage(next(shared_path.rglob(f"{name}.*")))
    model, optimizer = job(layout)
    train(model, optimizer, layout, [0])
    before = everything(model, optimizer)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pm.load_checkpoint(shared_path, model, optimizer)
    assert everything(model, optimizer) == before


def test_another_model_or_optimizer_is_refused():
    layout = pm.Layout()
    with pytest.raises(ValueError, match="of another model. Missing: transformer.h.1.ln_1.weight"):
        pm.load_checkpoint(VERSION_1, *job(layout, n_layer=2))
    with pytest.raises(ValueError, match=r"wpe.weight' has the shape \[12, 8\] .* but \[13, 8\]"):
        pm.load_checkpoint(VERSION_1, *job(layout, n_positions=13))
    model, _ = job(layout)
    with pytest.raises(ValueError, match="has the optimizer .*AdamW.* not .*SGD"):
        pm.load_checkpoint(VERSION_1, model, pm.optimizer.SGD(0.1, model.parameters()))
    assert pm.load_checkpoint(VERSION_1, model)["step"] == 3


def test_what_no_shape_gives_away_is_refused_before_any_change(tmp_path):
    with pytest.raises(ValueError, match="has {'n_head': 4}, not {'n_head': 2}"):
        pm.load_checkpoint(VERSION_1, *job(pm.Layout(), n_head=2))
    lr, model = paddle.optimizer.lr, tiny_gpt2(seed=1)
    pm.save_checkpoint(tmp_path, tiny_gpt2(), scheduler=lr.LinearWarmup(0.1, 5, 0, 0.1))
    with pytest.raises(ValueError, match="this LinearWarmup does not match"):
        pm.load_checkpoint(
            tmp_path, model, scheduler=lr.LinearWarmup(lr.StepDecay(0.1, 2), 5, 0, 0.1)
        )
    assert state_bits(model.state_dict()) == state_bits(tiny_gpt2(seed=1).state_dict())
    with pytest.raises(TypeError, match="state of LBFGS"):
        pm.save_checkpoint(tmp_path, model, paddle.optimizer.LBFGS(parameters=model.parameters()))


def test_saving_replaces_only_its_own_files(tmp_path):
    model, _ = job(pm.Layout())
    (tmp_path / "data-mine").mkdir()
    for step in (np.int64(1), 2):
        pm.save_checkpoint(tmp_path, model, extras={"step": step})
    with pytest.raises(TypeError, match=r"extras\['bad'\] is a dict that JSON cannot hold"):
        pm.save_checkpoint(tmp_path, model, extras={"bad": {1: 2}})
    assert len(list(tmp_path.iterdir())) == 3 and pm.load_checkpoint(tmp_path, model) == {"step": 2}
    (tmp_path / "checkpoint.json").write_text("{}")
    with pytest.raises(FileExistsError, match="not a paddle_moe checkpoint"):
        pm.save_checkpoint(tmp_path, model)


@pytest.mark.ranks(2)
def test_zero_ranks_each_save_the_state_that_they_hold(shared_path):
    def make(layout, own):
        model = tiny_gpt2()
        for each in model.parameters():
            set_gradient(each, each.numpy())
        return model, pm.optimizer.Adam(parameters=model.parameters()[own])

    layout = pm.Layout(sharding=2)
    model, optimizer = make(layout, slice(layout.rank, None, 2))
    optimizer.step()
    pm.save_checkpoint(shared_path, model, optimizer, layout)
    model, optimizer = make(pm.Layout(), slice(None))
    pm.load_checkpoint(shared_path, model, optimizer)
    for each in model.parameters():
        held, key = _paddle.state_slots(optimizer, each)["moment1"]
        np.testing.assert_allclose(held[key].numpy(), 0.1 * each.grad.numpy(), rtol=1e-6)


def test_a_rank_killed_while_saving_ends_the_job_and_leaves_the_last_checkpoint(tmp_path):
    folder, logs = tmp_path / "checkpoint", tmp_path / "logs"
    shutil.copytree(VERSION_1, folder)
    code, text = ranks.finish(
        ranks.start(2, logs, [__file__, "die_while_saving", folder]), logs, 120
    )
    assert code not in (None, 0) and len(list(folder.glob("data-*"))) == 2, text
    model, optimizer = job(pm.Layout())
    assert pm.load_checkpoint(folder, model, optimizer)["step"] == 3
    pm.save_checkpoint(folder, model, optimizer)
    assert len(list(folder.glob("data-*"))) == 1


def die_while_saving(folder):
    def write_half(path, arrays):
        path.write_bytes(b"cut short")
        os.kill(os.getpid(), signal.SIGKILL)

    model, optimizer = job(pm.Layout(ep=2))
    if dist.get_rank() == 1:
        tensor_files.write = write_half
    pm.save_checkpoint(folder, model, optimizer, extras={"step": 4})


def write_version_1(folder):
    layout = pm.Layout(tp=2, ep=2)
    model, optimizer = job(layout)
    train(model, optimizer, layout, range(3))
    pm.save_checkpoint(folder, model, optimizer, extras={"step": 3, "note": "größer"})


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])


class PowerAverage(paddle.optimizer.Optimizer):
    """Its state is shaped like the weight, whatever its name suggests."""

    def _create_accumulators(self, block, parameters):
        for each in parameters:
            if each.name not in self._accumulators["power"]:
                self._add_accumulator("power", each)

    def _append_optimize_op(self, block, param_and_grad):
        weight, gradient = param_and_grad
        power = self._get_accumulator("power", weight)
        power.add_(gradient**2)
        weight.detach().subtract_(0.1 * gradient / (1 + power))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["Adam", "Adamax", "NAdam", "RAdam", "Momentum", "the user's"])
def test_state_is_cut_by_what_it_is_and_not_by_its_name(shared_path, kind):
    def make(layout):
        model = pm.shard_model(tiny_gpt2(n_layer=1), layout)
        made = getattr(paddle.optimizer, kind, PowerAverage)
        options = {} if kind in ("Momentum", "the user's") else {"epsilon": 1e-3}
        return model, made(
            paddle.optimizer.lr.StepDecay(0.01, 9), parameters=model.parameters(), **options
        )

    def step(model, optimizer, layout):
        model(ids(), labels=ids()).loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return pm.gather_state_dict(model, layout)

    split, whole = pm.Layout(tp=2), pm.Layout()
    first, second = make(split), make(whole)
    step(*first, split)
    pm.save_checkpoint(shared_path, *first)
    pm.load_checkpoint(shared_path, *second)
    assert_close(step(*second, whole), step(*first, split))
