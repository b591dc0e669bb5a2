import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe.models import GPT2Config, GPT2LMHeadModel
from support.tensors import bits, norm_of, values

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TINY = {"vocab_size": 31, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 4, **NO_DROPOUT}


def randomise(model, seed=0):
    """Biases and norms too, which start at 0 and 1 and would hide mistakes."""
    random = np.random.default_rng(seed)
    for each in model.parameters():
        each.set_value(paddle.to_tensor(random.normal(0, 0.3, each.shape)).astype(each.dtype))
    return model


def tiny_gpt2(seed=0, experts=0, **changes):
    model = GPT2LMHeadModel(GPT2Config(**TINY | changes))
    return randomise(pm.upcycle(model, experts, 2) if experts else model, seed)


def ids(seed=0, batch=4):
    return paddle.to_tensor(np.random.default_rng(seed).integers(31, size=(batch, 9)))


def own_slice(batch, layout):
    return paddle.split(batch, layout.dp)[layout.dp_rank]


def state_bits(state):
    return {name: (list(each.shape), bits(each)) for name, each in state.items()}


def whole_gradients(model, layout):
    """After sync_gradients. It overwrites the weights."""
    for each in model.parameters():
        each.set_value(each.grad)
    return pm.gather_state_dict(model, layout)


def assert_close(state, expected, tolerance=1e-5):
    assert state.keys() == expected.keys()
    for name in state:
        np.testing.assert_allclose(
            values(state[name]), values(expected[name]), tolerance, tolerance, err_msg=name
        )


def one_process_norm(experts):
    model = tiny_gpt2(experts=experts)
    model(ids(), labels=ids()).loss.backward()
    return norm_of([values(each.grad) for each in model.parameters()])


def run_backward(model, layout, parts=1, after_each=lambda: None):
    for batch in paddle.split(own_slice(ids(), layout), parts):
        (model(batch, labels=batch).loss / parts).backward()
        after_each()


def linears_around_experts(layout):
    linears = [paddle.nn.Linear(32, 32) for _ in range(3)]
    model = randomise(paddle.nn.LayerList([linears[0], pm.MoELayer(32, 8, 2), *linears[1:]]))
    pm.shard_model(model[1], layout)
    return model
