import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_moe as pm
from support.tensors import bits


@pytest.mark.parametrize(("size", "widths"), [(224, [96, 64, 64]), (11008, [3680, 3680, 3648])])
def test_earlier_ranks_take_the_remainder(size, widths):
    assert [pm.sharded_intermediate_dim(size, 3, rank) for rank in range(3)] == widths


@pytest.mark.parametrize(
    ("gate_layout", "fused"), [("concat", [1, 2, 3, 4]), ("interleaved", [1, 3, 2, 4])]
)
def test_gate_and_up_stay_paired(gate_layout, fused):
    options = {"gated": True, "granularity": 1, "gate_layout": gate_layout}
    shards = [pm.shard_mlp_1_param(np.array(fused), rank, 2, **options) for rank in range(2)]
    assert [shard.tolist() for shard in shards] == [[1, 3], [2, 4]]


@given(
    st.integers(1, 4),
    st.integers(0, 3),
    st.sampled_from([1, 2, 32]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["in_out", "out_in"]),
    st.sampled_from(["concat", "interleaved"]),
)
def test_shards_compute_the_whole_mlp_and_merge_back(
    count, extra, granularity, gated, is_moe, layout, gates
):
    random, experts, inner = np.random.default_rng(0), (2,) * is_moe, (count + extra) * granularity
    x = random.normal(size=(*experts, 5, 3))

    def turned(weight):
        return weight if layout == "in_out" else weight.swapaxes(-1, -2)

    def mlp(w1, b1, w2, b2):
        y = x @ turned(w1) + b1[..., None, :]
        gate, up = (
            (np.split(y, 2, -1) if gates == "concat" else (y[..., ::2], y[..., 1::2]))
            if gated
            else (y, 1)
        )
        return (np.tanh(gate) * up) @ turned(w2) + (0 if b2 is None else b2[..., None, :])

    wide = inner * (1 + gated)
    w1, b1, w2, b2 = (
        random.normal(size=(*experts, *s)) for s in [(3, wide), (wide,), (inner, 3), (3,)]
    )
    whole = [turned(w1), b1, turned(w2), b2]
    second = {"is_moe": is_moe, "weight_layout": layout}
    first = {"gated": gated, "gate_layout": gates, **second}
    shards = [
        [
            pm.shard_mlp_1_param(each, rank, count, granularity=granularity, **first)
            for each in whole[:2]
        ]
        + [
            pm.shard_mlp_2_param(each, rank, count, granularity=granularity, **second)
            for each in whole[2:]
        ]
        for rank in range(count)
    ]
    np.testing.assert_allclose(sum(mlp(*own) for own in shards), mlp(*whole), atol=1e-10)
    for index, pieces in enumerate(zip(*shards, strict=True)):
        merged = (
            pm.merge_mlp_1_param(pieces, **first)
            if index < 2
            else pm.merge_mlp_2_param(pieces, **second)
        )
        np.testing.assert_array_equal(merged, whole[index])
        assert pieces[0].flags.c_contiguous and not np.shares_memory(pieces[0], whole[index])


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float16",
        "float64",
        "int8",
        "uint8",
        "int64",
        "bool",
        "complex64",
        "float8_e4m3fn",
    ],
)
def test_paddle_tensors_of_any_dtype(random, dtype):
    if not hasattr(paddle, dtype):
        pytest.skip(f"this Paddle has no {dtype}")
    whole = paddle.to_tensor(random.integers(3, size=(3, 128)), "float32").astype(dtype)
    shards = [pm.shard_mlp_1_param(whole, rank, 2, gated=True) for rank in range(2)]
    assert (shards[0].dtype, shards[0].shape, shards[0].is_contiguous()) == (
        whole.dtype,
        [3, 64],
        True,
    )
    assert not shards[0]._is_shared_buffer_with(whole)
    assert bits(pm.merge_mlp_1_param(shards, gated=True)) == bits(whole)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pm.sharded_intermediate_dim(64, 2, 2), "shard_rank is 2.* Use 0 to 1"),
        (lambda: pm.sharded_intermediate_dim(64, 2, -1), "shard_rank is -1"),
        (lambda: pm.sharded_intermediate_dim(100, 2, 0), "100 is not a multiple .* granularity=4"),
        (lambda: pm.sharded_intermediate_dim(64, 3, 0), "some of 3 shards empty.* granularity=16"),
        (lambda: pm.shard_mlp_1_param(np.ones(65), 0, 2, gated=True), "65 does not hold 2 equal"),
        (
            lambda: pm.shard_mlp_1_param(np.ones((2, 4, 64)), 0, 2),
            r"\[2, 4, 64\] does not fit is_moe=False",
        ),
        (lambda: pm.shard_mlp_2_param(np.ones(64), 0, 2, is_moe=True), "does not fit is_moe=True"),
        (lambda: pm.shard_mlp_2_param(np.ones(64), 2, 2), "shard_rank is 2"),
        (
            lambda: pm.shard_mlp_2_param(np.ones(64), 0, 2, weight_layout="io"),
            "weight_layout is 'io'",
        ),
        (
            lambda: pm.merge_mlp_1_param([np.ones((2, 4)), np.ones((3, 4))]),
            r"shards\[1\] is float64 \[3, 4\]",
        ),
        (lambda: pm.merge_mlp_2_param([np.ones(2), np.ones(2)]), "Only rank 0"),
    ],
)
def test_errors_give_the_numbers_and_the_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()
