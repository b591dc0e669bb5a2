"""Compact state with all else that an optimizer meets."""

import copy
import tracemalloc

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

import paddle_moe as pm
from paddle_moe.checkpoint import save_plan
from support.compact import has_lowprecision, master_of, state_bits
from support.tensors import bits, needs_paddle_3, parameter, sparse_parameter, tensor, values

SHAPES = [(7, 300), (), (33,)]


class Job(paddle.nn.Layer):
    def __init__(self, is_compact=True, shapes=SHAPES, layout=None, **options):
        super().__init__()
        starts = [np.random.default_rng(0).normal(size=each) for each in shapes]
        made = [parameter(None, "bfloat16", weight=e, name=f"w{n}") for n, e in enumerate(starts)]
        self.weights = paddle.nn.ParameterList(made)
        groups = [{"params": made[:1], "weight_decay": 0.5}, {"params": made[1:]}]
        self.adamw = pm.optimizer.AdamW(parameters=groups, compact_state=is_compact, **options)
        self.optimizer = self.adamw
        if layout is not None:
            self.optimizer = pm.optimizer.DistributedOptimizer(self.adamw, layout)

    def run(self, steps):
        for step in steps:
            for each in (each for each in self.weights if not each.stop_gradient):
                each.main_grad = tensor(
                    np.random.default_rng(step).integers(-99, 99, each.shape) / 64
                )
            self.optimizer.step()
            self.optimizer.clear_grad()
        return self

    def all_bits(self):
        return [state_bits(self.adamw, each) for each in self.weights]

    def masters(self):
        return np.concatenate([master_of(self.adamw, each).ravel() for each in self.weights])


def by_checkpoint(folder, source, target):
    pm.save_checkpoint(folder, source, source.optimizer)
    pm.load_checkpoint(folder, target, target.optimizer)


def in_the_background(folder, source, target):
    saving = pm.save_checkpoint(folder, twin := copy.deepcopy(source), twin.optimizer, wait=False)
    twin.run([9])
    saving.result()
    pm.load_checkpoint(folder, target, target.optimizer)


def by_state_dict(folder, source, target):
    paddle.save(source.optimizer.state_dict(), str(folder / "state"))
    target.optimizer.set_state_dict(paddle.load(str(folder / "state")))
    target.set_state_dict(source.state_dict())


def in_place(folder, source, target):
    """As paddle.distributed.load_state_dict does."""

    def tensors(job):
        state = dict(job.optimizer.state_dict())
        return [*state.pop("master_weights").values(), *state.values(), *job.weights]

    for old, new in zip(tensors(source), tensors(target.run([7])), strict=True):
        new.set_value(old.astype(new.dtype))


MOVES = [by_checkpoint, in_the_background, by_state_dict, in_place]


@pytest.mark.parametrize("move", MOVES)
def test_a_resume_is_the_very_run(tmp_path, move):
    source, target = Job(beta1=0.1).run(range(30)), Job(beta1=0.1)  # past beta1's last power
    move(tmp_path, source, target)
    assert target.run([1, 2]).all_bits() == source.run([1, 2]).all_bits()


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("is_compact", [False, True])
def test_a_run_switches_both_ways(tmp_path, move, is_compact):
    shapes = [(900, 1000), (3,)]
    source, target = Job(is_compact, shapes).run(range(4)), Job(not is_compact, shapes)
    assert (
        source.masters().view(np.uint32) & 0x1FFFF == 0x8000
    ).any()  # a tie that they disagree on
    move(tmp_path, source, target)
    assert target.masters().tobytes() == source.masters().tobytes()
    np.testing.assert_allclose(target.run([2]).masters(), source.run([2]).masters(), 0, 2e-5)


@pytest.mark.parametrize("writes_in_place", [False, True])
def test_a_trainer_may_make_the_weights_from_the_masters_that_it_has_loaded(writes_in_place):
    whole, resumed = Job().run(range(5)), Job().run([9])
    saved = Job().run(range(3)).adamw.state_dict()
    if writes_in_place:
        own = resumed.adamw.state_dict()
        for ours, theirs in (
            (own, saved),
            (own.pop("master_weights"), saved.pop("master_weights")),
        ):
            for target, source in zip(ours.values(), theirs.values(), strict=True):
                target.set_value(source)
    else:
        resumed.adamw.set_state_dict(saved)
    masters = resumed.adamw.state_dict()["master_weights"]
    for each in resumed.weights:
        each.set_value(tensor(masters[each.name].numpy(), "bfloat16"))
    assert resumed.run([3, 4]).all_bits() == whole.all_bits()


def test_a_float32_model_gets_the_masters(tmp_path):
    source, target = (Job(shapes=[(600, 1000), (3,)]) for _ in range(2))
    pm.save_checkpoint(tmp_path, source.run([0, 1]), source.optimizer)
    pm.load_checkpoint(tmp_path, target.to(dtype="float32"))
    assert b"".join(map(bits, target.weights)) == source.masters().tobytes()


def test_a_save_holds_one_master_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(save_plan, "_BYTES_JOINED", 1 << 20)
    source, target = (Job(shapes=[(1 << 18,)] * 12) for _ in range(2))
    pm.save_checkpoint(tmp_path, source.run([0]), source.optimizer)
    peaks = []
    for _ in range(2):  # in one, Python may renew its table of interned strings, of 1 MB or more
        tracemalloc.start()
        pm.save_checkpoint(tmp_path, source, source.optimizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert 1 << 20 < min(peaks) < 2 << 20
    assert len(list(tmp_path.glob("data-*"))) == 1
    pm.load_checkpoint(tmp_path, target, target.optimizer)
    assert target.all_bits() == source.all_bits()


@pytest.mark.parametrize(
    "options",
    [
        {"exact": True},
        {"norm_type": float("inf")},
        {"adaptive": pm.adaptive.AdaGC(warmup_steps=1)},
        {"adaptive": pm.adaptive.ZClip(warmup_steps=2)},
    ],
)
@pytest.mark.parametrize("amsgrad", [{}, pytest.param({"amsgrad": True}, marks=needs_paddle_3)])
def test_it_follows_full_state_under_any_clip(options, amsgrad):
    def moved(is_compact):
        job = Job(is_compact, grad_clip=pm.ClipGradByGlobalNorm(0.5, **options), **amsgrad)
        return job.run([0]).masters() - job.run(range(1, 9)).masters()

    assert np.linalg.norm(moved(True) - moved(False)) < 0.01 * np.linalg.norm(moved(False))


def test_a_step_that_a_scaler_skips_changes_nothing():
    before = (job := Job().run([0])).all_bits()
    job.adamw._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    assert job.run([1]).all_bits() == before


def test_the_longer_ways_give_the_same_bits():
    class Hooked(pm.optimizer.AdamW):
        def _append_optimize_op(self, *arguments):
            return super()._append_optimize_op(*arguments)

    wrapped, hooked = Job(), Job()
    wrapped.optimizer = MixPrecisionOptimizer(wrapped.adamw)
    hooked.adamw.__class__ = Hooked
    expected = Job().run([0, 1]).all_bits()
    assert hooked.run([0, 1]).all_bits() == expected
    assert wrapped.run([0, 1]).all_bits() == expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_cast_is_followed(dtype):
    job, full = (Job(is_compact).run([0]) for is_compact in (True, False))
    for cast in (dtype, "bfloat16"):
        ends = [values(each.to(dtype=cast).run([1]).weights[0]) for each in (job, full)]
        np.testing.assert_allclose(*ends, 2**-7, 1e-4)
    assert job.adamw.rule_state.of(job.weights[0])["master"].dtype == paddle.int16


def test_sparse_gradients():
    weight = sparse_parameter([0, 2, 0], [1.0, -1.0, 1.0])
    with pytest.raises(NotImplementedError, match="lazy_mode needs float32 moments"):
        pm.optimizer.Adam(parameters=[weight], compact_state=True, lazy_mode=True).step()
    pm.optimizer.Adam(0.5, parameters=[weight], compact_state=True).step()
    assert values(weight).ravel() == pytest.approx([-0.5, 0, 0.5], rel=1e-5)


def test_refusals():
    weight = parameter([1.0], "bfloat16")
    with pytest.raises(TypeError, match="compact_state"):
        pm.optimizer.SGD(parameters=[weight], compact_state=True)
    with pytest.raises(TypeError, match="compact_state"):
        pm.optimizer.Adam(parameters=[weight], compact_state="no")
    with pytest.raises(ValueError, match="for a whole optimizer"):
        pm.optimizer.Adam(parameters=[{"params": [weight], "compact_state": True}])
    optimizer = pm.optimizer.Adam(parameters=[weight], compact_state=True)
    optimizer._master_weights[weight.name] = tensor([0.0])  # as fleet's stages 2 and 3 do
    with pytest.raises(NotImplementedError, match="Something else keeps a float32 master"):
        optimizer.step()
    assert values(weight) == 0


@has_lowprecision
def test_a_static_program():
    def run(**options):
        with (
            paddle.pir_utils.IrGuard(),
            paddle.static.program_guard(
                main := paddle.static.Program(), start := paddle.static.Program()
            ),
        ):
            weight = paddle.create_parameter([3], "float32", is_bias=True)
            pm.optimizer.AdamW(0.5, **options).minimize((weight * 1e-3).sum())
            (executor := paddle.static.Executor(paddle.CPUPlace())).run(start)
            types = {each.dtype.name for op in main.global_block().ops for each in op.results()}
            return [executor.run(main, fetch_list=[weight])[0] for _ in range(3)], types

    (expected, _), (found, types) = run(), run(use_lowprecision_moment=True)
    assert "BFLOAT16" in types
    np.testing.assert_allclose(found, expected, 0.02)
    with pytest.raises(NotImplementedError, match="eager mode only"):
        run(compact_state=True)


@pytest.mark.ranks(2)
def test_zero_gives_the_same_bits_and_keeps_half(shared_path):
    def made(sharding):
        layout = pm.Layout(sharding=sharding)
        return Job(layout=layout, grad_clip=pm.ClipGradByGlobalNorm(9.0, exact=True))

    sliced, whole, resumed, again = made(2), made(1), made(1), made(2)
    for each in (sliced, whole):
        each.run([0, 1]).weights[2].stop_gradient = True  # which slices anew
        each.run([2]).weights[2].stop_gradient = False
        each.run([3])
    kept = [
        t
        for w in sliced.weights
        for f, t in sliced.adamw.rule_state.of(w).items()
        if "pow" not in f
    ]
    size = sum(int(each.size) for each in sliced.weights)
    assert sum(each.numpy().nbytes for each in kept) == pytest.approx(3 * size, rel=0.05)
    for job in (resumed, again):
        pm.save_checkpoint(shared_path, sliced, sliced.optimizer, pm.Layout(sharding=2))
        if job is resumed:
            pm.load_checkpoint(shared_path, job, job.optimizer, pm.Layout())
        else:
            job.set_state_dict(sliced.state_dict())
            job.optimizer.set_state_dict(sliced.optimizer.state_dict())
    assert resumed.run([4]).all_bits() == whole.run([4]).all_bits()
    expected = list(map(bits, whole.run(range(5, 20)).weights))
    assert list(map(bits, again.run(range(4, 20)).weights)) == expected


@needs_paddle_3
@pytest.mark.ranks(2, "mesh")
def test_a_dist_tensor_is_refused():
    dist = paddle.distributed
    placed = dist.ProcessMesh([0, 1]), [dist.Replicate()]
    weight = dist.shard_tensor(parameter(None, "bfloat16", weight=[1.0, 2.0]), *placed)
    weight.main_grad = dist.shard_tensor(tensor([1.0, 1.0]), *placed)
    with pytest.raises(NotImplementedError, match="is a DistTensor"):
        pm.optimizer.Adam(parameters=[weight], compact_state=True).step()
