"""A load knows the model that was saved."""

import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from support.models import randomise, state_bits, tiny_gpt2
from support.tensors import bits
from support.training import SAMPLES, job


@pytest.mark.parametrize("version", SAMPLES)
def test_another_model_or_optimizer_is_refused(version):
    layout = pm.Layout()
    with pytest.raises(ValueError, match="of another model. Missing: transformer.h.1.ln_1.weight"):
        pm.load_checkpoint(SAMPLES[version], *job(layout, n_layer=2))
    with pytest.raises(ValueError, match=r"wpe.weight' has the shape \[12, 8\] .* but \[13, 8\]"):
        pm.load_checkpoint(SAMPLES[version], *job(layout, n_positions=13))
    model, _ = job(layout)
    with pytest.raises(ValueError, match="has the optimizer .*AdamW.* not .*SGD"):
        pm.load_checkpoint(SAMPLES[version], model, pm.optimizer.SGD(0.1, model.parameters()))
    assert pm.load_checkpoint(SAMPLES[version], model)["step"] == 3


@pytest.mark.parametrize("version", SAMPLES)
def test_what_no_shape_gives_away_is_refused_before_any_change(tmp_path, version):
    with pytest.raises(ValueError, match="has {'n_head': 4}, not {'n_head': 2}"):
        pm.load_checkpoint(SAMPLES[version], *job(pm.Layout(), n_head=2))
    lr, model = paddle.optimizer.lr, tiny_gpt2(seed=1)
    pm.save_checkpoint(tmp_path, tiny_gpt2(), scheduler=lr.LinearWarmup(0.1, 5, 0, 0.1))
    with pytest.raises(ValueError, match="this LinearWarmup does not match"):
        pm.load_checkpoint(
            tmp_path, model, scheduler=lr.LinearWarmup(lr.StepDecay(0.1, 2), 5, 0, 0.1)
        )
    assert state_bits(model.state_dict()) == state_bits(tiny_gpt2(seed=1).state_dict())


def experts(top_k=2, **options):
    return pm.MoELayer(4, 8, 4, top_k, **options)


class Square(nn.Layer):
    def forward(self, x):
        return x * x


def adamw(rate=0.1, kind=pm.optimizer.AdamW, **options):
    model = nn.Linear(2, 2)
    return model, kind(rate, parameters=model.parameters(), **options)


CHANGES = {
    "top_k of model was 2 and is now 1": lambda changed: [experts(1 if changed else 2)],
    "activation of model": lambda changed: [experts(activation="silu" if changed else "gelu")],
    "activation.* was 'gelu_new' and is now 'relu'": lambda changed: [
        tiny_gpt2(activation_function="relu" if changed else "gelu_new")
    ],
    "epsilon of model.transformer": lambda changed: [
        tiny_gpt2(layer_norm_epsilon=1e-5 + changed / 10)
    ],
    "was 0.0 and is now 0.5": lambda changed: [tiny_gpt2(attn_pdrop=changed / 2)],
    "class of model.1 was 'Tanh' and is now 'ReLU'": lambda changed: [
        nn.Sequential(nn.Linear(2, 2), nn.ReLU() if changed else nn.Tanh())
    ],
    "class of model.1 was 'Tanh' and is now 'Square'": lambda changed: [
        nn.Sequential(nn.Linear(2, 2), Square() if changed else nn.Tanh())
    ],
    "model.1 was a Tanh and is gone": lambda changed: [
        nn.Sequential(*[nn.Linear(2, 2), nn.Tanh()][: 2 - changed])
    ],
    "kernel_size of model.1": lambda changed: [
        nn.Sequential(nn.Linear(2, 2), nn.MaxPool2D(2 + changed))
    ],
    "weight_decay of .* was 0.1 and is now 1.1": lambda changed: adamw(
        kind=paddle.optimizer.Adagrad, weight_decay=0.1 + changed
    ),
    "stride of model": lambda changed: [nn.Conv1D(1, 1, 2, stride=1 + changed)],
    "beta2 of optimizer of weight and 1 more": lambda changed: adamw(beta2=0.9 - changed / 2),
    "weight_decay of optimizer": lambda changed: adamw(weight_decay=changed / 2),
    "T_max of scheduler was 10 and is now 11": lambda changed: adamw(
        paddle.optimizer.lr.CosineAnnealingDecay(0.1, 10 + changed)
    ),
}


@pytest.mark.parametrize(("message", "make"), CHANGES.items(), ids=list(CHANGES))
def test_a_setting_that_may_be_changed_on_purpose_warns_and_loads(tmp_path, message, make):
    saved, changed = make(False), make(True)
    pm.save_checkpoint(tmp_path, *saved)
    pm.load_checkpoint(tmp_path, *make(False))
    before = state_bits(randomise(changed[0], 5).state_dict())
    with pytest.raises(UserWarning, match=message):  # as the tests' filter makes it an error
        pm.load_checkpoint(tmp_path, *changed)
    assert state_bits(changed[0].state_dict()) == before
    with pytest.warns(UserWarning, match=message):
        pm.load_checkpoint(tmp_path, *changed)
    assert state_bits(changed[0].state_dict()) == state_bits(saved[0].state_dict())


def pair(tied, seed=0):
    model = randomise(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), seed)
    if tied:
        model[1].weight = model[0].weight
    return model


def test_untied_weights_load_into_a_tied_model_only_if_they_are_equal(tmp_path):
    untied, tied = pair(False), pair(True, seed=1)
    pm.save_checkpoint(tmp_path, untied)
    with pytest.raises(ValueError, match="'0.weight' and '1.weight' are tied in the model"):
        pm.load_checkpoint(tmp_path, tied)
    assert state_bits(tied.state_dict()) == state_bits(pair(True, seed=1).state_dict())
    untied[1].weight.set_value(untied[0].weight)
    pm.save_checkpoint(tmp_path, untied)
    pm.load_checkpoint(tmp_path, tied)
    assert bits(tied[1].weight) == bits(untied[0].weight)


def test_tied_weights_can_be_untied(tmp_path):
    untied = pair(False, seed=1)
    pm.save_checkpoint(tmp_path, pair(True))
    with pytest.warns(UserWarning, match="0.weight and 1.weight were tied"):
        pm.load_checkpoint(tmp_path, untied)
    assert bits(untied[0].weight) == bits(untied[1].weight) == bits(pair(True)[0].weight)


def test_another_dtype_is_refused(tmp_path):
    pm.save_checkpoint(tmp_path, nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'weight' is float32 in .* but bfloat16 in the model"):
        pm.load_checkpoint(tmp_path, nn.Linear(2, 2).to(dtype="bfloat16"))


def test_a_layer_that_rewrites_its_arguments_in_forward_is_no_alarm(tmp_path):
    used, fresh = nn.BatchNorm1D(4), nn.BatchNorm1D(4)
    used(paddle.rand([3, 4, 2]))
    pm.save_checkpoint(tmp_path, used)
    pm.load_checkpoint(tmp_path, fresh)
    assert state_bits(fresh.state_dict()) == state_bits(used.state_dict())
