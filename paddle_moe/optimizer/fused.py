"""The step that the three optimizers share. This is where they hook into Paddle's.

Parameters go one of two ways. Most are updated where they lie, by one call to the extension. The
rest (DistTensors, sparse or strided tensors, regularizers of the user's) go through Paddle's own
pass, whose per-tensor hook queues them for one more call, or leaves the sparse ones to Paddle.
"""

from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor

from paddle_moe import _checks, _paddle, ops
from paddle_moe.clip import ClipGradForMOEByGlobalNorm
from paddle_moe.clipping import attachment
from paddle_moe.clipping.engine import Step
from paddle_moe.optimizer import registered, state
from paddle_moe.optimizer.queue import Queue
from paddle_moe.optimizer.state import Group

# A mixin, which comes before a Paddle optimizer in the bases.
_Base: Any = paddle.optimizer.Optimizer if TYPE_CHECKING else object


class Fused(_Base):
    _op_name: str
    _takes_skip_flag = True  # in a static program, where the clip looks for this

    def _start_fusing(self) -> None:
        rule = ops.Rule.AMSGRAD if state.has_amsgrad(self) else ops.Rule.ADAM
        rule = rule if state.is_adam(self) else ops.Rule.SGD
        self._updater = ops.Updater(rule)
        self._queue = Queue(rule)
        self._functions = state.functions_of(self)
        groups = _paddle.param_groups(self)
        for group in groups:
            if isinstance(
                clip := attachment.behind(group["grad_clip"]), ClipGradForMOEByGlobalNorm
            ):
                attachment.attach(clip, groups)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_updater", "_queue")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._start_fusing()

    @paddle.no_grad()
    def step(self) -> None:
        """Clips and updates every parameter that has a gradient, or a `main_grad`."""
        if not self._can_fuse():
            return super().step()
        groups = _paddle.param_groups(self)
        by_clip: dict[Any, list[tuple[Group, list[Any]]]] = {}
        for group in groups or [{}]:
            clip = attachment.behind(group["grad_clip"]) if group else self._grad_clip
            parameters = group["params"] if group else self._parameter_list
            by_clip.setdefault(clip, []).append((group, parameters))
        source = ops.Source.MAIN_GRAD_FIRST
        for clip, members in by_clip.items():
            chosen, lists = [group for group, _ in members], [each for _, each in members]
            if clip is None or isinstance(clip, ClipGradForMOEByGlobalNorm):
                self._update(chosen, lists, source, clip)
            else:  # as Paddle calls it: group by group
                self._update(chosen, [list(clip(_pairs(each))) for each in lists], ops.Source.PAIRS)
        return None

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        """`minimize` and fleet's wrappers come in here, with one group at a time."""
        if not self._can_fuse():
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        group = params_grads if isinstance(params_grads, dict) else {}
        pairs = list(group["params"] if group else params_grads)
        clip = group["grad_clip"] if group else self._grad_clip
        source = ops.Source.PAIRS
        with paddle.no_grad():
            if isinstance(clip, ClipGradForMOEByGlobalNorm) and not group:
                self._update([group], [pairs], source, clip)
            else:
                self._update([group], [pairs if clip is None else list(clip(pairs))], source)
        return []

    def _can_fuse(self) -> bool:
        return paddle.in_dynamic_mode() and not _paddle.optimizer_has_detour()

    def _update(
        self,
        groups: list[Group],
        lists: list[list[Any]],
        source: ops.Source,
        clip: ClipGradForMOEByGlobalNorm | None = None,
    ) -> None:
        try:
            left_out = self._load(groups, lists, source)
        except Exception:
            if clip is not None:
                clip._engine.tell_others_of_refusal()
            raise
        # Paddle's pass cannot take the factor, so if it is needed, the clip scales as usual.
        step = None if clip is None else clip._run(lists, source, scale=bool(left_out))
        if left_out and clip is not None and step is not None and clip._engine.is_skipped(step):
            return
        flag = _paddle.skip_flag(self)
        if isinstance(flag, Tensor):
            flag = _paddle.local_shard(flag)
        elif flag:
            return
        verdict = None if step is None or left_out else step.verdict
        self._updater.run(float(self.get_lr()), verdict, flag if isinstance(flag, Tensor) else None)
        if left_out:
            self._update_by_paddles_pass(groups, left_out, step)

    def _load(
        self, groups: list[Group], lists: list[list[Any]], source: ops.Source
    ) -> list[tuple[Tensor, Tensor, int]]:
        def ask(parameter: Tensor, index: int) -> state.Recipe | None:
            if not state.has_fused_form(self, parameter):
                return None
            _checks.has_storage(f"Parameter '{parameter.name}'", parameter)
            _paddle.create_state(self, parameter, groups[index])
            own = state.on_device_of(self, parameter)
            return state.recipe_for(self, parameter, own, state.regularizer_of(self, parameter))

        if (functions := state.functions_of(self)) != self._functions:
            self._functions = functions
            self._updater.forget()
        settings = [state.settings_of(self, group) for group in groups]
        left_out = self._updater.load(
            lists, source, ask, settings, lambda: state.containers_of(self)
        )
        for parameter, gradient, _ in left_out:
            if gradient.is_selected_rows():
                self._check_sparse(parameter)
        return left_out

    def _check_sparse(self, parameter: Tensor) -> None:
        regularized = state.is_adam(self) and self.regularization is not None
        if regularized or state.rate_ratio(self, parameter) != 1:
            option = "weight_decay" if regularized else "lr_ratio"
            raise RuntimeError(
                f"Parameter '{parameter.name}' has a sparse gradient, for which Paddle's Adam has "
                f"no {option}. Leave out {option}, or use sparse=False."
            )

    def _update_by_paddles_pass(
        self, groups: list[Group], left_out: list[tuple[Tensor, Tensor, int]], step: Step | None
    ) -> None:
        reduced = step.reduced if step else {}
        for index, group in enumerate(groups):
            pairs = [(p, reduced.pop(id(p), g)) for p, g, home in left_out if home == index]
            pairs = self.append_regularization_ops(pairs, self.regularization)
            if pairs:
                self._create_optimization_pass({**group, "params": pairs} if group else pairs)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        group = param_and_grad if isinstance(param_and_grad, dict) else {}
        parameter, gradient = group["params"] if group else param_and_grad
        if paddle.in_dynamic_mode() and not gradient.is_selected_rows():
            self._queue.add(self, parameter, gradient, group)
            if hasattr(parameter, "last_idx"):  # Paddle is about to all-gather it
                self._queue.flush(self)
        elif registered.fits(self, parameter, gradient):
            registered.append_update(self, parameter, gradient, group)
        elif paddle.in_dynamic_mode() and isinstance(self, paddle.optimizer.AdamW):
            self._sparse_adamw(block, param_and_grad, parameter, gradient, group)
        elif state.rate_ratio(self, parameter) != 1 and _paddle.current_device() == _paddle.HOST:
            raise NotImplementedError(
                f"Parameter '{parameter.name}' needs Paddle's own op in this program, which has no "
                "lr_ratio on the CPU. Give it a ratio of 1."
            )
        else:
            return super()._append_optimize_op(block, param_and_grad)
        return None

    def _sparse_adamw(
        self, block: Any, param_and_grad: Any, parameter: Tensor, gradient: Tensor, group: Group
    ) -> None:
        """Paddle's AdamW kernel misreads a sparse gradient as a dense one. Its Adam does not."""
        if not group.get("lazy_mode", self._lazy_mode):
            self._queue.add(self, parameter, _paddle.rows_as_dense(gradient, parameter), group)
            return
        own = state.of(self, parameter)
        recipe = state.recipe_for(self, parameter, own, regularizer=None)
        decay = recipe.decays * state.settings_of(self, group)[0]
        weights = [each for each in (parameter, own.master) if each is not None]
        ops.scale_(weights, 1 - self.get_lr() * recipe.rate_scale * decay)
        paddle.optimizer.Adam._append_optimize_op(self, block, param_and_grad)

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        self._queue.flush(self)
        super()._finish_update(block, parameters_and_grads)

    def _add_accumulator(self, name: str, param: Tensor, dtype: Any = None, **options: Any) -> Any:
        if name.endswith("pow_acc") and dtype in _paddle.HALF_TYPES:
            dtype = paddle.float32  # 0.999 is 1 in bfloat16
        return super()._add_accumulator(name, param, dtype, **options)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().set_state_dict(state_dict)
        self._updater.forget()


def _pairs(parameters: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    found = ((p, _paddle.gradient_of(p)) for p in parameters if not p.stop_gradient)
    return [(parameter, gradient) for parameter, gradient in found if gradient is not None]
