"""Compact state's arithmetic, against Adam in float64 and against full state."""

import numpy as np
import paddle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import paddle_moe as pm
from support.compact import has_lowprecision, master_of, nearest_bits, state_bits
from support.tensors import bits, needs_paddle_3, parameter, set_gradient, tensor, values

STEPS, SIZE = 10_000, 64


def falling(step, noise):
    return (1 + noise) * (1 if step < 2000 else 0.1)


def idle_for_a_while(step, noise):
    return (1 + noise) * (not 3000 <= step < 7000)


def steady_and_falling(step, noise):
    return np.full_like(noise, 1e-3 if step < 2000 else 1e-4)


@pytest.fixture(scope="module")
def travelled():
    """By pattern, in ours and in float64. A step is a thousandth of a bfloat16 weight's unit."""
    patterns = [falling, idle_for_a_while, steady_and_falling]
    weight = parameter(None, "bfloat16", weight=np.ones((len(patterns), SIZE)))
    optimizer = pm.optimizer.Adam(4e-6, parameters=[weight], compact_state=True)
    random, first, second, distance = np.random.default_rng(0), 0, 0, 0
    for step in range(1, STEPS + 1):
        noise = random.normal(size=SIZE)
        weight.main_grad = tensor(gradient := np.array([each(step, noise) for each in patterns]))
        optimizer.step()
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        root = np.sqrt(second / (1 - 0.999**step))
        distance += 4e-6 * first / (1 - 0.9**step) / (root + 1e-8)
    pairs = zip(1 - master_of(optimizer, weight), distance, strict=True)
    return dict(zip(patterns, pairs, strict=True))


@pytest.mark.xdist_group("travelled")
@pytest.mark.parametrize("pattern", [falling, idle_for_a_while, steady_and_falling])
def test_the_weights_travel_as_in_float64(travelled, pattern):
    ours, expected = travelled[pattern]
    assert ours.mean() == pytest.approx(expected.mean(), rel=0.01)
    assert np.linalg.norm(ours - expected) < 0.03 * np.linalg.norm(expected)


SMOOTH = {
    "rising": lambda start, share: start * (1 + share),
    "hardly rising": lambda start, share: start * (1 + share / 1000),
    "falling": lambda start, share: start * (2 - share),
    "rising in fp16": lambda start, share: (start * (1 + 3 * share)).astype(np.float16),
    "alternating": lambda start, share: start * (1 + 0.7 * (round(share * STEPS) % 2)),
    "steady": lambda start, share: start,
}


@pytest.fixture(scope="module")
def errors_of_smooth_gradients():
    """By pattern, how far each element's travel is from float64 Adam's, as a share of that."""
    start = np.random.default_rng(0).uniform(1, 2, 4096)
    weight = parameter(weight=np.zeros((len(SMOOTH), start.size)))
    optimizer = pm.optimizer.Adam(1.0, parameters=[weight], compact_state=True)
    first = second = distance = 0
    for step in range(1, STEPS + 1):
        gradient = np.array([each(start, step / STEPS) for each in SMOOTH.values()])
        weight.main_grad = tensor(gradient)
        optimizer.step()
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        distance += first / np.sqrt(second) * (np.sqrt(1 - 0.999**step) / (1 - 0.9**step))
    return dict(zip(SMOOTH, abs(values(weight) / distance + 1), strict=True))


@pytest.mark.xdist_group("smooth")
@pytest.mark.parametrize("pattern", SMOOTH)
def test_no_element_is_rounded_with_a_bias(errors_of_smooth_gradients, pattern):
    """Random rounding would leave a steady gradient 0.3% off on average, and 1% at most."""
    assert errors_of_smooth_gradients[pattern].max() < (0.004 if pattern == "steady" else 0.03)


SPECIAL = [0, 1, 0x7FFF, 0x8000, 0x8001, 0x18000, 0x7FFFFF, 0x3F808000, 0x3F818000, 0x7F7F7FFF]
SPECIAL += [0x7F7F8000, 0x7F7FFFFF]
FINITE = st.integers(0, 0x7F7FFFFF) | st.integers(0, 0x7F7F).map(lambda high: high << 16 | 0x8000)


@given(st.lists(st.tuples(FINITE, st.booleans()), min_size=1, max_size=40), st.booleans())
@example([(each, sign) for each in SPECIAL for sign in (False, True)], False)
@example([(each, sign) for each in SPECIAL for sign in (False, True)], True)
def test_the_master_is_exact(kernels, patterns, model_comes_last):
    """From a run with full state, whose weights have their ties rounded to even."""
    master = np.array([each | sign << 31 for each, sign in patterns], np.uint32).view(np.float32)
    saved = parameter(np.zeros(master.size), "bfloat16", weight=master, name="w")
    (full := pm.optimizer.Adam(0.0, parameters=[saved])).step()
    state = full.state_dict() | {"master_weights": {"w": tensor(master)}}
    start = np.ones(master.size) if model_comes_last else master
    weight = parameter(np.zeros(master.size), "bfloat16", weight=start, name="w")
    optimizer = pm.optimizer.Adam(0.0, parameters=[weight], compact_state=True)
    optimizer.set_state_dict(state)
    weight.set_value(tensor(master, "bfloat16"))
    assert master_of(optimizer, weight).tobytes() == master.tobytes()
    optimizer.step()
    np.testing.assert_array_equal(master_of(optimizer, weight), master)  # -0 may become 0
    np.testing.assert_array_equal(values(weight), values(paddle.to_tensor(nearest_bits(master))))

    back = pm.optimizer.Adam(0.0, parameters=[weight])
    back.set_state_dict(optimizer.state_dict())
    back.step()
    np.testing.assert_array_equal(master_of(back, weight), master)


@pytest.mark.parametrize("value", [0.0, -0.0, 3.0, -1e-30])
def test_a_weight_that_is_set_leads(kernels, random, value):
    weight = parameter(random.normal(size=99), "bfloat16", weight=random.normal(size=99))
    optimizer = pm.optimizer.Adam(1e-3 / 3, parameters=[weight], compact_state=True)
    optimizer.step()
    assert (optimizer.rule_state.of(weight)["master"].numpy() < 0).any()
    weight.set_value(tensor([value] * 99, "bfloat16"))
    expected = values(weight)
    optimizer.set_lr(0.0)
    optimizer.step()
    np.testing.assert_allclose(master_of(optimizer, weight), expected, 2**-8, 2**-134)


def test_a_nan_stays_one(kernels):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001] * 33, np.uint32).view(np.float32)
    weight = parameter(None, "bfloat16", weight=np.ones(99), main_grad=paddle.to_tensor(nans))
    (optimizer := pm.optimizer.Adam(parameters=[weight], compact_state=True)).step()
    own = optimizer.rule_state.whole(weight)
    assert np.isnan(
        [values(e) for e in (weight, *map(own.get, ("master", "moment1", "moment2")))]
    ).all()


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1}, pytest.param({"amsgrad": True}, marks=needs_paddle_3)]
)
@pytest.mark.parametrize("gradient_type", ["float32", "bfloat16"])
def test_the_same_bits_on_any_path_and_thread_count(kernels, options, gradient_type):
    def run(threads, cuts):
        pm.set_num_threads(threads)
        random = np.random.default_rng(0)
        starts = np.split(random.normal(size=300_007), cuts)
        weights = [parameter(None, "bfloat16", weight=each) for each in starts]
        optimizer = pm.optimizer.Adam(parameters=weights, compact_state=True, **options)
        for _ in range(3):
            for each, part in zip(
                weights, np.split(random.normal(size=300_007), cuts), strict=True
            ):
                each.main_grad = tensor(part, gradient_type)
            optimizer.step()
        return [
            b"".join(field)
            for field in zip(*(state_bits(optimizer, w) for w in weights), strict=True)
        ]

    threads, path = pm.get_num_threads(), pm.ops.get_vector_path()
    try:
        found = run(3, [*range(7, 140, 7), 1030])  # shorter than a vector, so by another loop
        pm.ops.set_vector_path("portable")
        assert found == run(1, [])
    finally:
        pm.ops.set_vector_path(path)
        pm.set_num_threads(threads)


@pytest.mark.parametrize(
    ("dtype", "widths"),
    [("bfloat16", [2, 2, 2]), ("float16", [4, 2, 2]), ("float32", [2, 2]), ("float64", [8, 8])],
)
def test_what_is_kept(device, dtype, widths):
    weight = parameter([1.0] * 5, dtype)
    (optimizer := pm.optimizer.AdamW(0.5, parameters=[weight], compact_state=True)).step()
    kept = optimizer.rule_state.of(weight).values()
    assert [each.element_size() for each in kept if each.size == 5] == widths
    assert values(weight) == pytest.approx([-0.5] * 5, rel=1e-5)


@has_lowprecision
def test_low_precision_moments_are_the_compact_ones(random):
    """Gradients of 1e-3 have squares that float16 cannot add up."""
    gradients = values(tensor(random.integers(8, 16, (30, 50)) / 2**13, "bfloat16"))

    def run(dtype, **options):
        weight = parameter(None, dtype, weight=np.zeros(50))
        optimizer = pm.optimizer.AdamW(parameters=[weight], **options)
        for each in gradients:
            weight.main_grad = tensor(each)
            optimizer.step()
        own = optimizer.rule_state.of(weight)
        return values(weight), [bits(own[name]) for name in ("moment1", "moment2")]

    expected, moments = run("float32")[0], run("bfloat16", compact_state=True)[1]
    for dtype in ("float16", "bfloat16", "float32"):
        for masters in (False, True):
            weights, own = run(dtype, use_lowprecision_moment=True, multi_precision=masters)
            assert own == moments
            assert weights.mean() == pytest.approx(expected.mean(), rel=0.03)


@pytest.mark.parametrize("is_compact", [False, True])
def test_the_moments_of_an_idle_weight_end_at_zero(kernels, is_compact):
    weight = parameter([1e-15] * 3)
    optimizer = pm.optimizer.Adam(1e-3, 0.8, 0.9, parameters=[weight], compact_state=is_compact)
    for _ in range(300):
        optimizer.step()
        set_gradient(weight, [0.0] * 3)
    own = optimizer.rule_state.of(weight)
    assert not values(own["moment1"]).any() and not values(own["moment2"]).any()


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-8, -1e-12), (1e-30, -1.0)])
def test_tiny_gradients_take_their_step(kernels, epsilon, expected):
    weight = parameter([1e-20] * 3)
    pm.optimizer.Adam(1.0, 0.5, 0.5, epsilon, parameters=[weight]).step()
    np.testing.assert_allclose(values(weight), expected, 1e-4)
