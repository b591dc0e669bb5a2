"""Defines DistributedOptimizer, which reduces gradients and partitions state as ZeRO stage 1."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import nn

from paddle_moe import _checks
from paddle_moe._paddle.callers import find_callers
from paddle_moe._paddle.optimizers import (
    READ_THROUGH_WRAPPERS,
    ParamGroup,
    option_of,
    param_groups,
    set_option,
)
from paddle_moe._paddle.runtime import with_master_grad, without_auto_cast
from paddle_moe._paddle.tensors import HALF_TYPES, GradientHolder, dtype_name, gradient_of
from paddle_moe.clip import ClipGradByGlobalNorm
from paddle_moe.clip.context import StepContext
from paddle_moe.comm import collectives
from paddle_moe.interop import notices
from paddle_moe.interop.context import optimizer_context
from paddle_moe.interop.paddle_optimizers import ReducesGradients
from paddle_moe.layout.layout import Layout, common_layout, require_layout, signature
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.fused import FusedOptimizer
from paddle_moe.optimizer.grad_sync import GradSync
from paddle_moe.optimizer.step_inputs import StepInputs

_GRAD_DTYPES = ("float32", "bfloat16", "float16")
_UNDER_FLEET = (
    "DistributedOptimizer reduces and partitions the gradients itself. Do not pass it to "
    "fleet.distributed_optimizer."
)


# A subclass only so that `amp.decorate` takes it. All state is that of the optimizer inside.
class DistributedOptimizer(ReducesGradients):
    """Wraps one of our optimizers, and adds the reduction of gradients and ZeRO stage 1.

    Its `step` reduces the gradients as `sync_gradients` does, clips them, and updates the weights.
    Every rank must make it and call `step`, with the same parameters in the same order. Replicas
    must start equal, as `shard_model` or one seed makes them.

    - Until `step`, a rank's gradients are its own. You may add to them, edit, clear or replace
      them, on some ranks or on all, and freeze, unfreeze or cast weights.
    - A sparse gradient is made dense. A weight that has no gradient on any rank is not stepped.
    - The gradient of a bf16 or fp16 weight is in `main_grad`, and the weight has no `grad`.
      `clear_gradients`, `zero_grad`, `clip_grad_norm_` and `clip_grad_value_` reach it all the
      same, and a `grad` that you set replaces it.
    - `paddle.amp.decorate` works before or after wrapping, and takes the wrapper.
    - The clip must be ours, or one that goes by single values, as `ClipGradByValue` does. Others
      work only if every rank has the whole model's gradients.

    **ZeRO.** With `layout.sharding` above 1, each rank keeps the master weights and moments of an
    even partition of the parameters, updates only that, and all-gathers the weights. An expert is
    partitioned among its replicas inside the ZeRO group. After a step, a rank has the reduced
    gradient only in its own partition.

    Parameter groups, `lr_ratio`, exemptions from weight decay, labels, `need_clip` and `GradScaler`
    all work under ZeRO. Offloaded state and a regularizer of your own raise an error.

    **Overlap.** On NCCL, a bucket of gradients starts to reduce once backward has filled it. That
    changes no result. It costs 4/n bytes a parameter among n replicas, and one wait for the device
    a step. On gloo, whose calls block, everything is reduced in `step`.

    - If you edit gradients after backward, the step reduces them again. After eight such steps in a
      row, overlap pauses for 200 steps.
    - If a rank is over two seconds late for the step's last backward, or leaves it out, that step
      goes without overlap.
    - Overlap is off for experts from `declare_experts`, inside `DataParallel`, under fleet's tied
      pipelines, and for all but the newest of several such optimizers.

    Args:
        optimizer: Our `AdamW`, `Adam`, `SGD` or `Muon`. If its clip is ours and has no layout, the
            clip gets this one.
        layout: The parallel layout.
        grad_dtype: The type in which gradients of bf16 and fp16 weights accumulate. The default is
            float32. Pass the weights' own type, "bfloat16" or "float16", to save memory. Sums over
            ranks are in float32 either way.
        overlap: Whether to overlap the reduction with backward.

    Raises:
        TypeError: The optimizer is not one of ours, is under fleet, or has a clip that would see
            only a part of the gradients.
        ValueError: `grad_dtype` does not fit the weights, the clip has another layout, or the ranks
            list different parameters.
        NotImplementedError: Paddle is in static mode.

    Examples:
        >>> weight = paddle.create_parameter([1], "float32", is_bias=True)
        >>> optimizer = DistributedOptimizer(pm.optimizer.SGD(0.5, [weight]), pm.Layout())
        >>> with optimizer.no_sync():
        ...     (3 * weight).backward()
        >>> (4 * weight).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [-3.5]
    """

    def __init__(
        self,
        optimizer: FusedOptimizer,
        layout: Layout,
        *,
        grad_dtype: Any = None,
        overlap: bool = True,
    ) -> None:
        require_layout(layout)
        self._inner_opt, self._layout = optimizer, common_layout(layout)
        with collectives.failing_together(layout.world):
            _checks.instance(
                "optimizer",
                optimizer,
                FusedOptimizer,
                "a paddle_moe.optimizer.AdamW, Adam, SGD or Muon",
            )
            if not paddle.in_dynamic_mode():
                raise NotImplementedError("DistributedOptimizer works in eager mode only.")
            given = "float32" if grad_dtype is None else grad_dtype
            named = (name for name in _GRAD_DTYPES if given is getattr(paddle, name))
            self._grad_dtype = _checks.choice("grad_dtype", next(named, given), _GRAD_DTYPES)
            overlaps, inputs = _checks.flag("overlap", overlap), optimizer.inputs()
            self._require_fit(inputs, optimizer_context(optimizer, True))
            notices.deliver(optimizer)
        overlaps = all(collectives.all_gather_json(overlaps, layout.world))
        widens = self._grad_dtype == "float32"
        self._sync = GradSync(inputs, optimizer.rule_state, self._layout, widens, overlaps)
        self._checked: tuple[object, ...] = ()
        optimizer.wrapper = weakref.ref(self)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Returns a context in which backward starts no reduction.

        For gradient accumulation, put each backward of a step but the last under it.
        """
        before = self._sync.pause(True)
        try:
            yield
        finally:
            self._sync.pause(before)

    @paddle.no_grad()
    @without_auto_cast()
    def step(self) -> None:
        """Reduces and clips the gradients, and updates the weights. Every rank must call it.

        Raises:
            ValueError: Replicas have diverged, or the ranks list different parameters.
            RuntimeError: The gradients were not cleared after the last step.
        """
        inner, sync = self._inner_opt, self._sync
        if inner.wrapper is None or inner.wrapper() is not self:
            sync.storage.is_replaced, inner.wrapper = True, weakref.ref(self)
        notices.deliver(inner)
        inputs, context = inner.inputs(), optimizer_context(inner, True)
        checked = (*inputs.by_clip, len(with_master_grad()))
        was_paused = sync.pause(True)  # so that overlap takes no collective for one of backward's
        try:
            sync.agree(inputs, has_changed=checked != self._checked)
            if sync.has_changed:
                with collectives.failing_together(self._layout.world):
                    self._require_fit(inputs, context)
                self._checked = checked
            spans = inner.rule_state.spans
            context = context._replace(
                layout=self._layout, are_partitions=sync.are_partitions, spans=spans
            )
            inner.step_inside(inputs, context, sync)
        finally:
            sync.pause(was_paused)

    def minimize(self, *_: Any, **__: Any) -> tuple[list[Any], list[Any]]:
        """Calls `step`, under the name that `GradScaler.minimize` uses."""
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears the gradients.

        Args:
            set_to_zero: Whether to leave zeros. Otherwise the gradients are dropped. As in Paddle,
                a weight with a gradient of zeros is stepped, and one without a gradient is not.
        """
        self._inner_opt.drops_gradients = not set_to_zero
        if not self._sync.storage.is_replaced:
            self._sync.storage.clear(bool(set_to_zero))
        if not self._sync.fits(StepInputs(self._inner_opt)):
            self._inner_opt.clear_grad(set_to_zero)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, under PyTorch's name and with its default.

        Args:
            set_to_none: Whether to drop the gradients. Otherwise they become zeros.
        """
        self.clear_grad(not set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state, which under ZeRO is only this rank's partition.

        That loads on the same rank of the same layout. `save_checkpoint` moves state between
        layouts, with or without this wrapper.
        """
        inner = self._inner_opt
        spans = {name: [each.start, each.stop] for name, each in inner.rule_state.spans.items()}
        names = [each.name for _, own in inner.rule_state.sliced for each in own]
        slicing = {"slices": spans, "sliced": {"owner": inner.rule_state.owner, "names": names}}
        return inner.state_dict() | (slicing if spans else {})

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads this rank's `state_dict`, or that of an optimizer without this wrapper."""
        self._inner_opt.set_state_dict(state_dict)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_state_dict(state_dict)

    def apply_gradients(self, *_: Any, **__: Any) -> None:
        raise TypeError("DistributedOptimizer steps the gradients in its buckets. Call step().")

    def get_lr(self) -> float:
        """Returns the current learning rate."""
        return self._inner_opt.get_lr()

    def set_lr(self, value: float) -> None:
        """Sets the learning rate. Every rank must call it."""
        self._inner_opt.set_lr(value)

    def set_lr_scheduler(self, scheduler: Any) -> None:
        """Sets the learning rate scheduler. Every rank must call it."""
        self._inner_opt.set_lr_scheduler(scheduler)

    def __getattr__(self, name: str) -> Any:
        if name in READ_THROUGH_WRAPPERS:
            return getattr(self._inner_opt, name)
        raise AttributeError(f"DistributedOptimizer has no attribute '{name}'.")

    def __reduce__(self) -> Any:
        raise TypeError("A DistributedOptimizer belongs to its ranks. Copy or save its state_dict.")

    @property
    def _apply_optimize(self) -> Any:
        raise TypeError(_UNDER_FLEET)

    @property
    def _multi_precision(self) -> bool:
        return option_of(self._inner_opt, {}, "multi_precision")

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        set_option(self._inner_opt, "multi_precision", value)

    @property
    def _param_groups(self) -> list[ParamGroup]:
        """A GradScaler unscales the gradients that it finds here, and overlooks `main_grad`."""
        sync, inner = self._sync, self._inner_opt
        if not (callers := find_callers()).in_unscale:
            return param_groups(inner)
        step_follows = callers.scaler_steps is not None
        own = [] if sync.storage.is_replaced else sync.storage.for_scaling(step_follows)
        own += map(gradient_of, sync.unplanned(StepInputs(inner)))
        return [{"params": list(map(GradientHolder, own))}]

    def _require_fit(self, inputs: StepInputs, context: StepContext) -> None:
        if context.callers.fleet.dp_ranks or context.callers.fleet.zero_ranks:
            raise TypeError(_UNDER_FLEET)
        for clip in inputs.by_clip:
            _require_clip(clip, self._layout)
        if self._grad_dtype != "float32":
            _require_own_type(inputs, self._grad_dtype)


def _require_clip(clip: object, layout: Layout) -> None:
    if isinstance(clip, ClipGradByGlobalNorm):
        own = clip.grad_norm.options.layout
        is_other = own is not None and signature(own) != signature(layout)
        if is_other or (clip.moe_group is not None and layout.sharding > 1):
            raise ValueError(
                f"The clip goes by {own or 'a moe_group'}, but the optimizer by {layout}. Give "
                "the clip that layout, or none."
            )
    elif clip is not None and not isinstance(clip, nn.ClipGradByValue):
        takes_norms = isinstance(clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm)
        if layout.sharding > 1 or (takes_norms and not layout.grid.is_pure_data_parallel):
            raise TypeError(
                f"{type(clip).__name__} would see only this rank's part of the gradients. Use "
                "paddle_moe.ClipGradByGlobalNorm, or a subclass of it."
            )


def _require_own_type(inputs: StepInputs, grad_dtype: str) -> None:
    decorated = set(map(id, with_master_grad()))
    for each in inputs.parameters:
        if each.dtype not in HALF_TYPES or each.stop_gradient:
            continue
        if id(each) in decorated:
            problem = "amp.decorate was given master_grad=True, which asks for float32"
        elif (own := dtype_name(each)) != grad_dtype:
            problem = f"parameter '{spec_of(each).name}' is {own}"
        else:
            continue
        raise ValueError(f"grad_dtype is '{grad_dtype}', but {problem}. Leave out grad_dtype.")
