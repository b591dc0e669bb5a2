"""Muon's fp16 iteration and its Triton kernel, in the interpreter and compiled for Hopper."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.optimizer.muon import shards
from support import muon
from support.compact import master_of
from support.ranks import mine
from support.tensors import HAS_GPU, backward, parameter, tensor, values
from support.triton_kernels import compiled_for_hopper

fake_gpu, slow = pytest.mark.fake_gpu, pytest.mark.slow


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Muon then picks the type of its matmuls as it does there."""
    monkeypatch.setattr(shards, "HOST", None)


@pytest.fixture
def symmetric(interpreter):
    from paddle_moe.kernels import symmetric

    return symmetric


def error_of_an_update(gradient, **options):
    weight = parameter(weight=np.zeros(gradient.shape), dtype="bfloat16")
    weight.main_grad = tensor(gradient, "float32")
    optimizer = pm.optimizer.Muon(1.0, [weight], **options)
    optimizer.step()
    expected = -0.2 * max(gradient.shape) ** 0.5 * muon.orthogonalised(gradient)
    return np.linalg.norm(master_of(optimizer, weight) - expected) / np.linalg.norm(expected)


def hard_gradient(spectrum, rows, columns):
    random = np.random.default_rng(0)
    if spectrum == "rank 4":
        return random.normal(size=(rows, 4)) @ random.normal(size=(4, columns))
    left, right = (np.linalg.qr(random.normal(size=(n, rows)))[0] for n in (rows, columns))
    return left * np.arange(1, rows + 1) ** -1.5 @ right.T


SPECTRA = pytest.mark.parametrize(("spectrum", "bound"), [("k^-1.5", 0.02), ("rank 4", 0.07)])


@slow
@fake_gpu
@SPECTRA
@pytest.mark.parametrize("has_triton", [True, False])
def test_accuracy(interpreter, as_on_a_gpu, monkeypatch, spectrum, bound, has_triton):
    """The iteration in bf16 was 12% and 55% off on these."""
    if not has_triton:
        monkeypatch.delenv("TRITON_INTERPRET")
    assert error_of_an_update(hard_gradient(spectrum, 768, 2048)) < bound
    assert bool(interpreter) == has_triton


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@SPECTRA
def test_accuracy_on_a_gpu(spectrum, bound):
    assert error_of_an_update(hard_gradient(spectrum, 768, 2048)) < bound


@fake_gpu
@pytest.mark.parametrize(
    ("shape", "options", "launches"),
    [
        ((24, 72), {}, 14),  # on the Gram matrix
        ((72, 24), {}, 14),
        ((32, 40), {}, 10),  # the plain iteration
        ((24, 70), {}, 0),  # rows that a descriptor cannot take
        ((20, 72), {}, 0),
        ((24, 72), {"ns_matmul_dtype": "float32"}, 0),
    ],
)
def test_the_step_takes_the_kernel_where_it_can(
    symmetric, interpreter, as_on_a_gpu, random, shape, options, launches
):
    symmetric.check()
    interpreter.clear()
    assert error_of_an_update(random.normal(size=shape), **options) < 0.005
    assert interpreter.count("_symmetric") == launches


@fake_gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [pytest.param({"tp": 2}, marks=slow), {"sharding": 2}], ids=str)
def test_on_ranks(interpreter, as_on_a_gpu, degrees):
    layout, random = pm.Layout(**degrees), np.random.default_rng(0)
    start = {name: np.zeros((16, 48)) for name in "abc"}

    def cut(array):
        return pm.sharding.split_parameter(parameter(weight=array, dtype="float16"), layout)

    own, weights, rule = {name: cut(each) for name, each in start.items()}, dict(start), muon.Muon()
    optimizer = pm.optimizer.Muon(0.02, list(own.values()))
    optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout)
    for idle in ("", "b"):
        drawn = {n: random.integers(-9, 9, (2, 16, 48)) * (n != idle) / 8 for n in start}
        for name, each in drawn.items():
            given = mine(*each) if layout.dp > 1 else each.mean(0)
            backward(own[name], values(cut(given)))
        optimizer.step()
        optimizer.clear_grad()
        rule.step(weights, {name: each.mean(0) for name, each in drawn.items()})
    expected = {name: values(cut(each)) for name, each in weights.items()}
    muon.assert_moved_alike(own, expected, dict.fromkeys(start, 0), 0.01)
    assert "_symmetric" in interpreter


@fake_gpu
@pytest.mark.parametrize("tiling", ["SMALL", "MIDDLE", "LARGE"])
def test_each_tiling_on_sides_that_fill_no_whole_tile(symmetric, random, tiling):
    half = random.integers(-4, 5, (2, 264, 264)) / 16
    square = half + half.swapaxes(1, 2)
    stack = tensor(square, "float16")
    found = symmetric._launched(getattr(symmetric, tiling), stack, stack, 0.5, -2, 3)
    expected = 0.5 * square @ square - 2 * square + 3 * np.eye(264)
    np.testing.assert_array_equal(values(found), expected.astype(np.float16))


@fake_gpu
def test_a_wrong_kernel_and_wrong_arguments_raise(symmetric, monkeypatch):
    wide, odd = (paddle.ones([1, 8, width], "float16") for width in (16, 12))
    for arguments in ((odd, odd), (wide, odd), (wide, wide, 1, 1), [wide.astype("float32")] * 2):
        with pytest.raises(ValueError, match="takes two float16 stacks of one shape"):
            symmetric.product(*arguments)
    real = symmetric._launched
    monkeypatch.setattr(symmetric.launch, "_passed", set())
    monkeypatch.setattr(symmetric, "_launched", lambda *given: real(*given[:-1], 0))
    with pytest.raises(RuntimeError, match="disagree on Muon's symmetric products"):
        symmetric.product(wide, wide)


def launch_every_variant():
    from paddle_moe.kernels import symmetric

    for tiling in (symmetric.SMALL, symmetric.MIDDLE, symmetric.LARGE):
        for shape, beta in (([2, 64, 128], 0), ([2, 128, 64], 0), ([2, 64, 64], 1)):
            stack = paddle.empty(shape, "float16")
            symmetric._launched(tiling, stack, stack, 1, beta, 0)


@slow
def test_it_compiles_for_hopper():
    kernels = compiled_for_hopper(launch_every_variant)
    assert len(kernels) == 9
    assert all("wgmma" in each.ptx and "cp.async.bulk.tensor" in each.ptx for each in kernels)
