"""What a run has changed comes back at a resume, unless the new job gives another argument."""

import subprocess
import sys

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support.models import randomise
from support.ranks import mine
from support.tensors import set_gradient, tensor, values
from support.zero import on_both_back_ends

KINDS = pytest.mark.parametrize("optimizers", [pm.optimizer, paddle.optimizer], ids=["ours", "own"])


class Job:
    def __init__(self, optimizers=pm.optimizer, rate=1e-2, clip_norm=1.0, kind="AdamW", **options):
        self.model = paddle.nn.Linear(2, 2, paddle.nn.initializer.Constant(0), False)
        self.clip = pm.ClipGradByGlobalNorm(clip_norm)
        self.optimizer = getattr(optimizers, kind)(
            rate, parameters=self.model.parameters(), grad_clip=self.clip, **options
        )

    def step(self):
        """Returns how far a weight has moved."""
        before = values(self.model.weight)
        set_gradient(self.model.weight, np.full((2, 2), 0.01))
        self.optimizer.step()
        return (before - values(self.model.weight))[0, 0]

    def set(self, rate, clip_norm):
        self.optimizer.set_lr(rate)
        self.clip.clip_norm = clip_norm
        return self

    def save(self, folder):
        pm.save_checkpoint(folder, self.model, self.optimizer)

    def load(self, folder):
        pm.load_checkpoint(folder, self.model, self.optimizer)
        return self

    @property
    def settings(self):
        return self.optimizer.get_lr(), self.clip.clip_norm


@KINDS
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_rate_and_the_max_norm_are_state(tmp_path, optimizers, steps_before):
    job = Job(optimizers, weight_decay=0.0)
    for _ in range(steps_before):
        job.step()
    job.set(1e-4, 0.1).save(tmp_path)
    for _ in range(3):  # through a chain of resumes
        job = Job(optimizers, weight_decay=0.0).load(tmp_path)
        assert job.settings == (1e-4, 0.1) and job.step() == pytest.approx(1e-4, rel=1e-3)
        job.save(tmp_path)


@KINDS
def test_an_argument_that_has_changed_wins(tmp_path, optimizers):
    (job := Job(optimizers)).step()
    job.set(1e-4, 0.1).save(tmp_path)
    assert Job(optimizers, rate=0.5).load(tmp_path).settings == (0.5, 0.1)
    assert Job(optimizers, clip_norm=3).load(tmp_path).settings == (1e-4, 3)
    assert Job(optimizers).set(0.5, 3).load(tmp_path).settings == (0.5, 3)
    Job(optimizers, rate=0.5).load(tmp_path).save(tmp_path)
    assert Job(optimizers, rate=0.5).load(tmp_path).settings == (0.5, 0.1)
    assert Job(optimizers).load(tmp_path).settings == (1e-2, 0.1)


@KINDS
def test_a_warm_up_by_hand_and_a_rollback(tmp_path, optimizers):
    (job := Job(optimizers).set(1e-6, 9)).step()
    job.set(1e-3, 2).save(tmp_path)
    assert Job(optimizers).set(1e-6, 9).load(tmp_path).settings == (1e-3, 2)
    assert job.set(1e-2, 1).load(tmp_path).settings == (1e-3, 2)


@KINDS
def test_arguments_are_compared_with_arguments_and_settings_with_settings(tmp_path, optimizers):
    (job := Job(optimizers).set(1e-3, 0.5)).step()
    job.set(1e-2, 1).save(tmp_path)
    assert Job(optimizers, 1e-3, 0.5).load(tmp_path).settings == (1e-3, 0.5)
    job.set(1e-4, 0.1).save(tmp_path)
    assert Job(optimizers).set(1e-2, 1).load(tmp_path).settings == (1e-2, 1)


def test_a_load_that_fails_leaves_both(tmp_path):
    class Broken(paddle.amp.GradScaler):
        def state_dict(self):
            return {"scale": 1, "incr_count": 0, "decr_count": 0}

        def load_state_dict(self, _):
            raise KeyError

    (job := Job().set(1e-6, 9)).step()
    pm.save_checkpoint(tmp_path, job.set(1e-4, 0.1).model, job.optimizer, scaler=Broken(False))
    with pytest.raises(ValueError, match="scaler does not take its state"):
        pm.load_checkpoint(tmp_path, (job := Job()).model, job.optimizer, scaler=Broken(False))
    assert job.settings == (1e-2, 1)


def test_the_clips_state_dict_has_a_max_norm_that_was_set():
    (job := Job()).step()
    assert job.clip.state_dict() == {"skipped_steps": 0}
    clips = [pm.ClipGradByGlobalNorm(each) for each in (1, 5)]
    for each in clips:
        each.set_state_dict(job.set(1, 0.1).clip.state_dict())
    assert [each.clip_norm for each in clips] == [0.1, 5]


def test_set_lr_on_paddles_optimizer_before_any_call_of_ours(tmp_path):
    script = """
import sys, paddle, paddle_moe as pm
model = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
model(paddle.ones([1, 2])).sum().backward()
optimizer.step()
optimizer.set_lr(1e-4)
pm.save_checkpoint(sys.argv[1], model, optimizer)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    model = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    with pytest.warns(UserWarning, match="rate was 0.0001 and is now 0.01. If it came from set_lr"):
        pm.load_checkpoint(tmp_path, model, optimizer)
    assert optimizer.get_lr() == 1e-2


def test_the_max_norm_of_paddles_clip_is_compared(tmp_path):
    def job(clip_norm):
        model, clip = paddle.nn.Linear(2, 2), paddle.nn.ClipGradByGlobalNorm(clip_norm)
        return model, pm.optimizer.SGD(parameters=model.parameters(), grad_clip=clip)

    pm.save_checkpoint(tmp_path, *job(0.1))
    with pytest.warns(UserWarning, match="clip_norm of .* was 0.1 and is now 1.0"):
        pm.load_checkpoint(tmp_path, *job(1))


@pytest.mark.parametrize(
    ("optimizers", "kind", "options"),
    [
        (pm.optimizer, "AdamW", {"weight_decay": 0.0}),
        (pm.optimizer, "Adam", {"compact_state": True}),
        (paddle.optimizer, "Adam", {}),
        (paddle.optimizer, "Adamax", {}),
    ],
)
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("betas", [((0.9, 0.999), (0.5, 0.9)), ((0.5, 0.9), (0.9, 0.99))])
def test_other_betas_keep_the_bias_correction(tmp_path, optimizers, kind, options, steps, betas):
    first, second = (Job(optimizers, 0.1, 1, kind, beta1=a, beta2=b, **options) for a, b in betas)
    for _ in range(steps):
        first.step()
    first.save(tmp_path)
    with pytest.warns(UserWarning, match="beta1 of"):
        second.load(tmp_path)
    assert [second.step() for _ in range(3)] == pytest.approx([0.1] * 3, rel=0.01)


def balanced(layout=None):
    layer = randomise(pm.MoELayer(4, 8, 4, correction_bias=True))
    return layer if layout is None else pm.shard_model(layer, layout)


TOKENS = np.random.default_rng(0).normal(size=(2, 9, 4))


def expected_bias():
    (layer := balanced())(tensor(TOKENS))
    layer.update_balance()
    return values(layer.correction_bias).tolist()


def test_the_experts_counts_are_state(tmp_path):
    (layer := balanced())(tensor(TOKENS[0]))
    pm.save_checkpoint(tmp_path / "pending", layer)
    pm.save_checkpoint(tmp_path / "none", resumed := balanced())
    pm.load_checkpoint(tmp_path / "pending", resumed)
    resumed(tensor(TOKENS[1]))
    resumed.update_balance()
    assert values(resumed.correction_bias).tolist() == expected_bias() != [0] * 4
    pm.load_checkpoint(tmp_path / "none", layer)
    layer.update_balance()
    assert not values(layer.correction_bias).any()


@on_both_back_ends
@pytest.mark.parametrize("saved_with", ["ep", "DataParallel"])
@pytest.mark.parametrize("loaded_with", ["ep", "DataParallel"])
def test_the_counts_move_between_layouts(shared_path, saved_with, loaded_with, back_end):
    def model(kind):
        layout = pm.Layout(ep=2)
        layer = balanced(layout if kind == "ep" else None)
        return layer, layer if kind == "ep" else paddle.DataParallel(layer)

    (first := model(saved_with)[1])(tensor(mine(*TOKENS)))
    pm.save_checkpoint(shared_path, first)
    layer, second = model(loaded_with)
    pm.load_checkpoint(shared_path, second)
    layer.update_balance()
    assert values(layer.correction_bias).tolist() == expected_bias()
