"""Paddle's process-wide state: its build, the current device and program, and mixed precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core, framework

HOST = -1  # as a device number, where the others are GPUs


def build_name() -> str:
    version = paddle.version
    kind = "CPU" if version.cuda_version == "False" else f"CUDA {version.cuda_version}"
    return f"Paddle {version.full_version} ({kind}, commit {version.commit[:10]})"


def lacks_kernels_for(device: int) -> bool:
    """Whether this is Paddle 2's build, which ends at Ampere, on Hopper or a later GPU."""
    is_old = paddle.version.major == "2"
    return is_old and device != HOST and paddle.device.cuda.get_device_capability(device)[0] >= 9


def register_custom_ops(library: str) -> None:
    core.load_op_meta_info_and_register_op(library)


def run_custom_op(name: str, *arguments: object) -> list[Any]:
    run = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
    return list(run(name, *arguments))


def current_device() -> int:
    # Under PIR, the one without the last underscore gives a Place that is on no device.
    find = getattr(framework, "_current_expected_place_", framework._current_expected_place)
    place = find()
    return place.get_device_id() if isinstance(place, core.CUDAPlace) else HOST


def own_gpu() -> int:
    """This rank's GPU, even while an offloading optimizer has made the host the current device."""
    if (device := current_device()) != HOST:
        return device
    return int(os.environ.get("FLAGS_selected_gpus", "0").partition(",")[0])  # noqa: SIM112


def is_static_value(value: object) -> bool:
    return not paddle.in_dynamic_mode() and isinstance(value, paddle.pir.Value)


def new_persistable(name: str, fill: float, like: Any) -> tuple[Any, str]:
    """A value of a static program that lasts from run to run, and its name in the scope."""
    name = paddle.utils.unique_name.generate(name)
    options = {"initializer": paddle.nn.initializer.Constant(fill), "dist_attr": like.dist_attr()}
    return paddle.pir.core.create_persistable_value(like.dtype, like.shape, name, **options), name


def read_persistable(name: str) -> float | None:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return float(numpy.array(variable.get_tensor()).item())


# Eager mode and programs share their settings from Paddle 3 on.
_settings = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)


def is_auto_casting() -> bool:
    return getattr(_settings(), "_amp_level", core.AmpLevel.O0) != core.AmpLevel.O0


@contextmanager
def without_auto_cast() -> Iterator[None]:
    """A context in which operators keep the types that they are given.

    `auto_cast(enable=False)` would also leave Paddle's global `amp_dtype` changed, by which a
    GradScaler decides whether to act.
    """
    if not is_auto_casting():
        yield
        return
    settings = _settings()
    level, settings._amp_level = settings._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        settings._amp_level = level


def with_master_grad() -> list[paddle.Tensor]:
    """The live list of the parameters that `amp.decorate` was given with `master_grad=True`."""
    state = amp_global_state()
    return state.model_parameters if state.use_master_grad else []


def widen_gradients(parameters: list[paddle.Tensor]) -> None:
    """What `master_grad=True` does at the end of a backward."""
    core.eager.set_master_grads(parameters)
