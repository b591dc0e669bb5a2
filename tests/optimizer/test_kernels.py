"""The update kernels against NumPy in float64, on every vector path and on a GPU."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support.tensors import (
    DTYPES,
    ROUNDING,
    bits,
    needs_paddle_3,
    norm_of,
    parameter,
    set_gradient,
    tensor,
    values,
    with_state,
)


def state_bits(optimizer, parameters):
    state = [each for p in parameters for each in optimizer.rule_state.of(p).values()]
    return [bits(each) for each in (*parameters, *state)]


def reference(kind, weight, gradients, rate, decay, amsgrad):
    first = second = largest = 0
    for step, gradient in enumerate(gradients, 1):
        gradient = gradient + (0 if kind == "AdamW" else decay * weight)
        if kind == "SGD":
            weight = weight - rate * gradient
            continue
        first, second = 0.75 * first + 0.25 * gradient, 0.875 * second + 0.125 * gradient**2
        largest = np.maximum(largest, second) if amsgrad else second
        change = first / (1 - 0.75**step) / (np.sqrt(largest / (1 - 0.875**step)) + 1e-3)
        weight = weight * (1 - rate * decay * (kind == "AdamW")) - rate * change
    return weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize(
    "kind", ["SGD", "Adam", "AdamW", pytest.param("amsgrad", marks=needs_paddle_3)]
)
def test_updates_match_float64(kernels, random, kind, dtype, main_grad):
    options = {} if kind == "SGD" else {"beta1": 0.75, "beta2": 0.875, "epsilon": 1e-3}
    if amsgrad := kind == "amsgrad":
        kind, options["amsgrad"] = "AdamW", True
    parameters = [parameter(None, dtype, weight=random.normal(size=n)) for n in (1, 0, 23, 70_003)]
    start = [values(each) for each in parameters]
    clip = pm.ClipGradByGlobalNorm(30)
    optimizer = with_state(
        kind,
        parameters,
        learning_rate=0.01,
        weight_decay=0.1,
        grad_clip=clip,
        multi_precision=True,
        **options,
    )
    clipped = []
    gradient_type = "float32" if main_grad and dtype != "float64" else dtype
    for step in range(10):
        gradients = [
            tensor(random.normal(size=each.shape) / (1 + 4 * step), gradient_type)
            for each in parameters
        ]
        for each, gradient in zip(parameters, gradients, strict=True):
            if main_grad:
                each.main_grad = gradient
            elif gradient.size:
                each._copy_gradient_from(gradient)
        optimizer.step()
        factor = 30 / max(30, norm_of(map(values, gradients)))
        clipped.append([values(each) * factor for each in gradients])
    tolerance = 1e-12 if dtype == "float64" else 2e-6
    for index, each in enumerate(parameters):
        expected = reference(
            kind, start[index], [step[index] for step in clipped], 0.01, 0.1, amsgrad
        )
        master = optimizer.rule_state.of(each).get("master")
        np.testing.assert_allclose(
            values(each if master is None else master), expected, tolerance, tolerance
        )
        assert master is None or bits(each) == bits(tensor(values(master), dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("low_precision_moments", [False, True])
def test_half_weights_without_masters(kernels, dtype, low_precision_moments):
    options = {"use_lowprecision_moment": True} if low_precision_moments else {}
    if not set(options) <= set(paddle.optimizer.AdamW.__init__.__code__.co_varnames):
        pytest.skip("this Paddle has no use_lowprecision_moment")
    weight = parameter([2.0] * 19, dtype, weight=[1.0] * 19)
    with_state("AdamW", [weight], learning_rate=0.125, weight_decay=0.5, **options).step()
    assert values(weight) == pytest.approx([0.8125] * 19, rel=ROUNDING[dtype])


def test_lr_ratio(device):
    parameters = [parameter([1.0], weight=[1.0], name=name) for name in "ab"]
    ratios = {"a": 1.0, "b": 0.25}
    with_state(
        "AdamW", parameters, learning_rate=0.1, weight_decay=1.0, lr_ratio=lambda p: ratios[p.name]
    ).step()
    assert [values(each)[0] for each in parameters] == pytest.approx([0.8, 0.95])


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_a_non_finite_step_leaves_everything_with_the_bias_correction(device, kind):
    parameters = [parameter([3.0], weight=[1]), parameter([4.0], "bfloat16", weight=[1], name="w")]
    clip = pm.ClipGradByGlobalNorm(1)
    optimizer = with_state(kind, parameters, grad_clip=clip, multi_precision=True)
    optimizer.step()
    before = state_bits(optimizer, parameters)
    set_gradient(parameters[1], [np.nan], "bfloat16")
    with pytest.warns(RuntimeWarning, match="'w' is not finite"):
        optimizer.step()
        assert clip.skipped_steps == 1
    assert state_bits(optimizer, parameters) == before


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("found_inf", [False, True])
def test_the_skip_flag_of_a_grad_scaler(device, as_tensor, found_inf):
    parameters = [parameter([3.0])]
    optimizer = with_state("AdamW", parameters)
    before = state_bits(optimizer, parameters)
    optimizer._set_auxiliary_var(
        "found_inf", paddle.to_tensor([found_inf]) if as_tensor else found_inf
    )
    optimizer.step()
    assert (state_bits(optimizer, parameters) == before) == found_inf


def test_bits_do_not_depend_on_threads_or_vector_path(random, threads):
    array, results = random.normal(size=300_001), set()
    for count, path in enumerate(reversed(pm.ops.vector_paths()), 1):
        pm.ops.set_vector_path(path)
        threads(count)
        parameters = [parameter(array, dtype, weight=array[::-1]) for dtype in DTYPES]
        optimizer = with_state("AdamW", parameters, multi_precision=True)
        optimizer.step()
        results.add(tuple(state_bits(optimizer, parameters)))
    assert len(results) == 1


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    array = np.zeros((3, (2**31 + 1) // 3), np.float16)
    weight = parameter(None, "float16", weight=array)
    array.flat[[0, -1]] = 3, 4
    weight.main_grad = paddle.to_tensor(array)
    clip = pm.ClipGradByGlobalNorm(2.5)
    pm.optimizer.SGD(1.0, [weight], grad_clip=clip, multi_precision=False).step()  # saves 9 GB
    weight.main_grad = None
    assert weight.numpy().flat[[0, 1, -1]].tolist() == [-1.5, 0, -2]
