import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_moe as pm
from paddle_moe import ops
from paddle_moe._paddle.runtime import run_custom_op
from support.tensors import DTYPES, assert_scaled, bits, norm_of, tensor, values

CHUNK = 32768
EXPONENTS = {
    "float16": (-24, 13),
    "bfloat16": (-133, 124),
    "float32": (-149, 124),
    "float64": (-300, 300),
}


@st.composite
def tensor_lists(draw):
    """Lists of (values, dtype), with sizes around every boundary that the loops have."""
    near = st.builds(
        int.__add__, st.sampled_from([16, 64, 256, 4096, CHUNK, 2 * CHUNK]), st.integers(-2, 2)
    )
    random = np.random.default_rng(draw(st.integers(0, 99)))
    made = []
    for dtype in draw(st.lists(st.sampled_from(DTYPES), max_size=5)):
        size = draw(st.integers(0, 700) | near)
        made.append((random.normal(size=size) * 2.0 ** draw(st.integers(*EXPONENTS[dtype])), dtype))
    return made


@given(tensor_lists())
def test_norms_match_float64(kernels, arrays):
    tensors = [tensor(*each) for each in arrays]
    expected = [np.sum(values(each) ** 2) for each in tensors]
    total, each_one = ops.squared_l2_norm(tensors), ops.squared_l2_norm(tensors, per_tensor=True)
    assert (total.dtype, total.shape, each_one.shape) == (paddle.float64, [], [len(tensors)])
    assert values(total) == pytest.approx(sum(expected), rel=1e-6, abs=0)
    for got, want, (_, dtype) in zip(values(each_one), expected, arrays, strict=True):
        assert got == pytest.approx(want, rel=1e-12 if dtype == "float64" else 1e-6, abs=0)


@given(tensor_lists(), st.sampled_from([0.0, 1e-3, 0.3, 0.999, 1.001, 7.0]))
def test_clip_matches_float64(kernels, arrays, share):
    tensors = [tensor(*each) for each in arrays]
    before = [values(each) for each in tensors]
    norm = norm_of(before)
    assert values(ops.clip_by_global_norm_(tensors, share * norm)) == pytest.approx(
        norm, rel=1e-6, abs=0
    )
    for each, original, (_, dtype) in zip(tensors, before, arrays, strict=True):
        if share > 1:
            np.testing.assert_array_equal(values(each), original)
        else:
            assert_scaled(each, original, share, dtype, factor_error=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("factor", [0.7, -3.0, 2.0**-9])
def test_every_half_value_is_rounded_to_nearest(kernels, dtype, factor):
    every = np.arange(65536, dtype=np.uint16)
    scaled = paddle.to_tensor(every.view(np.float16) if dtype == "float16" else every)
    with np.errstate(all="ignore"):
        product = values(scaled).astype(np.float32) * np.float32(factor)
        ops.scale_([scaled], factor)
        np.testing.assert_array_equal(values(scaled), values(tensor(product, dtype)))


@pytest.mark.parametrize(
    ("gradient", "dtype", "norm", "limit"),
    [
        ([300, 400], "float16", 500, 1),
        ([3e20, 4e20], "float32", 5e20, 1),
        ([3e-25, 4e-25], "float32", 5e-25, 1e-25),
        ([2.4e38, 3.2e38], "float32", 4e38, 1e-10),
        ([3 * 2.0**100, 4 * 2.0**100], "bfloat16", 5 * 2.0**100, 1),
    ],
)
def test_squares_out_of_range_still_clip(kernels, gradient, dtype, norm, limit):
    x = tensor(gradient, dtype)
    assert values(ops.clip_by_global_norm_([x], limit)) == pytest.approx(norm, rel=1e-6, abs=0)
    assert_scaled(x, [0.6, 0.8], limit, dtype, factor_error=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_constant_tensor_loses_nothing(kernels, dtype):
    x = tensor(np.full(5_000_011, 1.1), dtype)
    expected = 5_000_011 * values(x)[0] ** 2
    tolerance = 1e-12 if dtype == "float64" else 1e-6
    assert values(ops.squared_l2_norm([x])) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("gradient", [[0, 0], [3, np.inf], [3, np.nan], [-np.inf] + [1] * 999])
@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_and_non_finite_tensors_are_left_alone(kernels, gradient, dtype):
    x = tensor(gradient, dtype)
    before = bits(x)
    np.testing.assert_equal(values(ops.clip_by_global_norm_([x], 0)), norm_of([gradient]))
    assert bits(x) == before


@pytest.mark.parametrize("position", [0, 1, 2])
def test_empty_and_0d_tensors(device, position):
    tensors = [tensor([3.0], "float16"), tensor(4.0, "float64")]
    tensors.insert(position, tensor(np.zeros((0, 3))))
    assert values(ops.clip_by_global_norm_(tensors, 2.5)) == 5
    assert [values(each).tolist() for each in tensors if 0 not in each.shape] == [[1.5], 2.0]


def test_an_empty_list(device):
    assert values(ops.squared_l2_norm([])) == values(ops.clip_by_global_norm_([], 1)) == 0
    assert ops.squared_l2_norm([], per_tensor=True).shape == [0]


VIEWS = {
    "unaligned": lambda x: x[1:],  # by 257 elements
    "column": lambda x: x[:, 0],
    "block": lambda x: x[3:290, 5:200],
    "every other": lambda x: x[::2, 1::3],
    "transposed": lambda x: x.transpose([1, 0]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_view_is_clipped_in_place_and_nothing_else_is(kernels, random, view, dtype):
    whole = tensor(random.integers(-60, 60, (301, 257)), dtype)
    expected = values(whole)
    norm = values(ops.squared_l2_norm([view(whole)]))
    assert norm == pytest.approx(
        np.sum(view(expected) ** 2), rel=1e-12 if dtype == "float64" else 1e-6
    )
    ops.scale_([view(whole)], 0.5)
    view(expected)[...] *= 0.5
    np.testing.assert_array_equal(values(whole), expected)


def test_known_views(device):
    line, matrix = tensor([9, 1, 1, 1, 1]), tensor([[3, 9], [4, 9]])
    assert values(ops.clip_by_global_norm_([line[1:]], 1)) == 2
    assert values(ops.clip_by_global_norm_([matrix[:, 0]], 2.5)) == 5
    assert values(line).tolist() == [9, 0.5, 0.5, 0.5, 0.5]
    assert values(matrix).tolist() == [[1.5, 9], [2, 9]]


def test_a_broadcast_counts_each_time_but_is_scaled_once(device):
    x = tensor([3, 4])
    assert values(ops.clip_by_global_norm_([paddle.as_strided(x, [4, 2], [0, 1])], 5)) == 10
    assert values(x).tolist() == [1.5, 2]


def test_a_repeated_tensor_counts_once_and_is_scaled_once(device):
    x = tensor([[3, 4]])
    repeated = [x, x, x.detach(), x.transpose([1, 0])]
    assert values(ops.squared_l2_norm(repeated, per_tensor=True)).tolist() == [25] * 4
    assert values(ops.clip_by_global_norm_(repeated, 2.5)) == 5
    assert values(x).tolist() == [[1.5, 2]]


def test_columns_of_one_matrix_do_not_overlap(device):
    x = tensor([[1, 2, 9], [2, 4, 9]])
    assert values(ops.clip_by_global_norm_([x[:, 0], x[:, 1]], 2.5)) == 5
    assert values(x).tolist() == [[0.5, 1, 9], [1, 2, 9]]


@pytest.mark.parametrize(
    "overlapping",
    [
        lambda x: [x, x[1:]],
        lambda x: [x[0], x[:, 1]],
        lambda x: [paddle.as_strided(x, [2, 2], [1, 1])],
    ],
)
def test_tensors_that_share_some_elements_are_refused(overlapping):
    x = tensor([[1, 2], [3, 4]])
    with pytest.raises(ValueError, match=r"tensors\[0\] shares some of its elements"):
        ops.scale_(overlapping(x), 2)
    assert values(x).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_factor_may_be_a_tensor(device, dtype):
    x = tensor([3, 4])
    ops.scale_([x], tensor([0.5], dtype))
    assert values(x).tolist() == [1.5, 2]


def test_bits_do_not_depend_on_threads_alignment_or_vector_path(random, threads):
    arrays = [(random.normal(size=size), dtype) for size in (77, 300_001) for dtype in DTYPES]
    results = set()
    for path in reversed(ops.vector_paths()):  # so that the default is set last
        ops.set_vector_path(path)
        for count in (1, 2, 7):
            threads(count)
            tensors = [
                tensor(np.r_[np.zeros(count), array], dtype)[count:] for array, dtype in arrays
            ]
            norm = ops.clip_by_global_norm_(tensors, 1)
            results.add((bits(norm), *map(bits, tensors)))
    assert len(results) == 1


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    array = np.zeros(2**31 + 1, np.float16)
    array[[0, -1]] = 3, 4
    x = paddle.to_tensor(array)
    del array
    assert values(ops.clip_by_global_norm_([x], 2.5)) == 5
    assert x.numpy()[[0, -1]].tolist() == [1.5, 2]


def test_autograd_notices_the_write():
    x = paddle.to_tensor([2.0], stop_gradient=False)
    y = x * 3
    loss = (y * y).sum()
    ops.scale_([y], 0.5)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def freed():
    x = tensor([1.0])
    x._clear_data()
    return x


@pytest.mark.parametrize(
    ("other", "limit", "error", "message"),
    [
        (lambda: paddle.to_tensor([1]), 1, TypeError, r"tensors\[1\] has dtype int64"),
        (lambda: np.ones(2), 1, TypeError, r"tensors\[1\] must be a paddle.Tensor, not numpy"),
        (freed, 1, ValueError, r"tensors\[1\] has no storage"),
        (lambda: tensor([[1.0]]).to_sparse_coo(2), 1, TypeError, "not a dense tensor"),
        (lambda: tensor([1.0]), -1, ValueError, "max_norm is -1.0"),
        (lambda: tensor([1.0]), np.nan, ValueError, "max_norm is nan"),
        (lambda: tensor([1.0]), None, TypeError, "max_norm must be a number"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(other, limit, error, message):
    x = tensor([3, 4])
    with pytest.raises(error, match=message):
        ops.clip_by_global_norm_([x, other()], limit)
    assert values(x).tolist() == [3, 4]


def test_registered_ops_give_the_same_bits(device, random):
    arrays = [(random.normal(size=1000), dtype) for dtype in DTYPES]
    eager, registered = ([tensor(*each) for each in arrays] for _ in range(2))
    assert bits(ops.norm_power_in_program(registered, ops.Order.L2)) == bits(
        ops.squared_l2_norm(eager)
    )
    ops.scale_(eager, 0.3)
    ops.scale_in_program(registered, tensor(0.3, "float64"))
    norm = run_custom_op("paddle_moe_clip_by_global_norm", registered, ops._bits(0.1))[-1]
    assert bits(norm) == bits(ops.clip_by_global_norm_(eager, 0.1))
    assert list(map(bits, registered)) == list(map(bits, eager))


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_bad_thread_counts(count):
    with pytest.raises((TypeError, ValueError), match="number of threads"):
        pm.set_num_threads(count)
