"""Reads, copies and hooks tensors, parameters and gradients through Paddle's private API."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import numpy
import paddle
from paddle.nn.clip import merge_selected_rows

from paddle_moe._paddle.runtime import HOST, without_auto_cast

HALF_TYPES = (paddle.float16, paddle.bfloat16)
_Place = paddle.base.core.Place


def dtype_name(tensor: paddle.Tensor) -> str:
    names = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
    name = tensor.dtype.name.lower()
    return names.get(name, name)


def is_float(tensor: paddle.Tensor) -> bool:
    return tensor.dtype in (*HALF_TYPES, paddle.float32, paddle.float64)


def widened(tensor: paddle.Tensor) -> paddle.Tensor:
    """The tensor in float32, or in its own type if that is wider."""
    return tensor.astype("float32") if tensor.dtype in HALF_TYPES else tensor


def cast(tensor: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    """The tensor in that type. Before Paddle 3, `astype` copies even one that has it."""
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def is_freed(tensor: paddle.Tensor) -> bool:
    if tensor._is_initialized() or tensor.is_dist():
        return False
    return not tensor.is_dense() or 0 not in tensor.shape


def has_float_values(tensor: object) -> bool:
    """Whether it is a dense tensor of floats that has not been freed."""
    is_dense = isinstance(tensor, paddle.Tensor) and tensor.is_dense()
    return is_dense and is_float(tensor) and not is_freed(tensor)


def has_distinct_values(tensor: paddle.Tensor) -> bool:
    values = to_numpy(tensor)
    return bool(values.size and values.min() != values.max())


def device_of(tensor: paddle.Tensor) -> int:
    """Pinned memory is the host's."""
    # `to_static` fails on a bound method of a place.
    return _Place.gpu_device_id(tensor.place) if _Place.is_gpu_place(tensor.place) else HOST


def place_of(device: int) -> Any:
    return paddle.CPUPlace() if device == HOST else paddle.CUDAPlace(device)


def on_device(tensor: paddle.Tensor, device: int) -> paddle.Tensor:
    """The tensor itself if it is there already, else a copy."""
    if device_of(tensor) == device:
        return tensor
    return tensor._copy_to(place_of(device), True)


def float64_on_host(values: list[float]) -> paddle.Tensor:
    return paddle.to_tensor(values, "float64", place=paddle.CPUPlace())


@without_auto_cast()
def copy_into(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """Copies values into `target`, which keeps its place and its strides."""
    if device_of(target) == device_of(source):
        target.detach()[...] = source
    else:
        target.get_tensor().set(to_numpy(source), _own_place(target))


def copy_of(tensor: paddle.Tensor) -> paddle.Tensor:
    """A copy in the same place, which may be pinned memory."""
    return tensor.detach().clone() if tensor.is_dist() else tensor._copy_to(tensor.place, True)


def _own_place(tensor: paddle.Tensor) -> Any:
    if tensor.place.is_cuda_pinned_place():
        return paddle.CUDAPinnedPlace()
    return place_of(device_of(tensor))


def merged_rows(gradient: paddle.Tensor) -> paddle.Tensor:
    """The values of a SelectedRows gradient, with repeated rows added up."""
    return merge_selected_rows(gradient)._get_tensor_from_selected_rows()


def stored_rows(gradient: paddle.Tensor) -> paddle.Tensor:
    """The values of a SelectedRows gradient as they are, sharing its memory."""
    return gradient._get_tensor_from_selected_rows()


@without_auto_cast()
def rows_as_dense(gradient: paddle.Tensor, parameter: paddle.Tensor) -> paddle.Tensor:
    zeros = paddle.zeros(parameter.shape, gradient.dtype)
    return paddle.index_add(zeros, paddle.to_tensor(gradient.rows()), 0, stored_rows(gradient))


def gradient_of(parameter: paddle.Tensor, *, main_first: bool = True) -> paddle.Tensor | None:
    plain, main_grad = own_gradient(parameter), getattr(parameter, "main_grad", None)
    return plain if main_grad is None or (plain is not None and not main_first) else main_grad


def gradient_pairs(
    parameters: list[paddle.Tensor], *, main_first: bool = True
) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """What an optimizer hands to its clip."""
    found = ((p, gradient_of(p, main_first=main_first)) for p in parameters if not p.stop_gradient)
    return [(parameter, gradient) for parameter, gradient in found if gradient is not None]


def set_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = gradient
    else:
        parameter._copy_gradient_from(gradient)


def replace_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    """The one that `gradient_of` gives."""
    if getattr(parameter, "main_grad", None) is None:
        parameter._copy_gradient_from(gradient)
    else:
        parameter.main_grad = gradient


def is_strided(gradient: paddle.Tensor | None) -> bool:
    return gradient is not None and gradient.is_dense() and not gradient.is_contiguous()


def contiguous(tensor: Any) -> paddle.Tensor:
    if tensor.is_contiguous():
        return tensor
    # Not `contiguous`, which in some versions repoints the tensor that it is called on.
    with without_auto_cast():
        return paddle.assign(tensor.detach())


def before_accumulation(parameter: paddle.Tensor, hook: Callable[[bool], None]) -> None:
    """Calls `hook` whenever backward has a gradient for the parameter.

    Its argument is true if it comes too late, as an earlier hook has added that to `main_grad`.
    """
    parameter._register_grad_hook(lambda new: hook(new is None or not new._is_initialized()))


def pack_new_gradients(parameter: paddle.Tensor) -> None:
    def hook(new: Any) -> paddle.Tensor | None:
        return contiguous(new) if is_strided(new) and new._is_initialized() else None

    parameter._register_grad_hook(hook)


def add_new_gradients_in_place(parameter: paddle.Tensor) -> None:
    """Makes backward add in place, also to a gradient that `clear_gradient` has zeroed."""
    reference = weakref.ref(parameter)

    def hook(_: Any) -> None:
        if (alive := reference()) is not None:
            alive._unset_fake_empty()

    parameter._register_grad_hook(hook)


def keep_adding_to_gradients(parameters: Iterable[paddle.Tensor]) -> None:
    """Stops backward from replacing gradients that were cleared and have been filled again."""
    deque(map(paddle.Tensor._unset_fake_empty, parameters), maxlen=0)


def shares_memory(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return first._is_shared_buffer_with(second)


def after_accumulation(parameter: paddle.Tensor, hook: Callable[[], None]) -> None:
    parameter._register_backward_hook(hook)


def after_this_backward(hook: Callable[[], None]) -> None:
    paddle.base.core.eager._add_backward_final_hook(hook)


def own_gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """The one that backward adds to, whether or not there is a `main_grad`."""
    own = paddle.base.core.eager.Tensor.grad.__get__(parameter)  # past the one of patches.py
    return own if own is not None and own._is_initialized() else None


def set_own_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    parameter._copy_gradient_from(gradient)


class GradientHolder:
    """Presents a gradient to a GradScaler as if it were a parameter's."""

    def __init__(self, gradient: paddle.Tensor | None) -> None:
        self.grad = gradient

    def _grad_ivar(self) -> paddle.Tensor | None:
        return self.grad


def drop_own_gradients(parameters: Iterable[paddle.Tensor]) -> None:
    deque(map(paddle.Tensor.clear_gradient, parameters, repeat(False)), maxlen=0)


def uninitialised(shape: Any, dtype: Any, device: int) -> paddle.Tensor:
    sizes = [shape] if isinstance(shape, int) else list(shape)
    return paddle._C_ops.empty(sizes, _as_dtype(dtype), place_of(device))


def zeros(shape: Any, dtype: Any, device: int) -> paddle.Tensor:
    return paddle._C_ops.full(list(shape), 0.0, _as_dtype(dtype), place_of(device))


def flat_view(tensor: paddle.Tensor, span: range, shape: Any = None) -> paddle.Tensor:
    """Some elements of a contiguous tensor, sharing its memory."""
    dense = tensor.get_tensor()
    if tensor.ndim > 1:
        dense = dense._slice(0, tensor.shape[0])  # so that the tensor keeps its shape
        dense._set_dims([math.prod(tensor.shape)])
    # `Tensor._slice` names no place, and so copies whatever is not on the current device.
    view = paddle.base.core.eager.Tensor(dense._slice(span.start, span.stop), tensor.place)
    if shape is not None:
        view.get_tensor()._set_dims(shape)
    return view


def local_shard(tensor: paddle.Tensor) -> paddle.Tensor | None:
    """What this rank holds of a tensor, sharing its memory; None if it holds nothing."""
    if not tensor.is_dist():
        return tensor
    if paddle.distributed.get_rank() not in tensor.process_mesh.process_ids:
        return None
    return None if 0 in tensor._local_shape else tensor._local_value()


def new_parameter(value: paddle.Tensor) -> paddle.Tensor:
    return paddle.base.framework.EagerParamBase.from_tensor(value)


def take_over(parameter: paddle.Tensor, other: paddle.Tensor) -> None:
    """Gives a parameter the values, shape and attributes of another. It stays the same object."""
    parameter.clear_gradient(False)
    other._share_underline_tensor_to(parameter)
    vars(parameter).update(vars(other))


def share_values(tensor: paddle.Tensor, source: paddle.Tensor) -> None:
    """Gives a tensor another's memory, shape and type. It stays the same object."""
    source._share_underline_tensor_to(tensor)


def replace_values(tensor: paddle.Tensor, array: Any) -> None:
    share_values(tensor, from_numpy(array, tensor))


def is_lazy() -> bool:
    """Whether this is inside a `LazyGuard`."""
    return bool(paddle.nn.initializer.lazy_init.lazy_init_helper().state)


def forget_initializer(parameter: paddle.Tensor) -> None:
    """Drops the initializer of a parameter that was made under `LazyGuard`."""
    parameter._init_func = parameter._init_op_creator = None


def to_numpy(tensor: paddle.Tensor) -> Any:
    """A copy on the host, with bf16 as uint16. Of a view it copies only the view's elements.

    `Tensor.numpy` copies and keeps the whole allocation, of which a ZeRO partition or a weight in
    a flat buffer is a small part.
    """
    if tensor.is_dist() or not tensor.is_dense() or not tensor._is_initialized():
        return tensor.numpy()
    copy = contiguous(tensor)._copy_to(paddle.CPUPlace(), True)
    name = "uint16" if copy.dtype == paddle.bfloat16 else dtype_name(copy)
    memory = None if name.startswith("float8") else host_bytes(copy)
    return copy.numpy() if memory is None else memory.view(name).reshape(tuple(copy.shape))


def from_numpy(array: Any, like: paddle.Tensor) -> paddle.Tensor:
    """Inverts `like.numpy()`, which gives integers for the types that NumPy lacks."""
    tensor = paddle.to_tensor(array, place=like.place)
    return tensor if tensor.dtype == like.dtype else tensor.view(like.dtype)


def host_bytes(tensor: paddle.Tensor) -> Any | None:
    """A tensor's own memory as NumPy bytes. None unless that is in one piece on the host."""
    if device_of(tensor) != HOST or not tensor.is_contiguous() or 0 in tensor.shape:
        return None
    size = int(numpy.prod(tensor.shape)) * tensor.element_size()
    memory: Any = (ctypes.c_char * size).from_address(tensor.data_ptr())
    memory.owner = tensor.detach()
    return numpy.frombuffer(memory, numpy.uint8)


def adopt(tensor: paddle.Tensor, array: Any) -> None:
    """Gives a tensor an array's values. On the CPU it takes the memory, so keep no view of it."""
    tensor.get_tensor().set(array, _own_place(tensor), tensor.place.is_cpu_place())


def layers_built(kind: str) -> int:
    """How many layers of a kind Paddle has named: 3 for "linear", after linear_2."""
    return paddle.base.unique_name.generator.ids.get(kind, 0)


def padding_id(embedding: paddle.nn.Layer) -> int | None:
    return getattr(embedding, "_padding_idx", None)


def has_forward_hooks(layer: paddle.nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


class MayKeepFloat32(paddle.nn.Layer):
    """The base of a layer whose weights can stay in fp32 when the model is cast."""

    _keeps_float32 = False

    def keep_float32(self) -> None:
        """Makes `Layer.to` and `amp.decorate` give it fp32 in place of bf16 or fp16."""
        self._keeps_float32 = True
        for each in (each for each in self.parameters() if each.dtype in HALF_TYPES):
            share_values(
                each, paddle.empty(each.shape, "float32") if is_freed(each) else widened(each)
            )

    def _apply(self, func: Any, device: Any, dtype: Any, *others: Any, **options: Any) -> None:
        if self._keeps_float32 and dtype is not None and _as_dtype(dtype) in HALF_TYPES:
            dtype = "float32"
        super()._apply(func, device, dtype, *others, **options)


class UncastLayer(paddle.nn.Layer):
    """The base of a layer whose tensors `Layer.to` and `amp.decorate` move, but do not cast."""

    def _apply(self, func: Any, device: Any, dtype: Any, *others: Any, **options: Any) -> None:
        if device is not None:
            super()._apply(func, device, None, *others, **options)


def _as_dtype(dtype: Any) -> Any:
    is_paddles = isinstance(dtype, type(paddle.float32) | paddle.base.core.VarDesc.VarType)
    return dtype if is_paddles else paddle.base.framework.convert_np_dtype_to_dtype_(dtype)
