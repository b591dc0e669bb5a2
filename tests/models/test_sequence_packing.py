"""Documents that share a row know nothing of each other."""

from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_moe.models.batches import TokenBatch
from support.decoders import FAMILIES, padded_batch, tiny_decoder
from support.models import ids, tiny_gpt2
from support.packing import micro_batch, packed
from support.tensors import values

WAYS = {
    "positions": {"position_ids": [[0, 1, 2, 3, 0, 1, 2]]},
    "mask": {"attention_mask": [[1, 1, 1, 1, 2, 2, 2]]},
    "float mask": {"attention_mask": [[2.0, 2, 2, 2, 1, 1, 1]]},
    "both": {"attention_mask": [[1] * 7], "position_ids": [[0, 1, 2, 3, 0, 1, 2]]},
}


def tiny(family, **changes):
    return tiny_gpt2(experts=2, **changes) if family == "gpt2" else tiny_decoder(family, **changes)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_each_document_is_as_if_alone(family, way):
    model, row = tiny(family), ids(batch=2)[:, :7]
    given = {
        name: paddle.to_tensor(each * (1 + ("mask" in name))) for name, each in WAYS[way].items()
    }
    output = model(row, labels=row, **given)
    first, second = (model(each, labels=each) for each in (row[:, :4], row[:, 4:]))
    alone = np.concatenate([values(first.logits), values(second.logits)], 1)
    np.testing.assert_allclose(values(output.logits), alone, atol=1e-5)
    assert output.tokens == 10
    assert output.loss.item() == pytest.approx((3 * first.loss + 2 * second.loss).item() / 5)


def test_gpt2_takes_a_row_that_is_longer_than_its_positions():
    model, row = tiny_gpt2(), ids().reshape([1, -1])
    numbers = paddle.arange(36).unsqueeze(0) // 9 + 1
    expected = values(model(ids()).logits).reshape(1, 36, -1)
    np.testing.assert_allclose(values(model(row, numbers).logits), expected, atol=1e-5)
    with pytest.raises(ValueError, match="n_positions=12"):
        model(row, numbers // 3 + 1)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=1, max_size=9))
def test_who_sees_and_predicts_whom(tokens):
    documents, last = [], None
    for number, position in tokens:
        is_new = bool(number and last and (number != last[0] or position <= last[1]))
        documents.append(sum(documents[-1:]) + is_new)
        last = (number, position) if number else last
    mask, positions = (paddle.to_tensor([list(each)]) for each in zip(*tokens, strict=True))
    batch, places = TokenBatch(positions, mask, positions, positions), range(len(tokens))
    sees = (values(batch.bias())[0, 0] == 0) & batch.sees_any.numpy().T
    assert sees.tolist() == [
        [k <= q and documents[k] == documents[q] and tokens[k][0] > 0 for k in places]
        for q in places
    ]
    assert (batch.targets.numpy()[0, :-1] >= 0).tolist() == (np.diff(documents) == 0).tolist()
    assert (values(batch.bias()) == 0).any(-1).all()


@pytest.mark.fake_gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("granitemoe", {"head_dim": 8}), ("gpt2", {"n_head": 2})],
)
def test_a_half_type_goes_through_flashmask_with_no_dense_mask(family, changes):
    for batch in (packed(micro_batch(0, 9)), padded_batch()):
        wide, half = tiny(family, **changes), tiny(family, **changes).to(dtype="float16")
        expected = wide(**batch)
        with mock.patch.object(TokenBatch, "bias", side_effect=AssertionError("a dense mask")):
            output = half(**batch)
        for each in (output, expected):
            each.loss.backward()
        np.testing.assert_allclose(values(output.logits), values(expected.logits), atol=0.03)
        ours, theirs = (values(each.parameters()[0].grad) for each in (half, wide))
        assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


@pytest.mark.fake_gpu
def test_heads_that_flashmask_does_not_take_get_the_dense_mask():
    batch = packed(micro_batch(0, 9))
    wide, half = tiny("qwen3"), tiny("qwen3").to(dtype="float16")
    np.testing.assert_allclose(
        values(half(**batch).logits), values(wide(**batch).logits), atol=0.03
    )
