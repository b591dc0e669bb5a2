"""bfloat16 and float16 on the CPU: their kernels, `auto_cast`, `amp.decorate` and `GradScaler`."""

import functools
import sys
import weakref

import numpy as np
import paddle
from paddle import _C_ops, _legacy_C_ops

from fakes import native

_HALF = (paddle.float16, paddle.bfloat16)
_hooked = weakref.WeakValueDictionary()


class _Accelerator:
    is_gpu_place = is_xpu_place = staticmethod(lambda: False)
    is_custom_place = staticmethod(lambda: True)


class _Tracer:
    """Paddle's tracer, but it says that it is on an accelerator."""

    _expected_place = _Accelerator()

    def __getattr__(self, name):
        return getattr(paddle.base.framework._dygraph_tracer(), name)

    def __setattr__(self, name, value):
        setattr(paddle.base.framework._dygraph_tracer(), name, value)


def _is_half(value):
    return isinstance(value, paddle.Tensor) and value.dtype in _HALF


def _round_into(target, wide):
    narrow = wide.astype(target.dtype)  # no operator, which auto_cast could reach
    target.copy_(narrow, True)


def _unscaling(stock):
    def check_finite_and_unscale(gradients, scale, _, found):
        wide = [each.astype("float32") if _is_half(each) else each for each in gradients]
        stock(wide, scale, wide, found)
        for own, result in zip(gradients, wide, strict=True):
            if own is not result:
                _round_into(own, result)

    return check_finite_and_unscale


def _updating(stock, master_at, flag_at):
    """Paddle's own float32 update, on the master if there is one."""

    def update(weight, *others):
        if not _is_half(weight):
            return stock(weight, *others)
        given = [weight, *others]
        wide = [each.astype("float32") if _is_half(each) else each for each in given]
        if given[master_at] is not None:
            wide[0], wide[master_at], wide[flag_at] = given[master_at], None, False
        results = stock(*wide)
        for own, result in zip(given, wide, strict=True):
            if _is_half(own):
                _round_into(own, result)
        return results

    return update


def _accepting_half_gradients(stock):
    """Only a GPU's backward can add a half type to the float32 gradient that this leaves."""

    def set_master_grads(parameters):
        stock(parameters)
        for each in parameters:
            if _is_half(each) and not each.stop_gradient and id(each) not in _hooked:
                _hooked[id(each)] = each
                each._register_grad_hook(functools.partial(_add_to_wider, weakref.ref(each)))

    return set_master_grads


def _add_to_wider(parameter, new):
    old = parameter()._grad_ivar()
    if old is not None and new._is_initialized() and old.dtype != new.dtype:
        old.copy_(_C_ops.add(old.detach(), new.astype(old.dtype)), True)
        new._clear_data()


def _linear(x, weight, bias):
    """A GPU's is one operator, so under `auto_cast` the bias does not widen its result."""
    product = paddle.matmul(x, weight)
    if bias is None:
        return product
    is_cast = paddle.base.framework._dygraph_tracer()._amp_level != paddle.base.core.AmpLevel.O0
    return product + (bias.astype(product.dtype) if is_cast else bias)


def _setting_rows(stock):
    """The CPU's backward crashes after a half type's rows have been set by an array of indices."""

    def set_item(tensor, index, value):
        is_array = isinstance(index, np.ndarray | paddle.Tensor) and index.ndim == 1
        if not (is_array and _is_half(tensor) and _is_half(value) and not value.stop_gradient):
            return stock(tensor, index, value)
        wide = tensor.astype("float32")
        stock(wide, index, value.astype("float32"))
        return paddle.assign(wide.astype(tensor.dtype), tensor)

    return set_item


def enable():
    native.add_half_kernels()
    for name in ("auto_cast", "grad_scaler"):
        module = sys.modules[f"paddle.amp.{name}"]
        module._dygraph_tracer = _Tracer
        module._is_custom_device_bfloat16_supported = lambda: True
    _legacy_C_ops.check_finite_and_unscale = _unscaling(_legacy_C_ops.check_finite_and_unscale)
    _C_ops.adamw_ = _updating(_C_ops.adamw_, master_at=8, flag_at=-3)
    _C_ops.adam_ = _updating(_C_ops.adam_, master_at=8, flag_at=-3)
    _C_ops.sgd_ = _updating(_C_ops.sgd_, master_at=3, flag_at=-1)
    _C_ops.linear = _linear
    paddle.Tensor.__setitem__ = _setting_rows(paddle.Tensor.__setitem__)
    eager = paddle.base.core.eager
    eager.set_master_grads = _accepting_half_gradients(eager.set_master_grads)
