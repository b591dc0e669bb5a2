"""What the package does only on a GPU, or with a later Paddle, as far as a CPU can show it."""

import importlib
import inspect
import mmap
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.nn import functional

import paddle_moe as pm
from paddle_moe._paddle.tensors import flat_view
from paddle_moe.files.tensor_files import to_array
from paddle_moe.optimizer.drop_ins import fuse_in_place
from support.decoders import plain_batch, tiny_decoder
from support.models import randomise
from support.slim_paddle import recording_kernels
from support.tensors import (
    PADDLE,
    ROUNDING,
    backward,
    needs_paddle_3,
    parameter,
    sparse_parameter,
    tensor,
    values,
    with_state,
)


@pytest.mark.fake_gpu
@pytest.mark.parametrize("gives_a_pair", [True, False], ids=["Paddle 3.3.1", "later"])
@pytest.mark.parametrize("shape", [(2, 9), (2, 256), (3, 100), (1, 257)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fused_rms_norm(monkeypatch, random, gives_a_pair, shape, dtype):
    """The fake's backward fails on the numbers of rows that fail on sm_100 and sm_120."""
    norm, stock, rows = tiny_decoder("llama").to(dtype=dtype).norm, functional.rms_norm, []

    def rms_norm(x, *others):
        rows.append(np.prod(x.shape[:-1]))
        return stock(x, *others) if gives_a_pair else stock(x, *others)[0]

    monkeypatch.setattr(functional, "rms_norm", rms_norm)
    x, upstream = (tensor(random.normal(size=(*shape, 16)), dtype) for _ in range(2))
    x.stop_gradient = False
    result = norm(x)
    result.backward(upstream)
    assert sum(rows) == np.prod(shape)

    weight, inverse = values(norm.weight), (np.mean(values(x) ** 2, -1) + norm.epsilon) ** -0.5
    normed, scaled = values(x) * inverse[..., None], values(upstream) * weight
    of_x = inverse[..., None] * (scaled - normed * np.mean(scaled * normed, -1, keepdims=True))
    of_weight = np.sum(values(upstream) * normed, (0, 1))
    for found, expected in (
        (result, normed * weight),
        (x.grad, of_x),
        (norm.weight.grad, of_weight),
    ):
        assert values(found) == pytest.approx(
            expected, abs=8 * ROUNDING[dtype] * abs(expected).max()
        )


@pytest.mark.fake_gpu
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_every_norm_of_a_half_type_decoder_is_fused_under_auto_cast(monkeypatch, level):
    model, stock, types = tiny_decoder("qwen3").to(dtype="bfloat16"), functional.rms_norm, []
    monkeypatch.setattr(functional, "rms_norm", lambda x, *a: types.append(x.dtype) or stock(x, *a))
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        model(**plain_batch())
    assert types == [paddle.bfloat16] * sum("norm" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("ep", [1, pytest.param(2, marks=pytest.mark.ranks(2))])
def test_no_lone_row_is_sorted_or_scanned(monkeypatch, tokens, ep):
    """On a GPU that goes to thrust, which allocates and waits."""
    layer, shapes = pm.shard_model(randomise(pm.MoELayer(4, 8, 4)), pm.Layout(ep=ep)), []

    def noting(stock):
        return lambda x, *given, **named: shapes.append(x.shape) or stock(x, *given, **named)

    for owner in (paddle, paddle.Tensor):
        for name in ("argsort", "sort", "cumsum"):
            monkeypatch.setattr(owner, name, noting(getattr(owner, name)))
    layer(paddle.ones([tokens, 4])).sum().backward()
    assert shapes and all(len(shape) == 2 and shape[0] > 1 for shape in shapes)


def test_views_of_tensors_that_are_not_on_the_current_device_share_their_memory():
    weight = parameter(weight=np.zeros((2, 3)))
    whole = tensor(np.zeros((2, 3)))
    tracer = paddle.base.framework._dygraph_tracer()
    usual, tracer._expected_place = tracer._expected_place, paddle.base.core.Place()
    try:
        views = [flat_view(each, range(2, 5)) for each in (weight.detach(), whole)]
    finally:
        tracer._expected_place = usual
    for view, original in zip(views, (weight, whole), strict=True):
        pm.ops.copy_scale_add(tensor([1, 2, 3]), view)
        assert values(original).tolist() == [[0, 0, 1], [2, 3, 0]]


@pytest.fixture(params=["SGD", "Adam", "AdamW"])
def with_maximize(request, monkeypatch):
    """Paddle's class as a later version may have it, and ours."""
    stock = getattr(paddle.optimizer, request.param)
    init, signature = stock.__init__, inspect.signature(stock.__init__)

    def later(self, *given, maximize=False, **named):
        init(self, *given, **named)
        self._maximize = maximize

    added = inspect.Parameter("maximize", inspect.Parameter.KEYWORD_ONLY, default=False)
    later.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(stock, "__init__", later)
    return stock, getattr(pm.optimizer, request.param)


def test_an_argument_that_a_later_paddle_adds_is_refused(with_maximize):
    _, ours = with_maximize
    weight, refusal = parameter(weight=[0]), "takes 'maximize', which .* does not apply"
    with pytest.raises(NotImplementedError, match=refusal):
        ours(parameters=[weight], maximize=True)
    with pytest.raises(NotImplementedError, match=refusal):
        ours(parameters=[{"params": [weight], "maximize": True}])
    optimizer = ours(parameters=[{"params": [weight]}], maximize=False)
    backward(weight, [1])
    optimizer.step()
    moved = weight.item()
    optimizer._add_param_group({"params": [parameter([1])], "maximize": True, "weight_decay": 0.0})
    with pytest.raises(NotImplementedError, match=refusal):
        optimizer.step()
    assert weight.item() == moved < 0


@pytest.mark.parametrize("maximize", [False, True])
def test_a_trainers_optimizer_with_such_an_argument_is_not_fused(with_maximize, maximize):
    stock, ours = with_maximize
    optimizer = stock(parameters=[parameter([1])], maximize=maximize)
    fuse_in_place(optimizer)
    assert type(optimizer) is (stock if maximize else ours)


def test_the_compact_remainder_is_zeroed_by_our_own_kernel():
    weight = parameter([0.0] * 999, "bfloat16", weight=[1.0] * 999)
    for _ in range(9):  # which leaves Paddle's allocator with used memory of that size
        paddle.to_tensor(np.full(999, 77, np.int16))
    with recording_kernels() as reached:
        optimizer = with_state("Adam", [weight], compact_state=True)
    assert not reached and not optimizer.rule_state.of(weight)["master"].numpy().any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int16", "bool"])
def test_reading_a_view_copies_only_its_elements(dtype):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    whole = tensor(np.arange(1 << 24) % 7, dtype)
    before = resident()
    kept = [to_array(flat_view(whole, range(start, start + 6), [2, 3])) for start in range(8)]
    assert resident() - before < 1 << 24
    assert (kept[1] == (np.arange(1, 7).reshape(2, 3)).astype(kept[1].dtype)).all()


def test_nothing_that_may_be_a_view_is_read_by_paddles_numpy():
    """Those that do read a small tensor which they have just made."""
    package = Path(pm.__file__).parent
    readers = {p.name for p in package.rglob("*.py") if ".numpy()" in p.read_text()}
    assert readers == {"tensors.py", "streams.py", "collectives.py", "gradient_norms.py", "ops.py"}


@pytest.fixture
def float64_rate(monkeypatch):
    """AdamW makes its learning rate in float64, as it does after Paddle 3.3."""
    stock = paddle.optimizer.Optimizer._create_global_learning_rate

    def create(self):
        dtype, self._dtype = self._dtype, paddle.float64
        stock(self)
        self._dtype = dtype

    monkeypatch.setattr(paddle.optimizer.AdamW, "_create_global_learning_rate", create, False)


@pytest.mark.parametrize("way", ["dense", "strided", "sparse", "lazy"])
def test_a_learning_rate_in_float64(float64_rate, way):
    def stepped(kind):
        is_sparse = way in ("sparse", "lazy")
        weight = sparse_parameter([0, 1], [3, -4]) if is_sparse else parameter([[3, 3], [-4, -4]])
        if way == "strided" and kind is pm.optimizer.AdamW:
            weight.detach().T._share_underline_tensor_to(weight)
        kind(0.1, parameters=[weight], lazy_mode=way == "lazy").step()
        return values(weight)[:2, 0]

    expected = stepped(paddle.optimizer.Adam) if way == "lazy" else [-0.1, 0.1]
    assert stepped(pm.optimizer.AdamW) == pytest.approx(expected, rel=1e-5)


@needs_paddle_3
def test_a_learning_rate_in_float64_in_a_static_program(float64_rate):
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            weight = paddle.create_parameter([2], "float32", is_bias=True)
            (optimizer := pm.optimizer.AdamW(0.1)).minimize((weight * 3).sum())
            assert optimizer._global_learning_rate().dtype == paddle.float64
            doubled = weight * 2
        executor = paddle.static.Executor()
        executor.run(startup)
        assert executor.run(main, fetch_list=[doubled])[0] == pytest.approx([-0.2] * 2, rel=1e-5)
    finally:
        paddle.disable_static()


@pytest.mark.skipif(PADDLE < (3, 3), reason="has no FSDP")
@pytest.mark.parametrize("package", ["auto_parallel", "fsdp"])
def test_fsdp_is_found_where_a_later_paddle_keeps_it(monkeypatch, package):
    """Its step swaps the parameters for flat buffers, so the fused step must not pass it by."""
    weight, flat = parameter([1, 1]), parameter([3, 4])
    buffers = SimpleNamespace(
        params_buffer=SimpleNamespace(data_buffer=flat),
        grads_buffer=SimpleNamespace(data_buffer=flat.grad),
    )
    fields = {
        "__module__": f"paddle.distributed.{package}.fully_shard_fusion",
        "comm_sync_and_reset_status": lambda _: None,
        "buffer_manager": SimpleNamespace(buffer_groups=[buffers], _fsdp_group=None),
    }
    context, registry = type("FSDP", (), fields)(), "paddle.distributed.fsdp._fsdp_context"
    monkeypatch.setitem(sys.modules, registry, SimpleNamespace(get_fsdp_context=lambda: context))
    old = importlib.import_module("paddle.distributed.auto_parallel.fully_shard_fusion")
    monkeypatch.delattr(old, "get_fsdp_context")
    stock = paddle.optimizer.Optimizer._apply_optimize

    def later(*given, **named):
        with mock.patch.object(old, "get_fsdp_context", lambda: context, create=True):
            return stock(*given, **named)

    monkeypatch.setattr(paddle.optimizer.Optimizer, "_apply_optimize", later)
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=pm.ClipGradByGlobalNorm(2.5))
    if package == "fsdp":
        with pytest.raises(NotImplementedError, match="fsdp hides which weights are experts"):
            optimizer.step()
    else:
        optimizer.step()
    assert values(weight).tolist() == [0, 0]
    assert values(flat).tolist() == ([0, 0] if package == "fsdp" else [-1.5, -2])
