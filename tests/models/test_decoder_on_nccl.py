"""The decoder as it is trained on GPUs, against the same run in one process."""

import contextlib
import functools

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support.decoders import tiny_decoder
from support.models import ids, own_slice
from support.ranks import counting_collectives
from support.runs import Run, assert_follows, assert_same, casting
from support.tensors import values

pytestmark = [pytest.mark.ranks(4), pytest.mark.fake_gpu]
STEPS, MICRO_BATCHES, LIMIT = 3, 2, 0.5
LAYOUTS = [
    {},
    {"tp": 2, "sharding": 2},
    {"ep": 2, "sharding": 4},
    {"tp": 2, "ep": 2},
    {"tp": 4, "ep": 2, "expert_tp": 1},
]
# The type of the weights, the level of auto_cast, and the type that it casts to.
MODES = {
    "float32": ("float32", None, "float32"),
    "bfloat16": ("bfloat16", None, "bfloat16"),
    "O1": ("float32", "O1", "bfloat16"),
    "O2": ("bfloat16", "O2", "bfloat16"),
    "float16": ("float16", "O2", "float16"),
}


def calm_decoder(family):
    """One that does not amplify rounding: attention is soft, and no token changes its experts."""
    if family == "ernie4_5_moe":
        model = tiny_decoder(family, moe_k=3)
        model.layers[1].mlp.correction_bias.set_value(np.array([1, 1, 0, 1], "float32"))
    else:
        model = tiny_decoder(family, num_experts_per_tok=4)
    for each in (p for name, p in model.named_parameters() if "self_attn" in name):
        each.set_value(each / 2)
    return model


class Job:
    """With no layout it is this rank's alone, and has stock Paddle's clip and optimizer."""

    def __init__(self, family, mode, layout):
        weights, self.level, self.dtype = MODES[mode]
        self.layout, self.model = (
            layout,
            tiny_decoder(family) if mode == "float32" else calm_decoder(family),
        )
        if weights != "float32":
            paddle.amp.decorate(self.model, level="O2", dtype=weights, master_grad=not layout)
        self.start = {name: values(each) for name, each in self.model.named_parameters()}
        self.scaler = paddle.amp.GradScaler(mode == "float16", init_loss_scaling=256)
        # A large epsilon, or Adam would hide the factor and blow up the rounding of tiny gradients.
        options = {"learning_rate": 0.2, "epsilon": 0.1, "weight_decay": 0.0}
        if layout is None:
            options |= {"grad_clip": paddle.nn.ClipGradByGlobalNorm(LIMIT), "multi_precision": True}
            self.optimizer = paddle.optimizer.AdamW(parameters=self.model.parameters(), **options)
            return
        pm.shard_model(self.model, layout)
        self.clip = pm.ClipGradByGlobalNorm(LIMIT, verify=True)
        groups = pm.create_param_groups(self.model, 0.0)
        inner = pm.optimizer.AdamW(parameters=groups, grad_clip=self.clip, **options)
        self.optimizer = pm.optimizer.DistributedOptimizer(inner, layout)

    def backward(self, step):
        for part, batch in enumerate(paddle.split(ids(step, batch=16), MICRO_BATCHES), 1):
            batch = own_slice(batch, self.layout) if self.layout else batch
            with casting(self.level, self.dtype):
                output = self.model(batch, labels=batch)
            is_held = self.layout and part < MICRO_BATCHES
            with self.optimizer.no_sync() if is_held else contextlib.nullcontext():
                self.scaler.scale((output.loss + 0.1 * output.aux_loss) / MICRO_BATCHES).backward()

    def step(self):
        """Returns the norm."""
        self.scaler.unscale_(self.optimizer)
        own = [] if self.layout else [values(each.grad) for each in self.model.parameters()]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.clear_grad()
        return self.clip.last_norm if self.layout else np.sqrt(sum(np.sum(g * g) for g in own))

    def run(self, steps=range(STEPS)):
        norms = [self.backward(step) or self.step() for step in steps]
        model, layout = self.model, self.layout
        weights = pm.gather_state_dict(model, layout) if layout else model.state_dict()
        return Run(norms, {name: values(weights[name]) for name in self.start})


@functools.cache
def alone(family, mode):
    return Job(family, mode, None).run()


@pytest.mark.parametrize(
    "mode", [pytest.param(each, marks=[pytest.mark.slow] * (n > 1)) for n, each in enumerate(MODES)]
)
@pytest.mark.parametrize("degrees", LAYOUTS, ids=str)
def test_it_follows_one_process(degrees, mode):
    family = "ernie4_5_moe" if "ep" in degrees else "qwen3_moe"
    job = Job(family, mode, pm.Layout(**degrees))
    run = job.run()
    assert min(run.norms) > LIMIT and pm.check_replicas(job.model, job.layout) == []
    assert_follows(run, alone(family, mode), job.start, job.dtype)


def test_it_takes_the_branches_of_a_gpu(monkeypatch):
    job, sent = Job("mixtral", "O2", pm.Layout(ep=2, sharding=4)), set()
    job.run(range(2))
    stock = paddle.distributed.alltoall_single

    def noting_types(**given):
        sent.add(given["in_tensor"].dtype)
        return stock(**given)

    monkeypatch.setattr(paddle.distributed, "alltoall_single", noting_types)
    with counting_collectives() as in_backward:
        job.backward(2)
    with counting_collectives() as in_the_step:
        job.step()
    assert sent == {paddle.bfloat16} and "all_to_all_single" in in_backward
    assert "reduce_scatter_tensor" in in_backward and "reduce_scatter_tensor" not in in_the_step


@pytest.mark.slow
def test_a_resume_is_the_same_run_and_moves_to_another_layout(shared_path):
    def resumed(**degrees):
        job = Job("ernie4_5_moe", "O2", pm.Layout(**degrees))
        pm.load_checkpoint(shared_path, job.model, job.optimizer)
        return job.run([2])

    first = Job("ernie4_5_moe", "O2", pm.Layout(ep=2, sharding=4))
    first.run(range(2))
    pm.save_checkpoint(shared_path, first.model, first.optimizer)
    expected, same = first.run([2]), resumed(ep=2, sharding=4)
    assert same.norms == expected.norms
    assert_same(same, expected)
    assert_follows(resumed(tp=2, sharding=2), expected, first.start, "bfloat16")


@pytest.mark.parametrize("degrees", [{}, {"tp": 2, "ep": 2, "sharding": 2}], ids=str)
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(degrees):
    job = Job("mixtral", "float16", pm.Layout(**degrees))
    before, factors = job.run(range(2)), [6e4 if job.layout.rank == 3 else 1]
    job.model.norm.weight.register_hook(lambda gradient: gradient * factors[0])
    with pytest.warns(RuntimeWarning, match="step skipped"):
        skipped = job.run([2])
    assert_same(skipped, before)
    assert job.scaler.state_dict()["scale"] == 128
    factors[0] = 1
    after = job.run([2])
    both = Run(before.norms + after.norms, after.weights)
    assert_follows(both, alone("mixtral", "float16"), job.start, "float16")
