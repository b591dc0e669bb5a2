"""examples/own_moe.py, a user's own MoE, beside NumPy in float64."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import launch
import own_moe
import paddle_moe as pm
from paddle_moe.reduce import buckets
from support import muon
from support.own_moe_reference import Reference, columns
from support.ranks import with_own_experts_on_nccl
from support.tensors import values

LAYOUTS = {
    "ep=2": {"ep": 2},
    "ep=4": {"ep": 4},
    "ep=2 with ZeRO": {"ep": 2, "sharding": 4},
    "tp=2 x ep=2": {"tp": 2, "ep": 2},
}
LIMIT, RATE, DECAY, EPSILON = 0.3, 0.005, 0.1, 1e-4  # which keeps rounding out of Adam's sign


class Job:
    def __init__(self, kind, degrees, dtype="float32", **clip_options):
        self.layout = layout = pm.Layout(**degrees)
        self.model = own_moe.build(layout).to(dtype=dtype)
        self.clip = pm.ClipGradByGlobalNorm(LIMIT, **clip_options)
        given = self.model if kind == "Muon" else pm.create_param_groups(self.model, DECAY)
        options = {"weight_decay": DECAY, "beta2": 0.95, "epsilon": EPSILON, "grad_clip": self.clip}
        inner = getattr(pm.optimizer, kind)(RATE, parameters=given, **options)
        self.optimizer = pm.optimizer.DistributedOptimizer(inner, layout)

    def step(self, step, micro_batches=1):
        self.optimizer.clear_grad()
        for _ in range(micro_batches):
            (own_moe.loss_of(self.model, step, self.layout) / micro_batches).backward()
        self.optimizer.step()
        return self.clip.last_norm

    def weights(self):
        return {n: values(e) for n, e in pm.gather_state_dict(self.model, self.layout).items()}


def reference_for(kind, start):
    rule = muon.Muon(columns if kind == "Muon" else lambda *_: None, RATE, DECAY, EPSILON, LIMIT)
    return Reference(start, rule)


def assert_weights_follow(job, reference, start, tolerance=2e-4):
    found = job.weights()
    assert found.keys() == start.keys()
    muon.assert_moved_alike(found, reference.weights, start, tolerance)


def follows_float64(kind, degrees):
    job = Job(kind, degrees)
    reference = reference_for(kind, start := job.weights())
    for step in range(4):
        norm = job.step(step, micro_batches=1 + step % 2)
        assert norm == pytest.approx(reference.step(step), rel=1e-5) and norm > LIMIT
    assert_weights_follow(job, reference, start)
    squares = {name: np.square(each).sum() for name, each in reference.gradients.items()}
    of_experts = sum(each for name, each in squares.items() if ".experts." in name)
    assert job.clip.norms["expert"] == pytest.approx(of_experts**0.5, rel=1e-5)
    norms = pm.gradient_norms(job.model.named_parameters(), job.layout)
    assert list(norms) == list(start)
    assert norms == pytest.approx({name: each**0.5 for name, each in squares.items()}, rel=1e-4)


@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_one_process_follows_float64(kind):
    follows_float64(kind, {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"tp": 2}], ids=str)
def test_two_ranks_on_gloo_follow_float64(degrees):
    follows_float64("AdamW", degrees)


@with_own_experts_on_nccl
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_follows_float64(kind, layout, monkeypatch):
    monkeypatch.setattr(buckets, "ELEMENTS", 3000)
    follows_float64(kind, LAYOUTS[layout])


@with_own_experts_on_nccl
@pytest.mark.parametrize("kind", ["AdamW", "Muon"])
def test_a_checkpoint_goes_between_any_two_layouts(kind, shared_path):
    for name, degrees in LAYOUTS.items():
        job = Job(kind, degrees)
        reference = reference_for(kind, start := job.weights())
        for step in range(2):
            job.step(step)
        pm.save_checkpoint(shared_path / name, job.model, job.optimizer)
    expected = [reference.step(step) for step in range(4)][2:]
    for source, degrees in itertools.product(LAYOUTS, LAYOUTS.values()):
        job = Job(kind, degrees)
        pm.load_checkpoint(shared_path / source, job.model, job.optimizer)
        assert [job.step(2), job.step(3)] == pytest.approx(expected, rel=1e-5), (source, degrees)
        assert_weights_follow(job, reference, start)


@with_own_experts_on_nccl
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-5)])
def test_adagc_and_master_weights_resume_on_other_layouts(dtype, tolerance, shared_path):
    def job_on(degrees):
        return Job("AdamW", degrees, dtype, adaptive=pm.adaptive.AdaGC(warmup_steps=2))

    steady, job = job_on({}), job_on(LAYOUTS["tp=2 x ep=2"])
    for step in range(8):
        if step > 3:
            pm.save_checkpoint(shared_path, job.model, job.optimizer)
            before, job = job.weights(), job_on(list(LAYOUTS.values())[step - 4])
            pm.load_checkpoint(shared_path, job.model, job.optimizer)
            assert all((each == before[name]).all() for name, each in job.weights().items())
        assert job.step(step) == pytest.approx(steady.step(step), rel=tolerance)
    if dtype == "float32":
        start = job_on({}).weights()
        muon.assert_moved_alike(job.weights(), steady.weights(), start, 2e-4)


@pytest.mark.slow
def test_the_script_resumes_on_another_layout(tmp_path):
    def norms(ranks, folder, *more):
        command = [sys.executable, launch.__file__, str(ranks), own_moe.__file__, folder, *more]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        return [float(each) for each in re.findall(r"gradient norm ([\d.]+)", done.stdout)]

    alone = [each for _ in range(2) for each in norms(1, tmp_path / "alone")]
    moved = norms(2, tmp_path / "moved", "--ep=2")
    moved += norms(4, tmp_path / "moved", "--tp=2", "--ep=2")
    assert len(alone) == 10 and moved == pytest.approx(alone, abs=2e-4)
    assert len(Path(own_moe.__file__).read_text().splitlines()) < 120
