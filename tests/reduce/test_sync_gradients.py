import numpy as np
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.reduce import buckets
from support.ranks import counting_collectives, on_every_rank
from support.tensors import bits, parameter, set_gradient, sparse_parameter, tensor, values

two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)


def synced(layout, by_rank, dtype="float32", **marks):
    own = by_rank[dist.get_rank()]
    weight = parameter(None if own is None else [own], dtype, weight=[0], **marks)
    before = weight.grad is not None and weight.grad.data_ptr()
    pm.sync_gradients([weight], layout)
    assert not before or weight.grad.data_ptr() == before
    return None if weight.grad is None else values(weight.grad).item()


@two
def test_an_experts_gradient_does_not_depend_on_ep():
    assert synced(pm.Layout(), [2, 4], is_expert=True) == 3
    # With ep=2, both batches' tokens have reached the one rank that holds the expert.
    assert synced(pm.Layout(ep=2), [2 + 4, 0], is_expert=True) == [3, 0][dist.get_rank()]


@two
def test_sequence_parallel_copies_are_summed():
    assert synced(pm.Layout(tp=2), [1, 3], is_norm=True, sequence_parallel=True) == 4


@four
def test_each_kind_on_tp_2_and_dp_2():
    layout, gradients, rank = pm.Layout(tp=2, ep=2, expert_tp=1), [1, 2, 5, 8], dist.get_rank()
    assert synced(layout, gradients, is_distributed=True) == [3, 5][rank % 2]
    for mark in ("is_gate", "is_norm"):
        with pytest.raises(ValueError, match="differs between the tensor-parallel ranks"):
            synced(layout, gradients, **{mark: True})
    assert synced(layout, gradients, sequence_parallel=True) == 8
    assert synced(layout, gradients, is_expert=True) == [3, 5][rank % 2]
    layout = pm.Layout(tp=2, ep=2)
    assert (
        synced(layout, gradients, is_expert=True, sequence_parallel=True) == [1.5, 6.5][rank // 2]
    )


@two
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_missing_gradients_and_half_types(dtype):
    layout = pm.Layout()
    assert synced(layout, [None, 3], dtype) == 1.5
    assert synced(layout, [None, None], dtype) is None
    assert synced(layout, [40960, 49152], dtype) == 45056  # the sum is past float16


@two
def test_main_grad():
    weight = parameter(
        dtype="bfloat16", weight=[0], main_grad=[None, tensor([1.001])][dist.get_rank()]
    )
    pm.sync_gradients([weight], pm.Layout())
    assert weight.grad is None and values(weight.main_grad) == pytest.approx([0.5005])


@four
def test_tied_weights_are_summed_across_stages():
    rank = dist.get_rank()
    assert synced(pm.Layout(pp=2), [1, 3, 10, 30], is_firstly_shared=rank < 2) == 22
    tied = parameter([rank + 1], is_firstly_shared=rank == 0)
    others = [parameter(np.ones(rank + 1))]
    pm.sync_gradients(others + [tied] * (rank in (0, 3)), pm.Layout(pp=4))
    assert tied.grad.item() == [5, 2, 3, 5][rank]
    with pytest.raises(ValueError, match="0 replicas with is_firstly_shared=True"):
        synced(pm.Layout(pp=2), [1] * 4, is_firstly_shared=False)


@two
def test_gradients_travel_in_buckets(monkeypatch):
    layout = pm.Layout()
    monkeypatch.setattr(buckets, "ELEMENTS", 100)

    def collectives(count):
        weights = [parameter(np.full((2, 5), index + dist.get_rank())) for index in range(count)]
        with counting_collectives() as calls:
            pm.sync_gradients(weights, layout)
        assert [values(each.grad).mean() for each in weights] == [i + 0.5 for i in range(count)]
        return len(calls)

    assert collectives(1) == collectives(10) == collectives(35) - 3


@two
def test_a_refusal_reaches_every_rank_and_changes_nothing():
    rank, layout = dist.get_rank(), pm.Layout()
    good = parameter([rank])
    with pytest.raises(ValueError, match="Ranks 0 and 1 should hold replicas of the same"):
        pm.sync_gradients([good, parameter(np.ones(rank + 1), is_expert=True)], layout)
    with pytest.raises(TypeError, match="is sparse"):
        pm.sync_gradients([good, sparse_parameter([0], [1]) if rank else parameter([1])], layout)
    assert good.grad.item() == rank


@four
@pytest.mark.parametrize("degrees", [{}, {"tp": 2}, {"ep": 2}], ids=str)
def test_large_and_strided_gradients_against_numpy(monkeypatch, random, degrees):
    monkeypatch.setattr(buckets, "ELEMENTS", 400)
    layout, shapes = pm.Layout(**degrees), [(), (7, 3), (31, 29), (0, 2), (101,), (5, 9)]
    gradients = [random.normal(size=(layout.dp, *shape)) for shape in shapes]
    weights = [parameter(each[layout.dp_rank]) for each in gradients]
    strided = tensor(gradients[-1][layout.dp_rank].T).transpose([1, 0])
    weights[-1].main_grad = strided
    pm.sync_gradients(weights, layout)
    for weight, gradient in zip(weights[:-1], gradients, strict=False):
        np.testing.assert_allclose(values(weight.grad), gradient.mean(0), atol=1e-6)
    np.testing.assert_allclose(values(strided), gradients[-1].mean(0), atol=1e-6)
    assert len(set(on_every_rank(bits(weights[2].grad)))) == 1 and weights[-1].main_grad is strided


@two
def test_a_change_on_one_rank_makes_a_new_plan_on_all():
    layout, rank = pm.Layout(ep=2), dist.get_rank()
    weights = [parameter(weight=[0]) for _ in range(2)]

    def synced():
        for each in weights:
            set_gradient(each, [2 + 2 * rank], dtype_name(each))
        with counting_collectives() as calls:
            pm.sync_gradients(weights, layout)
        return [each.grad.item() for each in weights], len(calls)

    assert synced()[1] > 2 and synced() == ([3, 3], 2)
    weights[0].note = "no mark"
    assert synced() == ([3, 3], 2)
    if rank == 1:
        weights[0] = parameter(None, "float64", weight=[0])
    assert all(synced()[0] == [3, 3] for _ in range(3)) and synced() == ([3, 3], 3)
    weights[1].is_expert = True
    assert synced()[0] == [3, 1 + rank]
    weights[0].stop_gradient = rank == 0
    with pytest.raises(ValueError, match="should hold replicas of the same"):
        synced()
