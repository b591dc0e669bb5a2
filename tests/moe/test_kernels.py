"""The layer on Triton's kernels, in the interpreter, beside float64 and Paddle's operators."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from paddle_moe.kernels import launch
from paddle_moe.moe.dispatch import TokenPermutation
from paddle_moe.moe.experts import Experts
from paddle_moe.moe.mlp import ACTIVATIONS
from support.decoders import forward, plain_batch, tiny_decoder
from support.models import randomise, whole_gradients
from support.ranks import ON_NCCL, mine
from support.tensors import bits, tensor, values

pytestmark = pytest.mark.fake_gpu
SWIGLU = {"gated": True, "activation": "silu", "bias": False}
TWO_RANKS = pytest.mark.ranks(2)


@pytest.fixture
def launched(request, monkeypatch):
    """The kernels' names, as they are launched. The interpreter pays by the block, so has few."""
    if not ON_NCCL:
        request.getfixturevalue("interpreter")
        monkeypatch.setattr("paddle_moe.kernels.experts.ROWS", 64)
    elif reason := launch.obstacle(0):
        pytest.skip(reason)
    names, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda *a, **k: names.append(a[0].__name__) or run(*a, **k))
    return names


def fallback():
    return mock.patch.object(launch, "obstacle", lambda _: "the test has turned them off")


def in_type(layer, dtype):
    """With values that float16 holds, so that every type starts from the same."""
    return randomise(layer).to(dtype="float16").to(dtype=dtype)


def leaf(array, dtype="float16"):
    made = tensor(np.asarray(array, "float16"), dtype)
    made.stop_gradient = False
    return made


def error(found, exact):
    return np.linalg.norm(values(found) - values(exact)) / np.linalg.norm(values(exact))


def of_experts(dtype, chosen, hidden=24, inner=40, frozen=(), strided=False, **options):
    """The result and all gradients of three experts, on a given routing."""
    random, count = np.random.default_rng(1), len(chosen)
    experts = in_type(Experts(3, hidden, inner, **SWIGLU | options), dtype)
    arrays = random.normal(size=(count, hidden)), random.uniform(size=np.shape(chosen))
    x, weights = (leaf(each.T.copy() if strided else each, dtype) for each in arrays)
    inputs = {"x": x, "weights": weights, **dict(experts.named_parameters())}
    for name in frozen:
        inputs[name].stop_gradient = True
    given = [x, weights, tensor(np.transpose(chosen).copy() if strided else chosen, "int64")]
    y = experts(*(each.T if strided else each for each in given))
    y.T.backward(leaf(random.normal(size=(hidden, count)), dtype).detach())  # a strided gradient
    assert {name for name, each in inputs.items() if each.grad is None} == set(frozen)
    return {"y": y} | {name: each.grad for name, each in inputs.items() if name not in frozen}


SPREAD = np.argsort(np.random.default_rng(0).normal(size=(40, 3)))[:, :2]
CASES = {
    f"{name}, {gated=}, {bias=}": (SPREAD, {"activation": name, "gated": gated, "bias": bias})
    for name in ACTIVATIONS
    for gated, bias in [(True, name != "silu"), (False, name in ("silu", "gelu_new"))]
} | {
    "several tiles and a part": ([[0]] * 150 + [[2]] * 128, {"hidden": 264, "inner": 264}),
    "idle experts": ([[1]] * 40, {"bias": True}),
    "one token": ([[2, 0]], {"hidden": 72, "inner": 136}),
    "strided inputs": (SPREAD, {"strided": True}),
    "frozen experts": (SPREAD, {"bias": True, "frozen": ("w1", "b1", "w2", "b2")}),
    "only w2 trains": (SPREAD, {"frozen": ("x", "weights", "w1")}),
}


@pytest.mark.parametrize(("chosen", "options"), CASES.values(), ids=CASES)
def test_they_follow_float64_as_closely_as_the_fallback(launched, chosen, options):
    found, exact = (of_experts(dtype, chosen, **options) for dtype in ("float16", "float64"))
    assert "_activate" in launched
    with fallback():
        theirs = of_experts("float16", chosen, **options)
    ours, theirs = ({k: error(each[k], exact[k]) for k in exact} for each in (found, theirs))
    # The two round at other places, so on few values either can be luckier with one tensor.
    assert max(ours.values()) < 2**-10
    # A bare ReLU is exact, so there both round equally often: 16 seeds gave ratios of 0.95 to 1.03.
    is_tie = options == {"activation": "relu", "gated": False, "bias": False}
    assert sum(ours.values()) <= (1.05 if is_tie else 1) * sum(theirs.values())


def test_two_runs_have_the_same_bits_whatever_memory_held(launched, monkeypatch):
    monkeypatch.setattr("paddle_moe.kernels.experts.ROWS", 4)  # as on a GPU
    runs = []
    for fill in (1, 30_000):

        def empty(shape, dtype, fill=fill):
            return paddle.full(shape, fill if dtype == "int32" or fill == 1 else np.nan, dtype)

        monkeypatch.setattr(paddle, "empty", empty)
        runs.append(list(map(bits, of_experts("float16", [[1]] * 5, bias=True).values())))
    assert runs[0] == runs[1] and launched


@pytest.mark.parametrize(
    ("dtype", "options"), [("float16", {"hidden": 12}), ("float16", {"inner": 20}), ("float32", {})]
)
def test_what_they_do_not_cover_takes_the_fallback(launched, dtype, options):
    found, exact = (of_experts(each, SPREAD, **options) for each in (dtype, "float64"))
    assert not launched and all(error(found[name], exact[name]) < 2**-10 for name in exact)


def test_their_first_use_finds_a_wrong_kernel(launched, monkeypatch):
    monkeypatch.setattr(launch, "_passed", set())
    monkeypatch.setattr("paddle_moe.kernels.experts.Passes._gradient_of", lambda *given: given[1])
    with pytest.raises(RuntimeError, match="disagree on the experts"):
        of_experts("float16", SPREAD)


def layer_and_input(dtype="float16", experts=4, inner=16, count=9, **options):
    layer = in_type(pm.MoELayer(16, inner, experts, 2, **SWIGLU | options), dtype)
    return layer, leaf(np.random.default_rng(0).normal(size=(count, 16)), dtype)


def of_layer(layer, x, call=lambda layer, x: layer(x)):
    y = call(layer, x)
    y.astype("float32").square().sum().backward()
    return [y, x.grad, *(each.grad for each in layer.parameters())]


def test_the_layer_never_waits_and_launches_as_much_for_any_number_of_experts(launched):
    found = []
    for experts in (2, 2, 5):  # after the first use's comparison
        layer, x = layer_and_input(experts=experts)
        launched.clear()
        with mock.patch.object(pm.ops, "download_counts", pytest.fail):
            of_layer(layer, x)
        found.append(launched.copy())
    assert found[1] == found[2] and len(found[1]) == 15


def test_backward_keeps_the_input_and_the_first_projection(launched):
    (layer, x), kept = layer_and_input(inner=24), []
    weights, chosen = leaf(np.ones((9, 2))), tensor([[0, 1]] * 9, "int64")
    with paddle.autograd.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer.experts(x, weights, chosen)
    inputs = {each.data_ptr() for each in (x, weights, *layer.parameters())}
    others = [each for each in kept if each.data_ptr() not in inputs and each.is_floating_point()]
    assert [each.shape[1] for each in others] == [48]


def test_what_autograd_offers_works(launched):
    layer, x = layer_and_input()
    loss, w1 = layer(x).astype("float32").square().sum(), layer.experts.w1
    of_x, of_w1 = paddle.grad(loss, [x, w1], retain_graph=True)
    loss.backward(retain_graph=True)
    assert bits(x.grad) == bits(of_x)
    loss.backward()
    assert bits(w1.grad) == bits(2 * of_w1) and "_weight_gradients" in launched
    residual = x * 1
    loss = residual.add_(layer(residual)).astype("float32").sum()
    with paddle.no_grad():
        w1.scale_(2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def second_gradients(dtype, names, by_grad=False, **options):
    """The gradients of the squared norm of some gradients, as for a gradient penalty."""
    experts, random = in_type(Experts(3, 8, 8, **options), dtype), np.random.default_rng(2)
    x, weights = leaf(random.normal(size=(40, 8)), dtype), leaf(random.uniform(size=(40, 2)), dtype)
    inputs = {"x": x, "weights": weights, **dict(experts.named_parameters())}

    def first(create_graph=False):
        y = experts(x, weights, tensor(SPREAD, "int64"))
        return paddle.grad((y * y).mean(), [inputs[n] for n in names], create_graph=create_graph)

    if dtype == "float64":  # The Hessian times the gradient, by central differences
        directions, sides = first(), []
        for step in (1e-7, -2e-7):
            for name, direction in zip(names, directions, strict=True):
                inputs[name].set_value(inputs[name].detach() + step * direction)
            y = experts(x, weights, tensor(SPREAD, "int64"))
            sides.append(paddle.grad((y * y).mean(), list(inputs.values())))
        return [(ahead - behind) / 1e-7 for ahead, behind in zip(*sides, strict=True)]
    penalty = sum((each * each).sum() for each in first(create_graph=True))
    if by_grad:
        return paddle.grad(penalty, list(inputs.values()))
    penalty.backward()
    return [each.grad for each in inputs.values()]


@pytest.mark.parametrize(
    ("names", "activation", "gated", "bias"),
    [
        (["w2"], "gelu", False, True),
        (["x", "weights", "w1", "b1", "w2", "b2"], "gelu_new", True, True),
        (["w1"], "relu", False, False),
        (["x", "w1"], "silu", True, False),
        (["x"], "gelu", True, False),
    ],
)
def test_they_have_a_gradient_of_their_gradient(launched, names, activation, gated, bias):
    options = {"activation": activation, "gated": gated, "bias": bias}
    found, exact = (second_gradients(each, names, **options) for each in ("float16", "float64"))
    assert launched and max(map(error, found, exact)) < 2**-8


def test_paddle_grad_gives_their_second_gradient_too(launched):
    found, exact = (second_gradients(e, ["x"], True, **SWIGLU) for e in ("float16", "float64"))
    assert launched and max(map(error, found, exact)) < 2**-8


def test_a_third_derivative_is_refused(launched):
    layer, x = layer_and_input()
    y, w2 = layer(x), layer.experts.w2
    [first] = paddle.grad((y * y).sum(), [w2], create_graph=True)
    with pytest.raises(RuntimeError, match="no third derivative"):
        paddle.grad((first * first).sum(), [w2], create_graph=True)


class SumWithoutFirstGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(_, first, second):
        return first + second

    @staticmethod
    def backward(_, gradient):
        return None, gradient


def test_a_result_that_is_given_no_gradient_passes_on_zeros(launched):
    layer, x = layer_and_input(bias=True)
    y = layer.experts(x, leaf(np.ones((9, 2))), tensor([[0, 3]] * 9, "int64"))
    SumWithoutFirstGradient.apply(y, x).backward()
    assert launched and (values(x.grad) == 1).all()
    assert not any(values(each.grad).any() for each in layer.experts.parameters())


def test_the_fallback_permutes_half_types_with_a_gradient_of_a_gradient():
    x, order = leaf([[1], [2], [3]]), TokenPermutation(tensor([[2], [0], [1]], "int64"))
    y = order.spread(x)
    [of_x] = paddle.grad(y, [x], of_y := leaf([[4], [5], [6]]), create_graph=True)
    of_x.backward(leaf([[7], [8], [9]]).detach())
    found = [values(each).flatten().tolist() for each in (y, of_x, of_y.grad)]
    assert found == [[2, 3, 1], [6, 4, 5], [8, 9, 7]]


def test_an_error_in_their_backward_reaches_the_caller(launched, monkeypatch):
    layer, x = layer_and_input()
    y = layer(x)
    monkeypatch.setattr(launch, "run", mock.Mock(side_effect=MemoryError("none is left")))
    with pytest.raises(RuntimeError, match="MemoryError: none is left"):
        y.backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_changes_no_bit(launched, monkeypatch, reentrant):
    monkeypatch.setattr(launch, "_passed", set())  # so that only the first forward compares
    found = of_layer(*layer_and_input(), lambda *both: recompute(*both, use_reentrant=reentrant))
    assert list(map(bits, found)) == list(map(bits, of_layer(*layer_and_input()))) and launched


def test_weights_at_an_odd_address(launched):
    layer, x = layer_and_input()
    w1 = layer.experts.w1
    flat = paddle.concat([paddle.zeros([1], "float16"), w1.detach().flatten()])
    flat[1:].reshape(w1.shape)._share_underline_tensor_to(w1)
    assert w1.data_ptr() % 16 == 2
    assert list(map(bits, of_layer(layer, x))) == list(map(bits, of_layer(*layer_and_input())))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"level": "O1"}),
        ("float16", {"level": "O2"}),
        ("float32", {"level": "O1", "custom_black_list": ["matmul", "matmul_v2"]}),
    ],
    ids=["O1", "O2", "matmuls in float32"],
)
def test_under_auto_cast(launched, fresh_amp_state, dtype, options):
    def call(layer, x):
        with paddle.amp.auto_cast(dtype="float16", **options):
            return layer(x)

    found = of_layer(*layer_and_input(dtype, bias=True), call)
    assert bool(launched) != ("custom_black_list" in options)
    with fallback():
        types = [each.dtype for each in of_layer(*layer_and_input(dtype, bias=True), call)]
    assert [each.dtype for each in found] == types
    assert max(map(error, found, of_layer(*layer_and_input("float32", bias=True)))) < 2**-9


def test_paddles_check_for_nan_sees_no_unwritten_memory(launched, fresh_amp_state, monkeypatch):
    def call(layer, x):
        with paddle.amp.auto_cast(dtype="float16"):
            return layer(x)

    def empty(shape, dtype):
        return paddle.full(shape, 0 if dtype == "int32" else np.nan, dtype)

    given, expected = layer_and_input("float32"), of_layer(*layer_and_input("float32"), call)
    monkeypatch.setattr(paddle, "empty", empty)
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        found = of_layer(*given, call)
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})
    assert launched and list(map(bits, found)) == list(map(bits, expected))


class Adapted(paddle.nn.Layer):
    """Adds a trained projection to the tokens on their way into the experts."""

    def __init__(self, base):
        super().__init__()
        self.base, self.shift = base, paddle.nn.Linear(16, 16)

    def forward(self, tokens, weights, chosen):
        return self.base(tokens + self.shift(tokens), weights, chosen)


def test_an_adapter_around_frozen_experts(launched):
    def run(dtype):
        layer, x = layer_and_input(dtype, count=100)
        layer.experts = in_type(Adapted(layer.experts), dtype)
        for each in layer.stack.parameters():
            each.stop_gradient = True
        return [each for each in of_layer(layer, x) if each is not None]

    exact, found = run("float32"), run("float16")
    assert len(found) == 5 and max(map(error, found, exact)) < 2**-9
    assert launched and "_weight_gradients" not in launched[-12:]


@pytest.mark.slow
def test_to_static_gives_the_same_gradients(launched):
    found = of_layer(*layer_and_input(), lambda layer, x: paddle.jit.to_static(layer)(x))
    assert max(map(error, found, of_layer(*layer_and_input("float32")))) < 2**-9


SHARDED = {
    "ep": ({"ep": 2}, {"bias": True}, True),
    "ep, a rank without tokens": ({"ep": 2}, {}, True),
    "ep, a rank without Triton": ({"ep": 2}, {}, False),
    "ep under auto_cast": ({"ep": 2}, {"dtype": "float32", "bias": True}, True),
    "tp": ({"tp": 2}, {"bias": True}, True),
    "tp, whole experts": ({"tp": 2, "ep": 2, "expert_tp": 1}, {}, True),
    "expert_tp": ({"expert_tp": 2}, {"bias": True}, True),
    "expert_tp, a shard of an odd width": ({"expert_tp": 2}, {"inner": 20}, False),
}


@TWO_RANKS
@pytest.mark.parametrize("case", SHARDED)
def test_sharded_layers_give_the_gradients_of_one_process(launched, fresh_amp_state, case):
    degrees, options, has_kernels = SHARDED[case]
    layout, (layer, x) = pm.Layout(**degrees), layer_and_input(**options)
    whole, whole_x = layer_and_input(**options | {"dtype": "float32"})
    expected = of_layer(whole, whole_x)
    cut = 0 if "without tokens" in case else 4
    own = slice(None) if layout.dp == 1 else mine(slice(cut), slice(cut, None))
    x = leaf(values(x)[own], options.get("dtype", "float16"))
    with contextlib.ExitStack() as stack:
        if "without Triton" in case and layout.rank:
            stack.enter_context(fallback())
        if "auto_cast" in case:
            stack.enter_context(paddle.amp.auto_cast(dtype="float16"))
        y = pm.shard_model(layer, layout)(x)
    y.astype("float32").square().sum().backward()
    assert bool(launched) == has_kernels and y.dtype == x.dtype
    if len(x):
        assert error(y, expected[0][own]) < 2**-9 and error(x.grad, expected[1][own]) < 2**-9
    pm.sync_gradients(layer.parameters(), layout)
    for name, gradient in whole_gradients(layer, layout).items():
        assert error(gradient * layout.dp, whole.state_dict()[name].grad) < 2**-9, name


@TWO_RANKS
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"tp": 2}], ids=str)
def test_a_gradient_through_collectives_refuses_a_gradient_of_its_own(launched, degrees, dtype):
    layer, x = layer_and_input(dtype, activation="relu")
    w2, scale = pm.shard_model(layer, pm.Layout(**degrees)).experts.w2, leaf(values(x), dtype)
    x.stop_gradient = True
    plain, first = (paddle.grad(layer(x), [w2], scale, create_graph=e)[0] for e in (False, True))
    assert bits(first) == bits(plain)
    with pytest.raises(Exception, match="has no gradient of its own"):
        paddle.grad((first * first).sum(), [scale])


@TWO_RANKS
def test_a_second_gradient_counts_the_second_bias_once_over_its_shards(launched):
    def of_weights(layout=None):
        (layer, x), weights = layer_and_input(bias=True), leaf(np.ones((9, 2)))
        experts = (pm.shard_model(layer, layout) if layout else layer).experts
        y = experts(x.detach(), weights, tensor([[0, 3]] * 9, "int64"))
        [of_b2] = paddle.grad(y, [experts.b2], x.detach(), create_graph=True)
        return paddle.grad((of_b2 * of_b2).sum(), [weights])[0]

    assert error(of_weights(pm.Layout(tp=2)), of_weights()) < 2**-9 and launched


@pytest.mark.ranks(4)
@pytest.mark.slow
@pytest.mark.parametrize("degrees", [{"ep": 2}, {"tp": 2}], ids=str)
def test_one_replica_can_be_the_first_to_run_the_experts_alone(launched, degrees):
    """The ranks' agreement on the kernels must not wait for replicas that exchange no tokens."""
    layout, (layer, x) = pm.Layout(**degrees), layer_and_input()
    whole, whole_x = layer_and_input("float32")
    pm.shard_model(layer, layout)
    chosen = tensor([[0, 3]] * 9, "int64")
    if layout.rank < 2:
        with paddle.no_grad():
            found = layer.experts(x, leaf(np.ones((9, 2))), chosen)
            expected = whole.experts(whole_x, leaf(np.ones((9, 2)), "float32"), chosen)
        assert error(found, expected) < 2**-9 and launched


@TWO_RANKS
def test_with_ep_a_layer_waits_once_and_keeps_no_result(launched):
    (layer, x), kept = layer_and_input(inner=24), []
    pm.shard_model(layer, pm.Layout(ep=2))(x)
    weights, chosen = leaf(np.ones((9, 2))), tensor([[0, 3]] * 9, "int64")
    with mock.patch.object(pm.ops, "download_counts", wraps=pm.ops.download_counts) as wait:
        with paddle.autograd.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            y = layer.experts(x, weights, chosen)
        y.backward()
    widths = [each.shape[1] for each in kept if each.ndim == 2 and each.dtype == paddle.float16]
    assert wait.call_count == 1 and sorted(w for w in widths if w > 2) == [16, 48]


@TWO_RANKS
@pytest.mark.slow
def test_a_model_trains_to_the_same_losses_on_ep_2_with_recomputation(launched):
    def losses(dtype="float16"):
        layout = pm.Layout(ep=2)
        # Every token takes all experts, so that no rounding can send it to another.
        model = tiny_decoder("mixtral", num_experts_per_tok=4).to(dtype="float16").to(dtype=dtype)
        pm.shard_model(model, layout)
        model.recompute = True
        # At 0.1 the fourth step magnifies rounding, and both paths are 3e-3 from float32.
        sgd = pm.optimizer.SGD(0.05, model.parameters())
        optimizer = pm.optimizer.DistributedOptimizer(sgd, layout)
        for _ in range(4):
            output = forward(model, plain_batch(), layout)
            (output.loss + 0.01 * output.aux_loss).backward()
            optimizer.step()
            optimizer.clear_grad()
            yield output.loss.item()

    with fallback():
        expected = list(losses())
    assert not launched and expected[-1] < 0.9 * expected[0]
    found = list(losses())
    assert found == pytest.approx(expected, rel=1e-3) and "_weight_gradients" in launched
    assert found == pytest.approx(list(losses("float32")), rel=1e-3)
