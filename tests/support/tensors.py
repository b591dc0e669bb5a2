"""Tensors from and to NumPy float64. Needs none of Paddle's kernels, so it works on any GPU."""

import numpy as np
import paddle
import pytest
from paddle.base.framework import EagerParamBase

import paddle_moe as pm

DTYPES = ("float16", "bfloat16", "float32", "float64")
# Half a unit in the last place, and the spacing of subnormal numbers.
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24, "float64": 2**-53}
SMALLEST = {"float16": 2**-24, "bfloat16": 2**-133, "float32": 2**-149, "float64": 2**-1074}

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
PADDLE = tuple(map(int, paddle.__version__.split(".")[:2]))
needs_paddle_3 = pytest.mark.skipif(PADDLE < (3, 0), reason="needs Paddle 3")


def tensor(data, dtype="float32", place=None):
    if dtype != "bfloat16":
        return paddle.to_tensor(np.asarray(data, dtype), place=place)
    bits = np.asarray(data, "float32").view(np.uint32).astype(np.uint64)
    return paddle.to_tensor(
        np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, "uint16"), place=place
    )


def values(tensor):
    array = tensor.numpy()
    if array.dtype == np.uint16:
        array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def bits(tensor):
    return tensor.numpy().tobytes()


def norm_of(arrays, order=2):
    return np.linalg.norm(np.concatenate([[0.0], *(np.ravel(each) for each in arrays)]), order)


def parameter(gradient=None, dtype="float32", *, weight=None, name=None, **marks):
    """By default its weight is zero, so that a step of SGD at rate 1 leaves minus the gradient."""
    weight = np.zeros(np.shape(gradient)) if weight is None else weight
    made = EagerParamBase.from_tensor(tensor(weight, dtype))
    made.stop_gradient = False
    made.name = name or made.name
    for mark, value in marks.items():
        setattr(made, mark, value)
    if gradient is not None:
        set_gradient(made, gradient, dtype)
    return made


def set_gradient(parameter, gradient, dtype="float32"):
    parameter._copy_gradient_from(tensor(gradient, dtype))


def pairs(parameters):
    return [(each, each._grad_ivar()) for each in parameters]


def sparse_parameter(rows, gradient, height=3):
    """An embedding of width 1 whose SelectedRows gradient has those rows and values."""
    layer = paddle.nn.Embedding(height, 1, sparse=True)
    layer.weight.set_value(np.zeros((height, 1), "float32"))
    (layer(paddle.to_tensor(rows)).flatten() * tensor(gradient)).sum().backward()
    assert layer.weight._grad_ivar().is_selected_rows()
    return layer.weight


def assert_scaled(tensor, original, factor, dtype, factor_error=0.0):
    """To the rounding of the result, of the factor, and of the product in float32."""
    arithmetic = ROUNDING["float64" if dtype == "float64" else "float32"]
    tolerance = ROUNDING[dtype] + 3 * arithmetic + factor_error
    expected = np.asarray(original) * factor
    np.testing.assert_allclose(values(tensor), expected, rtol=tolerance, atol=SMALLEST[dtype])


def with_state(kind, parameters, **options):
    optimizer = getattr(pm.optimizer, kind)(parameters=parameters, **options)
    for each in parameters:
        optimizer.rule_state.create(each, {})
    return optimizer


def backward(weight, gradient):
    """Adds to the gradient as training does, through the hooks."""
    (weight * tensor(gradient)).sum().backward()
