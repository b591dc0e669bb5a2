"""exact=True against math.fsum, by equality."""

import math
from fractions import Fraction

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_moe as pm
from support.programs import static_program
from support.ranks import counting_collectives, init_fleet
from support.tensors import (
    backward,
    needs_paddle_3,
    pairs,
    parameter,
    sparse_parameter,
    tensor,
    values,
)

# The exponents of each type's smallest and largest numbers.
RANGES = {"float32": (-149, 127), "bfloat16": (-133, 127), "float16": (-24, 15)}
each_dtype = pytest.mark.parametrize("dtype", RANGES)


def fsum(tensors, power=2):
    return math.fsum(np.concatenate([np.abs(values(each)).ravel() ** power for each in tensors]))


def exactly(tensors):
    return pm.ops.squared_l2_norm(tensors, exact=True).item()


def one_norm(tensors):
    clip = pm.ClipGradByGlobalNorm(math.inf, norm_type=1, exact=True)
    clip([(parameter([0]), each) for each in tensors])
    return clip.last_norm


@st.composite
def spread_values(draw, dtype):
    """Most are in a band of exponents. Some are zeros, and some lie anywhere."""
    random, (least, most) = np.random.default_rng(draw(st.integers(0, 2**32))), RANGES[dtype]
    size = draw(st.sampled_from([1, 63, 64, 300, 5000, 40_000]))
    top = draw(st.integers(least, most) | st.sampled_from([least, least + 24, most]))
    width = draw(st.sampled_from([0, 3, 17, 19, 21, 23, 38, 41, 44, 300]))
    exponents = random.integers(max(top - width, least), top + 1, size)
    strays = random.random(size) < draw(st.sampled_from([0, 0, 0.001, 0.1]))
    exponents = np.where(strays, random.integers(least, most + 1, size), exponents)
    signs = random.choice([-1, 0, 1], size, p=[0.45, 0.1, 0.45])
    found = signs * random.uniform(1, 1.99, size) * 2.0**exponents
    return found[np.argsort(np.abs(found))] if draw(st.booleans()) else found


@each_dtype
@given(data=st.data())
def test_it_is_fsum(kernels, dtype, data):
    tensors = [tensor(data.draw(spread_values(dtype)), dtype) for _ in range(2)]
    assert exactly(tensors) == fsum(tensors)
    assert one_norm(tensors) == fsum(tensors, 1)
    each = pm.ops.squared_l2_norm(tensors, per_tensor=True, exact=True)
    assert each.tolist() == [fsum([one]) for one in tensors]


@pytest.mark.parametrize("top", [-120, -100, 0, 127])
@pytest.mark.parametrize("is_odd", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_a_tie_that_only_the_smallest_value_breaks(kernels, top, is_odd, apart):
    """The squares are 1, perhaps one unit in the last place, and half of one."""
    tie = [2.0**top, is_odd * 2.0 ** (top - 26), 2.0 ** (top - 27), 2.0 ** (top - 27)]
    for smallest, units in [(0, 2 * is_odd), (2.0**-149, is_odd + 1)]:
        given = [*tie, smallest]
        tensors = [tensor([each]) for each in given] if apart else [tensor(given)]
        assert exactly(tensors) == fsum(tensors) == 4.0**top * (1 + units * 2.0**-52)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("below", [*range(16, 23), *range(37, 44)])
def test_every_bit_at_the_edges_of_the_fast_way(kernels, power, below):
    """The totals round, so a last bit shows only where it decides a tie."""
    random, measure = np.random.default_rng(below), {1: one_norm, 2: exactly}[power]
    below = below if power == 2 else 2 * below + 24
    large = np.float32(random.uniform(3.9, 4, 32_768))
    large.reshape(4, -1)[:, :16] = 1  # what the loop sees first, and sets its window by
    large[100::128] = random.uniform(1, 2, 256) * 2.0**-below
    total = Fraction(
        sum(int(each) ** power for each in large.astype(float) * 2.0**149), 2 ** (149 * power)
    )
    rest, extras = Fraction(float(total)) + Fraction(1.5 * math.ulp(total)) - total, []
    while rest:  # fills the sum up to a tie
        exponent = rest.numerator.bit_length() - rest.denominator.bit_length()
        extras.append(2.0 ** (exponent // power))
        rest -= Fraction(extras[-1]) ** power
    for last in (0, 2.0**-140):
        for short in (1, 1 - 2.0**-24):
            tensors = [tensor(large), tensor([*extras[:-1], extras[-1] * short, last])]
            assert measure(tensors) == fsum(tensors, power)


@each_dtype
def test_both_ends_of_the_range(kernels, dtype):
    least, most = RANGES[dtype]
    digits = {"float32": 24, "bfloat16": 8, "float16": 11}[dtype]
    for value in (2.0**least, (2 - 2.0 ** (1 - digits)) * 2.0**most):
        for size in (1, 70_001):
            tensors = [tensor(np.full(size, value), dtype)]
            assert exactly(tensors) == fsum(tensors) > 0


def test_any_order_cut_stride_and_thread_count(kernels, threads, random):
    whole = np.float32(random.normal(size=200_000) * 10 ** random.uniform(-8, 0, 200_000))
    expected = fsum([tensor(whole)])
    for count in (1, 3):
        threads(count)
        cuts = np.sort(random.integers(whole.size, size=9))
        assert exactly(list(map(tensor, np.split(random.permutation(whole), cuts)))) == expected
    assert exactly([tensor(np.stack([whole, whole + 1], 1))[:, 0]]) == expected


@needs_paddle_3
def test_a_broadcast_counts_every_element(kernels):
    small = tensor([0.1, 1e30, 1e-30])
    repeated = paddle.as_strided(small, [3, 5_000_001], [1, 0])
    assert exactly([repeated]) == float(sum(Fraction(x) ** 2 for x in values(small)) * 5_000_001)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("at", [0, 40_000])
def test_non_finite_values(kernels, bad, at):
    gradient = np.ones(50_000)
    gradient[at] = bad
    assert repr(exactly([tensor(gradient)])) == repr(bad)
    clip = pm.ClipGradByGlobalNorm(1.0, exact=True)
    with pytest.warns(RuntimeWarning, match="'spoiled' is not finite"):
        assert clip(pairs([parameter([1.0]), parameter(gradient, name="spoiled")])) == []
    assert (repr(clip.last_norm), clip.last_factor) == (repr(bad), 0)


def test_labels_sparse_gradients_and_the_inf_norm(random):
    dense, expert = (parameter(random.normal(size=999), is_expert=each) for each in (False, True))
    weights = [dense, expert, sparse_parameter([0, 0, 1], [1, 2, 4])]
    rows = tensor([3, 4])
    expected = {"dense": [dense.grad.clone(), rows], "expert": [expert.grad.clone()]}
    clip = pm.ClipGradByGlobalNorm(math.inf, exact=True)
    clip(pairs(weights))
    assert clip.last_norm == math.sqrt(fsum(sum(expected.values(), [])))
    assert clip.norms == {"gate": 0, "norm": 0} | {
        k: math.sqrt(fsum(v)) for k, v in expected.items()
    }
    clip = pm.ClipGradByGlobalNorm(1.0, exact=True, norm_type=math.inf)
    clip(pairs([parameter([0.1, -0.3], "float64")]))
    assert clip.last_norm == 0.3


def test_what_is_refused():
    good, wide = parameter([3.0]), parameter([4.0], "float64", name="wide")
    with pytest.raises(TypeError, match="'wide' has dtype float64"):
        pm.ClipGradByGlobalNorm(1.0, exact=True)(pairs([good, wide]))
    assert good.grad.item() == 3
    with pytest.raises(TypeError, match=r"tensors\[1\] has dtype float64"):
        exactly([good, wide])
    with pytest.raises(TypeError, match="exact must be True or False"):
        pm.ClipGradByGlobalNorm(1.0, exact="yes")


@needs_paddle_3
def test_static_programs_are_refused():
    with static_program():
        x = paddle.static.data("x", [2])
        with pytest.raises(NotImplementedError, match="static program"):
            exactly([x])
        for options in ({"exact": True}, {"adaptive": pm.adaptive.ZClip()}):
            with pytest.raises(NotImplementedError, match="neither exact nor adaptive"):
                pm.ClipGradByGlobalNorm(1.0, **options)([(x, x)])


def model_gradients():
    random = np.random.default_rng(0)
    shapes = {"dense": [700], "split": [4, 3000], "experts": [4, 4, 900]}
    spread = {k: random.normal(size=s) * 10 ** random.uniform(-9, 2, s) for k, s in shapes.items()}
    return {name: np.float32(each) for name, each in spread.items()}


def own_parts(layout):
    """Parameters with this rank's parts of those gradients, which with pp lie on two stages."""
    dense, split, experts = model_gradients().values()
    experts = np.split(np.split(experts, layout.ep)[layout.ep_rank], layout.expert_tp, 1)
    parts = [
        (dense, {}),
        (np.split(split, layout.tp)[layout.tp_rank], {"is_distributed": True}),
        (experts[layout.expert_tp_rank], {"is_expert": True, "is_distributed": True}),
    ]
    return [parameter(g, **marks) for g, marks in parts[layout.pp_rank :: layout.pp]]


def assert_one_process_bits(clip, power=2):
    dense, split, experts = map(tensor, model_gradients().values())
    root = math.sqrt if power == 2 else float
    assert clip.last_norm == root(fsum([dense, split, experts], power))
    assert clip.norms["dense"] == root(fsum([dense, split], power))
    assert clip.norms["expert"] == clip.stat["moe_grad_norm"] == root(fsum([experts], power))


CUTS = [{"tp": 4}, {"ep": 4}, {"tp": 2, "ep": 2}, {"pp": 2, "tp": 2}, {"pp": 2, "ep": 2}]


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    "degrees", [{}, *(pytest.param(each, marks=pytest.mark.ranks(4)) for each in CUTS)], ids=str
)
def test_one_bit_pattern_on_every_layout(degrees, power):
    layout = pm.Layout(**degrees)
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout, exact=True, norm_type=power, verify=True)
    clip(pairs(own_parts(layout)))
    assert_one_process_bits(clip, power)
    if degrees:
        with counting_collectives() as calls:
            clip(pairs(own_parts(layout)))
        assert calls == ["all_reduce"]


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "degrees", [{"sharding": 4}, {"ep": 2, "sharding": 4}, {"tp": 2, "sharding": 2}], ids=str
)
def test_one_bit_pattern_in_slices(degrees):
    layout, clip = pm.Layout(**degrees), pm.ClipGradByGlobalNorm(1.0, exact=True)
    weights = own_parts(layout)
    gradients = [values(each.grad) * layout.dp for each in weights]
    sgd = pm.optimizer.SGD(1.0, weights, grad_clip=clip)
    optimizer = pm.optimizer.DistributedOptimizer(sgd, layout)
    optimizer.clear_grad(set_to_zero=False)
    for weight, gradient in zip(weights, gradients, strict=True):  # zeros add without rounding
        replica = layout.expert_dp_rank if hasattr(weight, "is_expert") else layout.dp_rank
        backward(weight, gradient * (replica == 0))
    optimizer.step()
    assert_one_process_bits(clip)


@pytest.mark.ranks(4, "fleet")
def test_one_bit_pattern_under_fleet():
    layout, clip = init_fleet(mp_degree=2, pp_degree=2), pm.ClipGradByGlobalNorm(1.0, exact=True)
    clip(pairs(own_parts(layout)))
    assert_one_process_bits(clip)
