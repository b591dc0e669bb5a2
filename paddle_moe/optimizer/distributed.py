"""The wrapper that reduces the gradients, and that under ZeRO steps only this rank's slices."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntFlag
from itertools import accumulate, chain
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe._paddle import ParamGroup
from paddle_moe.clip import ClipGradByGlobalNorm, loss_scaling
from paddle_moe.clip.measure import Gradients
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, common_layout, is_pure_data_parallel, require_layout
from paddle_moe.optimizer import fit, slices, state
from paddle_moe.optimizer.fused import Supervision
from paddle_moe.reduce import handshake
from paddle_moe.reduce.flat import FlatReducer
from paddle_moe.reduce.plan import Mask, Plan


class _Flag(IntFlag):
    """What a rank tells the others in a step."""

    REFUSES = 1
    OUTDATED = 2  # it has added to a bucket that had started
    NEWS = 4  # the user's functions may be called, and may raise
    SAW_BACKWARD = 8
    NO_OVERLAP = 16


# A subclass only so that `amp.decorate` takes it. All state is that of the optimizer inside.
class DistributedOptimizer(paddle.optimizer.Optimizer):
    """Reduces, clips and steps, around `pm.optimizer.AdamW`, `Adam` or `SGD`.

    It gives the gradients that `sync_gradients` defines, with no further call. With
    `layout.sharding` above 1 it is ZeRO stage 1: each rank keeps the state of an even slice of the
    parameters, and steps only that. Every rank must make it, and call `step`.

    Args:
        optimizer: A clip of ours in it that has no layout gets this one.
        layout: Who holds what.
        grad_dtype: Gradients of half types accumulate in float32, as `main_grad`, unless this names
            their own type.
        overlap: Whether, on NCCL, buckets start to reduce while backward runs.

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
        self, optimizer: Any, layout: Layout, *, grad_dtype: Any = None, overlap: bool = True
    ) -> None:
        require_layout(layout)
        self._inner_opt, self._layout = optimizer, common_layout(layout)
        with collectives.failing_together(layout.world):
            fit.require_optimizer(optimizer)
            self._grad_dtype = fit.name_of_grad_dtype(grad_dtype)
            fit.require_grad_dtype(self._grad_dtype, self._parameters())
            self._overlaps = _checks.flag("overlap", overlap)
            fit.require_clips(list(optimizer._attach_clips()), layout)
            pending = {} if layout.sharding == 1 else self._pending_state()
        if pending:
            _paddle.take_pending_state(optimizer)
        self._overlaps = all(collectives.all_gather_json(self._overlaps, layout.world))
        self._guard = ClipGradByGlobalNorm(float("inf"), verify=False)
        self._is_paused = self._may_learn = False
        self._release: weakref.finalize[Any, Any] | None = None
        self._plan_anew(pending)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For every backward of a step but the last. Inside it, no bucket starts to reduce."""
        before = self._is_paused
        self._is_paused = self._reducer.schedule.is_paused = True
        try:
            yield
        finally:
            self._is_paused = self._reducer.schedule.is_paused = before

    @paddle.no_grad()
    @_paddle.without_auto_cast()
    def step(self) -> None:
        """Reduces, clips, updates and gathers. If one rank refuses, all raise before any change."""
        flags, has_gradient = self._agree()
        reducer, inner = self._reducer, self._inner_opt
        reducer.attach(has_gradient)
        with self._supervising(has_gradient):
            if flags & (_Flag.REFUSES | _Flag.NEWS):
                self._rehearse(has_gradient)
            if self._may_learn and flags & _Flag.SAW_BACKWARD:
                self._may_learn = False
                if flags & _Flag.NO_OVERLAP:
                    reducer.schedule.stop()
                else:
                    reducer.schedule.learn(reducer.plan)
            reducer.reduce(again=bool(flags & _Flag.OUTDATED))
            self._share_overflow()
            try:
                inner.step()
            finally:  # or a rank that raises would leave the others waiting
                for bucket in reducer.buckets:
                    bucket.gather_weights()
        reducer.warn()

    def minimize(self, *_: Any, **__: Any) -> tuple[list[Any], list[Any]]:
        """`step`, under the name that `GradScaler.minimize` calls."""
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """As in Paddle, a gradient of zeros is stepped, and a missing one is not."""
        self._reducer.clear(bool(set_to_zero))
        if not self._fits():
            self._inner_opt.clear_grad(set_to_zero)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.clear_grad(not set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Under ZeRO, of this rank's slices. `save_checkpoint` moves them between layouts."""
        spans = {
            name: [each.start, each.stop] for name, each in self._inner_opt.state_spans.items()
        }
        return self._inner_opt.state_dict() | ({"slices": spans} if spans else {})

    @_paddle.without_auto_cast()
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what this rank's `state_dict` has given, or what a plain optimizer's has."""
        _checks.instance("state_dict", state_dict, Mapping, "a dict")
        inner = self._inner_opt
        given = {name: range(*each) for name, each in state_dict.get("slices", {}).items()}
        if given and given != inner.state_spans:
            raise ValueError(
                "The state_dict has the slices of another rank, layout or model. Give each rank "
                "its own, or use save_checkpoint and load_checkpoint, which move them."
            )
        if not inner.state_spans:
            return inner.set_state_dict(dict(state_dict))
        by_name = slices.read_state_dict(inner, state_dict, is_whole=not given)
        if (scheduler := _paddle.scheduler_of(inner)) is not None:
            if "LR_Scheduler" not in state_dict:
                raise ValueError(
                    "The state_dict has no LR_Scheduler. Make the optimizer with none."
                )
            scheduler.set_state_dict(state_dict["LR_Scheduler"])
        return slices.set_state(inner, by_name)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_state_dict(state_dict)

    def apply_gradients(self, *_: Any, **__: Any) -> None:
        raise TypeError("DistributedOptimizer steps the gradients in its buckets. Call step().")

    def get_lr(self) -> float:
        return self._inner_opt.get_lr()

    def set_lr(self, value: float) -> None:
        self._inner_opt.set_lr(value)

    def set_lr_scheduler(self, scheduler: Any) -> None:
        self._inner_opt.set_lr_scheduler(scheduler)

    def __getattr__(self, name: str) -> Any:
        if name in _paddle.READ_THROUGH_WRAPPERS:
            return getattr(self._inner_opt, name)
        raise AttributeError(f"DistributedOptimizer has no attribute '{name}'.")

    def __reduce__(self) -> Any:
        raise TypeError("A DistributedOptimizer belongs to its ranks. Copy or save its state_dict.")

    @property
    def _apply_optimize(self) -> Any:
        raise TypeError(fit.UNDER_FLEET)

    @property
    def _multi_precision(self) -> bool:
        return _paddle.option(self._inner_opt, {}, "multi_precision")

    @_multi_precision.setter
    def _multi_precision(self, value: bool) -> None:
        _paddle.set_option(self._inner_opt, "multi_precision", value)

    @property
    def _param_groups(self) -> list[ParamGroup]:
        """A GradScaler unscales the gradients that it finds here, and overlooks `main_grad`."""
        reducer = self._reducer
        if not reducer.has_main_grads or not _paddle.in_scaler():
            reducer.wait()
            return _paddle.param_groups(self._inner_opt)
        reducer.settle()
        unplanned = [] if self._fits() else self._parameters()
        others = [each for each in unplanned if id(each) not in reducer.plan.ids]
        return [{"params": [*(_paddle.GradientHolder(b.tensor) for b in reducer.buckets), *others]}]

    def _lists(self) -> list[list[Tensor]]:
        inner = self._inner_opt
        return [_paddle.parameters_of(inner, each) for each in _paddle.param_groups(inner) or [{}]]

    def _parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(self._lists()))

    def _pending_state(self) -> dict[str, slices.Fields]:
        inner = self._inner_opt
        is_pending = _paddle.has_pending_state(inner)
        return slices.read_state_dict(inner, inner.state_dict(), True) if is_pending else {}

    def _fits(self) -> bool:
        changed = self._reducer.plan.changes(self._parameters())
        self._has_news |= bool(changed)
        return changed is not None and not self._reducer.is_replaced

    def _plan_anew(self, pending: dict[str, slices.Fields] | None = None) -> None:
        inner, world = self._inner_opt, self._layout.world
        plan = Plan(self._parameters(), self._layout, "DistributedOptimizer", fit.require_parameter)
        reducer = FlatReducer(plan, self._grad_dtype == "float32", self._overlaps)
        old, new = getattr(inner._supervision, "slices", None), slices.Slices(reducer)
        if self._release is not None:
            self._reducer.hand_over(reducer)
            self._release()
        self._release = weakref.finalize(self, reducer.release)
        self._release.atexit = False
        self._reducer: FlatReducer = reducer
        reducer.schedule.is_paused = self._is_paused
        self._may_learn, self._has_news = reducer.overlaps, True
        self._rehearsed = ~plan.is_member
        self._asked: tuple[Any, ...] = ()
        inner._supervision = Supervision(weakref.ref(self), new)
        inner._in_place.forget()
        vars(inner).setdefault("state_spans", {})
        if any(collectives.all_gather_json(inner.state_spans != new.spans, world)):
            slices.slice_anew(inner, old, new)
        if pending:
            slices.set_state(inner, pending)

    def _agree(self) -> tuple[_Flag, Mask]:
        while True:
            reducer = self._reducer
            if not self._fits():
                reducer.schedule.start_the_rest()
                handshake.ask_for_a_new_plan()
            elif answer := reducer.plan.agree(own := reducer.look(), self._flags(own)):
                return _Flag(answer[0]), answer[1]
            reducer.give_up_step()
            reducer.make_local()
            self._plan_anew()

    def _flags(self, has_gradient: Mask) -> _Flag:
        reducer = self._reducer
        asked = (*state.functions_of(self._inner_opt), *self._inner_opt._attach_clips())
        asked += (len(_paddle.with_master_grad()),)
        self._has_news |= asked != self._asked or bool((has_gradient & ~self._rehearsed).any())
        self._asked = asked
        self._has_news |= not self._inner_opt._has_sound_settings()
        saw_backward = self._may_learn and reducer.schedule.arrivals > 0
        is_shared = saw_backward and reducer.is_shared_with_other_reducers()
        return _Flag(
            _Flag.REFUSES * (reducer.refusal is not None)
            | _Flag.OUTDATED * reducer.is_outdated
            | _Flag.NEWS * self._has_news
            | _Flag.SAW_BACKWARD * saw_backward
            | _Flag.NO_OVERLAP * is_shared
        )

    def _rehearse(self, has_gradient: Mask) -> None:
        """Does all that can raise in a step, and nothing else."""
        reducer, inner = self._reducer, self._inner_opt
        try:
            with collectives.failing_together(self._layout.world):
                if reducer.refusal is not None:
                    raise reducer.refusal
                fit.require_wrappers()
                fit.require_grad_dtype(self._grad_dtype, self._parameters())
                clips = list(inner._attach_clips())
                fit.require_clips(clips, self._layout)
                fit.give_layout([*clips, self._guard], self._layout)
                inner._rehearse()
        except Exception:
            reducer.give_up_step()
            raise
        self._rehearsed, self._has_news = self._rehearsed | has_gradient, False

    @contextmanager
    def _supervising(self, has_gradient: Mask) -> Iterator[None]:
        given, every = self._inner_opt._supervision, self._lists()
        ends = zip(every, accumulate(map(len, every)), strict=True)
        positions = {id(each): slice(end - len(each), end) for each, end in ends}

        def gradients_of(lists: list[list[Tensor]]) -> Gradients:
            pairs = [given.slices.pairs(has_gradient, positions[id(each)]) for each in lists]
            return Gradients(pairs, ops.Source.PAIRS)

        given.guard, given.gradients_of = self._guard, gradients_of if given.slices.shared else None
        try:
            yield
        finally:
            given.guard = given.gradients_of = None

    def _share_overflow(self) -> None:
        """On other layouts the clip's all-reduce carries a GradScaler's flag."""
        inner, world = self._inner_opt, self._layout.world
        loss_scaling.restore(inner)
        flag = loss_scaling.overflow(inner)
        if flag is not None and world.nranks > 1 and is_pure_data_parallel(self._layout):
            own = flag if isinstance(flag, Tensor) else paddle.to_tensor([flag])
            anywhere = collectives.all_reduce(own.astype("int32").reshape([1]), world, largest=True)
            _paddle.set_skip_flag(inner, anywhere.astype("bool"))
