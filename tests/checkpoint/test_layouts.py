"""What was saved on one layout resumes on another."""

import json
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe._paddle.optimizers import tables_of
from paddle_moe.comm import collectives, process_groups
from support.models import assert_close, ids, own_slice, randomise, state_bits, tiny_gpt2
from support.ranks import init_fleet, mine, on_every_rank
from support.stages import Stages
from support.tensors import bits, set_gradient, tensor
from support.training import SAMPLE_EXTRAS, SAMPLES, everything, job, train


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
@pytest.mark.parametrize("version", SAMPLES)
def test_every_version_resumes_in_one_process(version, optimizers):
    assert json.loads((SAMPLES[version] / "checkpoint.json").read_bytes())["version"] == version
    layout = pm.Layout()
    expected = train(*job(layout), layout, range(6))
    model, optimizer = job(layout, 1, optimizers)
    assert pm.load_checkpoint(SAMPLES[version], model, optimizer) == SAMPLE_EXTRAS
    assert_close(train(model, optimizer, layout, range(3, 6)), expected)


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
        held, key = tables_of(optimizer).entries(each)["moment1"]
        np.testing.assert_allclose(held[key].numpy(), 0.1 * each.grad.numpy(), rtol=1e-6)
        assert (each.numpy() != each.grad.numpy()).all()  # stepped, on whichever rank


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
@pytest.mark.parametrize(
    "kind", ["Adam", "Adamax", "NAdam", "RAdam", "Momentum", "ASGD", "the user's"]
)
def test_state_is_cut_by_what_it_is_and_not_by_its_name(shared_path, kind):
    def make(layout):
        model = pm.shard_model(tiny_gpt2(n_layer=1), layout)
        made = getattr(paddle.optimizer, kind, PowerAverage)
        options = {} if kind in ("Momentum", "ASGD", "the user's") else {"epsilon": 1e-3}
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


class RowAverage(PowerAverage):
    """It keeps one number for each row of a weight, as factored optimizers do."""

    checkpoint_axes = {"power": (0,)}  # noqa: RUF012

    def _add_accumulator(self, name, weight):
        return super()._add_accumulator(name, weight, shape=weight.shape[:1])

    def _append_optimize_op(self, block, param_and_grad):
        self._get_accumulator("power", param_and_grad[0]).add_(param_and_grad[1].sum(1))


@pytest.mark.ranks(2)
def test_state_of_another_shape_is_cut_as_it_declares_or_is_refused(shared_path):
    def make(layout):
        layer = randomise(nn.Linear(4, 3, bias_attr=False))
        layer.weight = pm.sharding.split_parameter(layer.weight, layout, axis=0)
        set_gradient(layer.weight, layer.weight.numpy())
        optimizer = RowAverage(0.1, layer.parameters())
        optimizer.step()
        return layer, optimizer

    split, whole = make(pm.Layout(tp=2)), make(pm.Layout())
    pm.save_checkpoint(shared_path, *split)
    whole[1].step()
    pm.load_checkpoint(shared_path, *whole)
    [power] = whole[1].state_dict().values()
    np.testing.assert_allclose(power.numpy(), whole[0].weight.numpy().sum(1), rtol=1e-6)
    split[1].checkpoint_axes = {}
    with pytest.raises(ValueError, match="'optimizer/weight/power'.*needs checkpoint_axes"):
        pm.save_checkpoint(shared_path, *split)


def staged_job(layout, **options):
    model = Stages(layout, layout.pp_rank if layout.pp > 1 else None, **options)
    clip = pm.ClipGradByGlobalNorm(0.05, layout=layout)
    return model, pm.optimizer.AdamW(
        0.05, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip
    )


def staged_norms(model, optimizer, layout, steps):
    norms = []
    for step in steps:
        model.backward(own_slice(ids(step) % 8, layout), layout)
        pm.sync_gradients(model.parameters(), layout)
        optimizer.step()
        optimizer.clear_grad()
        norms.append(optimizer._grad_clip.last_norm)
    return norms


def in_one_process(script, *arguments):
    """What a function of this file returns in a process that knows of no other ranks."""
    code = (
        "import json, runpy, sys\n"
        f"print(json.dumps(runpy.run_path({__file__!r})[sys.argv[1]](*sys.argv[2:])))"
    )
    own = {k: v for k, v in os.environ.items() if not k.startswith(("PADDLE_", "FLAGS_"))}
    command = [sys.executable, "-c", code, script.__name__, *map(str, arguments)]
    with collectives.patiently(process_groups.world()):
        if paddle.distributed.get_rank() == 0:
            done = subprocess.run(command, env=own, capture_output=True, text=True, timeout=200)
            assert done.returncode == 0, done.stderr
    return on_every_rank(paddle.distributed.get_rank() or json.loads(done.stdout.splitlines()[-1]))[
        0
    ]


def resume_stages(folder):
    resumed = staged_job(pm.Layout(), seed=1)
    pm.load_checkpoint(folder, *resumed)
    return staged_norms(*resumed, pm.Layout(), range(2, 5))


@pytest.mark.ranks(4)
def test_two_stages_with_experts_resume_in_one_process(shared_path):
    layout = pm.Layout(pp=2, ep=2)
    model, optimizer = staged_job(layout)
    staged_norms(model, optimizer, layout, range(2))
    pm.save_checkpoint(shared_path, model, optimizer)
    expected = staged_norms(model, optimizer, layout, range(2, 5))
    np.testing.assert_allclose(in_one_process(resume_stages, shared_path), expected, rtol=1e-5)


@pytest.mark.ranks(2)
def test_a_tied_model_in_one_piece_resumes_on_two_stages(shared_path):
    whole, staged = pm.Layout(), pm.Layout(pp=2)
    first, second = staged_job(whole), staged_job(staged, seed=1)
    staged_norms(*first, whole, range(2))
    pm.save_checkpoint(shared_path, *first)
    pm.load_checkpoint(shared_path, *second)
    assert bits(getattr(second[0], mine("embed", "head")).weight) == bits(first[0].embed.weight)
    expected = staged_norms(*first, whole, range(2, 5))
    np.testing.assert_allclose(staged_norms(*second, staged, range(2, 5)), expected, rtol=1e-5)


@pytest.mark.ranks(2)
def test_every_stage_is_compared(shared_path):
    layout = pm.Layout(pp=2)
    pm.save_checkpoint(shared_path, Stages(layout, layout.pp_rank, tied=False))
    with pytest.raises(ValueError, match="late has {'n_head': 4}, not {'n_head': 2}"):
        pm.load_checkpoint(shared_path, Stages(layout, layout.pp_rank, tied=False, n_head=2))
    with pytest.raises(ValueError, match="are tied in the model, but differ"):
        pm.load_checkpoint(shared_path, Stages(layout, layout.pp_rank))
    with pytest.warns(UserWarning, match="top_k of model.late was 2 and is now 1"):
        pm.load_checkpoint(
            shared_path, Stages(layout, layout.pp_rank, tied=False, top_k=mine(2, 1))
        )


@pytest.mark.ranks(2)
def test_stages_whose_layers_have_the_same_names_are_refused(shared_path):
    layout = pm.Layout(pp=2)
    with pytest.raises(ValueError, match="different values for 'model/weight'.*names of their own"):
        pm.save_checkpoint(shared_path, randomise(nn.Linear(2, 2), layout.rank), layout=layout)


def dense_job(seed=0):
    model = tiny_gpt2(seed, n_layer=1)
    clip = pm.ClipGradByGlobalNorm(0.5)
    options = {"epsilon": 1e-3, "parameters": model.parameters(), "grad_clip": clip}
    return model, pm.optimizer.AdamW(0.05, **options), clip


def dense_norms(model, optimizer, clip, layout, steps):
    norms = []
    for step in steps:
        batch = own_slice(ids(step), layout)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        norms.append(clip.last_norm)
    return norms


def resume_dense(folder):
    model, optimizer, clip = dense_job(seed=1)
    pm.load_checkpoint(folder, model, optimizer)
    return dense_norms(model, optimizer, clip, pm.Layout(), range(2, 5))


@pytest.mark.ranks(2, "fleet")
def test_fleets_zero_is_found_and_resumes_there_and_in_one_process(shared_path):
    def make(seed):
        model, optimizer, clip = dense_job(seed)
        return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer), clip

    layout = init_fleet(sharding_degree=2)
    first, second = make(0), make(1)
    dense_norms(*first, layout, range(2))
    pm.save_checkpoint(shared_path, *first[:2])
    expected = dense_norms(*first, layout, range(2, 5))
    pm.load_checkpoint(shared_path, *second[:2])
    assert dense_norms(*second, layout, range(2, 5)) == expected
    np.testing.assert_allclose(in_one_process(resume_dense, shared_path), expected, rtol=1e-5)


@pytest.mark.ranks(2, "fleet")
def test_fleets_stages_are_found(shared_path):
    def model(names, seed):
        return nn.LayerDict({n: randomise(nn.Linear(2, 2), seed + len(n)) for n in names})

    init_fleet(pp_degree=2)
    pm.save_checkpoint(shared_path, model([mine("first", "second")], 0))
    both = model(["first", "second"], 9)
    pm.load_checkpoint(shared_path, both, layout=pm.Layout())
    assert state_bits(both.state_dict()) == state_bits(model(["first", "second"], 0).state_dict())


@pytest.mark.ranks(2)
def test_a_model_inside_data_parallel_has_the_names_of_the_bare_one(shared_path):
    pm.save_checkpoint(shared_path, paddle.DataParallel(tiny_gpt2()))
    bare = tiny_gpt2(seed=1)
    pm.load_checkpoint(shared_path, bare)
    assert state_bits(bare.state_dict()) == state_bits(tiny_gpt2().state_dict())


@pytest.mark.ranks(2)
def test_ranks_must_be_given_the_same_checkpoint(shared_path):
    model, optimizer = job(pm.Layout(ep=2))
    for name in ("a", "b"):
        pm.save_checkpoint(shared_path / name, model, optimizer, extras={"name": name})
    before = everything(model, optimizer)
    with pytest.raises(ValueError, match="rank 1 a different one in .*/b"):
        pm.load_checkpoint(shared_path / mine("a", "b"), model, optimizer)
    with pytest.raises(FileNotFoundError, match="b is not the folder that rank 0 saves to"):
        pm.save_checkpoint(shared_path / mine("a", "b"), model, optimizer)
    assert everything(model, optimizer) == before
    assert pm.load_checkpoint(shared_path / "a", model, optimizer) == {"name": "a"}


@pytest.mark.ranks(2)
def test_copies_that_differ_are_warned_of(shared_path):
    with pytest.raises(ValueError, match="would keep only one.*model/weight"):
        pm.save_checkpoint(shared_path, randomise(nn.Linear(2, 2), mine(0, 1)))


@pytest.mark.ranks(2)
def test_the_untied_part_of_a_shared_layer_is_kept_for_each_stage(shared_path):
    def make(seed):
        model = nn.LayerDict({"shared_layers": nn.LayerDict({"e": nn.Linear(2, 2)})})
        randomise(model, seed)["shared_layers"]["e"].bias.set_value(tensor([seed, layout.rank]))
        model["shared_layers"]["e"].weight.is_firstly_shared = layout.rank == 0
        return model

    layout = pm.Layout(pp=2)
    pm.save_checkpoint(shared_path, make(0), layout=layout)
    model = make(1)
    pm.load_checkpoint(shared_path, model, layout=layout)
    assert state_bits(model.state_dict()) == state_bits(make(0).state_dict())
    with pytest.warns(UserWarning, match="nothing here takes shared_layers.e.bias on stage 1"):
        pm.load_checkpoint(shared_path, model, layout=pm.Layout())
