"""Defines the public `ClipGradByGlobalNorm`, with the hooks that Paddle and trainers call."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, TypeVar

import paddle
from paddle import Tensor

from paddle_moe import _checks, _warnings, ops
from paddle_moe._paddle.optimizers import (
    allow_no_gradients,
    fsdp_context,
    innermost,
    option_of,
    param_groups,
    set_option,
    skip_flag,
    stepped_parameters,
)
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import merged_rows
from paddle_moe._run_settings import InitialValues
from paddle_moe.adaptive import AdaptiveRule
from paddle_moe.clip.adaptive_state import RuleStates
from paddle_moe.clip.base import GlobalNormClipBase, clips_inside
from paddle_moe.clip.context import Gradients, Pair, StepContext, passed_on
from paddle_moe.clip.grad_norm import GradNorm
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.result import ClipResult, tell_scaler
from paddle_moe.clip.static import StaticClip
from paddle_moe.comm.collectives import Group
from paddle_moe.interop import group_clips, paddle_reducers
from paddle_moe.interop.context import clip_context, watch_paddle
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.topology import find_topology

_Optimizer = TypeVar("_Optimizer")


# Not a subclass of nn.ClipGradByGlobalNorm: fleet swaps those for a clip of its own.
class ClipGradForMOEByGlobalNorm(GlobalNormClipBase):
    """Clips gradients by the global norm of the unsharded model, on any parallel layout.

    Pass it to an optimizer as `grad_clip`, or call it on a list of (parameter, gradient) pairs.
    `ClipGradByGlobalNorm` is another name for this class, and its first four arguments are those of
    Paddle's MoE clip.

    It scales the gradients in place by `clip_norm / max(norm, clip_norm)`. The norm has the same
    bits on every rank, and is within 1e-6 of the exact value, or 1e-12 in float64. Only float64
    gradients can overflow it: a square past 1e308 counts as non-finite.

    - Gradients may be sparse or None. Those of parameters with `need_clip=False` are neither
      counted nor scaled.
    - A gradient that is listed twice counts once. Two that share only some of their elements raise
      an error.
    - All parameter groups that have this clip share one norm. A group with another `grad_clip`, or
      with None, is outside that norm.
    - To run code around the clip, subclass it and override `_dygraph_clip`, or wrap it in a
      `ClipGradBase` of your own. Either gets all groups in one call.
    - A call that raises has changed nothing, and the other ranks raise too.

    **Non-finite gradients.** Unless `nonfinite` is "propagate", the check also covers gradients
    with `need_clip=False`, replicas that another rank counts, and the optimizer's other groups.
    Under a `GradScaler`, an overflow on one rank always skips the step and lowers the loss scale on
    all ranks.

    On a GPU, "raise" waits for the device once a step, and so does "skip" in Paddle's optimizers.
    In ours, "skip" does not wait. Its warning comes four steps later, or when you read `last_norm`
    or `skipped_steps`. The warning uses the model's name for the parameter if this package has seen
    the model, as in `shard_model`, `create_param_groups` or a checkpoint, or has been given its
    `named_parameters()`.

    **The check of replicas.** The clip counts one replica of each gradient, and checks that the
    others are equal. It never overwrites a value to make them agree, and the check does not alter
    the norm. Under pure data parallelism it costs one all-reduce of a few numbers a step. On other
    layouts it travels in the norm's all-reduce.

    - It compares each gradient's sum of squares, within 1e-4, or 1e-2 in bf16 and fp16. With
      `norm_type` 1 or inf, it compares sums of magnitudes or largest magnitudes.
    - It misses different values with the same sum, and a gradient with under 1e-12 of the model's
      sum, or 1e-6 in bf16 and fp16. It leaves a non-finite step to `nonfinite`.
    - It also samples the weights and compares learning rates. If one rank alone loads weights,
      calls `set_lr` or steps its scheduler, all ranks raise within six steps.
    - In the first step it checks that all ranks have the same options, that the layout fits the
      model and fleet, that supposed shards differ, and that tied weights are equal.

    **Auto-parallel.** The norm of DistTensors follows from their placements alone, whatever their
    attributes or `is_expert_param_func` say, so give neither `layout` nor `moe_group`. A plain
    tensor beside them counts as a replica, and raises an error if its attributes make it an expert
    or a shard.

    **Static (PIR) programs.** `clip_norm` is fixed when the program is built. `last_norm` and
    `skipped_steps` are read from the global scope. There are no `norms`, no `last_factor`, and no
    warning for a skipped step. Our optimizers, Paddle's Adam and AdamW, and its SGD without weight
    decay skip a non-finite step. Under any other optimizer, such a step stops the program.

    Args:
        clip_norm: The max norm, which must be positive. With inf, the norm is only measured.
        is_expert_param_func: A function that says whether a parameter belongs to an expert. By
            default the parameter's attributes, such as `is_expert`, say that.
        moe_group: The process group whose ranks hold different experts, if there is no other
            parallelism. Dense gradients must be reduced already. Only the first rank's enter the
            norm.
        group_name: Has no effect, as in Paddle.
        layout: The parallel layout. With neither this nor `moe_group`, the clip takes the one that
            its parameters were sharded or reduced over, or else fleet's topology.
        norm_type: The order of the norm, which is 1, 2 or inf.
        nonfinite: What an inf or a NaN in a gradient does, on all ranks together. "skip" leaves out
            the step and warns, "raise" raises FloatingPointError, and "propagate" lets the value
            reach the weights.
        label_func: A function that gives each parameter one of `labels`, by which `norms` is then
            split. Like `is_expert_param_func`, it is called once for each parameter, and again when
            one of that parameter's attributes changes.
        labels: All labels that `label_func` can return, in the same order on every rank.
        verify: Whether to check the replicas. None checks wherever a layout, a `moe_group`, fleet
            or `DataParallel` says which ranks hold them. After the first three steps it raises four
            steps late on NCCL, so that no step waits. True always raises before any change, waits
            for the device, and takes all ranks for replicas if nothing says otherwise. False checks
            nothing.
        exact: Whether to add without rounding. `last_norm` and `norms` are then
            `math.sqrt(math.fsum(squares))` bit for bit, on any layout, device and number of
            threads. The 1-norm is exact in the same way, and the inf-norm always is. float64
            gradients raise an error.
        adaptive: A rule of `paddle_moe.adaptive`, or a list of different ones. They run in order,
            and `clip_norm` comes last.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, both `layout` and `moe_group` are given, or only
            one of `label_func` and `labels` is.
        NotImplementedError: A step runs under fleet's ZeRO stage 2 or 3, `paddle.distributed.fsdp`
            or Paddle's old static graphs. Or a static program has `exact`, `adaptive`, a sparse
            gradient, or over several ranks a layout, a `moe_group` or `verify=True`.

    Examples:
        >>> clip = ClipGradForMOEByGlobalNorm(2.5)
        >>> [(_, gradient)] = clip([(paddle.zeros([2]), paddle.to_tensor([3.0, 4.0]))])
        >>> clip.last_norm, gradient.tolist()
        (5.0, [1.5, 2.0])
    """

    # Auto-parallel sets this, and the groups to reduce over, when it passes ZeRO partitions.
    should_comm_on_shard_dim = False

    def __init__(
        self,
        clip_norm: float,
        is_expert_param_func: Callable[[Tensor], bool] | None = None,
        moe_group: Group | None = None,
        group_name: str = "default_moe_group",
        *,
        layout: Layout | None = None,
        norm_type: float = 2.0,
        nonfinite: Literal["skip", "raise", "propagate"] = "skip",
        label_func: Callable[[Tensor], str] | None = None,
        labels: Sequence[str] | None = None,
        verify: bool | None = None,
        exact: bool = False,
        adaptive: AdaptiveRule | Sequence[AdaptiveRule] | None = None,
    ) -> None:
        super().__init__()
        self._clip_norm = _checked_max_norm(clip_norm)
        self.initial_clip_norms = InitialValues(self._clip_norm)
        self.group_name = group_name
        self._options = ClipOptions(
            is_expert_param_func,
            moe_group,
            layout,
            norm_type,
            nonfinite,
            label_func,
            labels,
            verify,
            exact,
            adaptive,
        )
        self._static = StaticClip(self._options)
        self._start()

    def _start(self) -> None:
        """Makes the members that a copy or a pickle of the clip does not take along."""
        self.grad_norm = GradNorm(self._options)
        watch_paddle()
        self._late_attachment = group_clips.LateAttachment()

    def __getstate__(self) -> dict[str, Any]:
        kept = {k: v for k, v in vars(self).items() if k not in ("grad_norm", "_late_attachment")}
        return kept | {"_state": self.state_dict()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._start()
        self.set_state_dict(self.__dict__.pop("_state"))

    def __copy__(self) -> "ClipGradForMOEByGlobalNorm":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __str__(self) -> str:
        return f"Gradient Clip By GlobalNorm, global_norm={self.clip_norm:f}"

    @property
    def clip_norm(self) -> float:
        """The max norm. It can be set between steps."""
        return self._clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float) -> None:
        if (value := _checked_max_norm(value)) != self._clip_norm and self._static.is_built:
            raise RuntimeError(
                "This clip is part of a static program, whose clip_norm was fixed when it was "
                "built. Build the program again with a new clip."
            )
        self._clip_norm = value
        self.initial_clip_norms.note(value, has_stepped=self.grad_norm.last is not None)

    def state_dict(self) -> dict[str, Any]:
        """Returns what the clip keeps between steps.

        That is `skipped_steps`, the state of its adaptive rules, and `clip_norm` if the run has
        changed it. Only AdaGC's state differs between ranks.
        """
        with self.grad_norm.lock:
            rules = {"adaptive": self.grad_norm.rules.state_dict()} if self.adaptive else {}
        if self.initial_clip_norms.has_changed(self._clip_norm):
            rules["clip_norm"] = self.initial_clip_norms.state(self._clip_norm)
        return {"skipped_steps": self.skipped_steps} | rules

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the clip's state. With AdaGC, every rank must call it, with its own state.

        A `clip_norm` that the saved run had changed is restored, unless this clip was made with
        another value than the saved one was.

        Args:
            state_dict: What `state_dict()` has returned.

        Raises:
            ValueError: It is not a clip's state, or is that of other adaptive rules.
        """
        _checks.instance("state_dict", state_dict, Mapping, "a dict")
        given, known = set(map(str, state_dict)) - {"adaptive", "clip_norm"}, {"skipped_steps"}
        if problems := _checks.listing(missing=[*known - given], unexpected=sorted(given - known)):
            raise ValueError(f"This is not what a clip's state_dict() gives. {problems}")
        count = _checks.integer("skipped_steps", state_dict["skipped_steps"], least=0)
        rules = RuleStates(self.adaptive, state_dict.get("adaptive"))
        if self.adaptive and state_dict.get("adaptive") is None:
            _warnings.warn("The state is of a clip with no adaptive rule, so these start anew.")
        self._catch_up()
        if (saved := state_dict.get("clip_norm")) is not None:
            _checks.instance("The state's clip_norm", saved, Mapping, "what state_dict() gives")
            _checked_max_norm(saved.get("value"))
            self._clip_norm = self.initial_clip_norms.resume(saved, self._clip_norm)
        self.grad_norm.skips.count = count - self._static.skipped_steps()
        self.grad_norm.rules = rules

    def attach(self, optimizer: _Optimizer) -> _Optimizer:
        """Makes a Paddle optimizer with parameter groups clip by one norm a step.

        Paddle calls `grad_clip` once for each group. Without this call, the clip attaches itself in
        its first step, with a warning. Our optimizers need no `attach`.

        An optimizer without a clip gets this one. A group with a clip of its own keeps that.

        Args:
            optimizer: A Paddle optimizer, or a wrapper around one.

        Returns:
            The same optimizer.

        Raises:
            ValueError: The optimizer has another `grad_clip`, and no group has this one.
        """
        inner = innermost(optimizer)
        _checks.instance("optimizer", inner, paddle.optimizer.Optimizer, "a Paddle optimizer")
        groups, current = param_groups(inner), option_of(inner, {}, "grad_clip")
        given = (current, *(group.get("grad_clip") for group in groups))
        if not any(self in clips_inside(each) for each in given):
            if current is not None:
                raise ValueError(
                    f"The optimizer already has another grad_clip, a {type(current).__name__}. "
                    "Make it with grad_clip set to this clip."
                )
            set_option(inner, "grad_clip", self)
            for group in groups:
                group["grad_clip"] = group.get("grad_clip") or self
        group_clips.attach_all(groups)
        for each in (inner, optimizer):  # fleet's ZeRO leaves `inner` only this rank's partition
            paddle_reducers.keep_gradients_in_reach(p for p, _ in stepped_parameters(each))
        return optimizer

    @staticmethod
    def get_l2_norm_pow(
        params_grads: Iterable[Pair], sum_dtype: str | None = None
    ) -> tuple[Tensor, str] | tuple[None, None]:
        """Adds up the squares of this rank's gradients, without communication.

        As in Paddle, the dtype is float32 unless a gradient or `sum_dtype` is float64. With no
        `sum_dtype`, a sum that float32 cannot hold is float64 too.

        Args:
            params_grads: (parameter, gradient) pairs.
            sum_dtype: "float32", "float64" or None.

        Returns:
            The sum, of shape [1], and its dtype. (None, None) if there is no gradient.
        """
        if sum_dtype is not None:
            _checks.choice("sum_dtype", sum_dtype, ("float32", "float64"))
        pairs = _checks.sequence("params_grads", params_grads, of="(parameter, gradient) pairs")
        for pair in pairs:
            _checks.instance("Each of params_grads", pair, tuple | list, "a pair")
        gradients = [
            merged_rows(g) if isinstance(g, Tensor) and g.is_selected_rows() else g
            for p, g in pairs
            if g is not None and spec_of(p).clipped
        ]
        if not gradients:
            return None, None
        total = ops.squared_l2_norm(gradients).reshape([1])
        wide = sum_dtype == "float64" or any(g.dtype == paddle.float64 for g in gradients)
        if not wide and sum_dtype is None:
            value = total.item()
            wide = 0 < value < 2.0**-126 or 2.0**127 < value < math.inf
        return (total, "float64") if wide else (total.astype("float32"), "float32")

    def compute(self, gradients: Gradients, context: StepContext, scale: bool) -> ClipResult:
        if self.should_comm_on_shard_dim:
            self._use_auto_parallel_partitions()
        result = self.grad_norm.compute(gradients, context, self._clip_norm, scale)
        if "_global_norm" in self.__dict__:
            square = result.tensor[:1] ** 2
            self._global_norm(square, paddle.zeros_like(square))
        return result

    def is_plain(self) -> bool:
        return vars(self).keys().isdisjoint(_HOOKS) and _hooks_of(type(self)) == _OWN_HOOKS

    def _dygraph_clip(self, params_grads: Iterable[Pair]) -> list[Pair]:
        if "_comm_and_clip" in self.__dict__:
            squares = [paddle.zeros([1], "float64") for _ in range(2)]
            return self._comm_and_clip(params_grads, *squares)
        return self._clip_call(params_grads)

    def _clip_call(self, params_grads: Iterable[Pair]) -> list[Pair]:
        pairs: Any = params_grads
        if type(pairs) is not list:  # copying a long list would cost a tenth of the whole call
            pairs = _checks.sequence("params_grads", pairs, of="(parameter, gradient) pairs")
        context = passed_on.get() or clip_context()
        with self.grad_norm.lock:
            if context.optimizer is None:
                return self._clip_pairs(pairs, context)
            return self._late_attachment.run(pairs, context, self._clip_pairs)

    @without_auto_cast()
    def _clip_pairs(self, pairs: list[Pair], context: StepContext) -> list[Pair]:
        gradients, optimizer = Gradients([pairs], ops.Source.PAIRS), context.optimizer
        result = self.compute(gradients, context, scale=True)
        is_scaled = optimizer is not None and skip_flag(optimizer) is not None
        may_skip = self._options.skips_steps or is_scaled or context.guard is not None
        if may_skip and result.outcome.skip:
            if optimizer is not None:
                tell_scaler(optimizer, result, self.grad_norm)
                allow_no_gradients(optimizer)
            self._catch_up()
            return []  # which makes Paddle leave out the whole update, weight decay included
        if gradients.summed:
            pairs = [(p, gradients.summed.pop(id(p), g)) for p, g in pairs]
        return [each for each in pairs if each[1] is not None] if result.table.missing else pairs

    def _pir_clip(self, params_grads: Iterable[Pair]) -> list[Pair]:
        if self.exact or self.adaptive:
            raise NotImplementedError(
                "In a static program the clip takes neither exact nor adaptive. Use eager mode."
            )
        pairs = list(params_grads)
        by_placement = any(g is not None and g.is_dist() for _, g in pairs)
        topology = find_topology(list, self._options.layout, self.moe_group, self.verify)
        needs_ranks = topology.group and (self.verify or not topology.has_only_replicas)
        given = self._options.specifies_ranks
        if self.should_comm_on_shard_dim or (
            needs_ranks and (given or self.verify or not by_placement)
        ):
            raise NotImplementedError(
                "In a static program the clip follows DistTensor placements only, and not "
                "a layout, a moe_group, fleet, verify=True or fused ZeRO buffers. Leave those out "
                "for DistTensors, and use eager mode for plain tensors."
            )
        return self._static.build(pairs, self._clip_norm, clip_context().optimizer)

    def _static_clip(self, params_grads: Iterable[Pair]) -> list[Pair]:
        raise NotImplementedError(
            "paddle_moe's clip does not support Paddle's old static graphs. "
            "Use eager mode, or PIR, which is the default from Paddle 3.0 on."
        )

    def _global_norm(self, *squares: Tensor) -> None:
        """PaddleFormers' trainer wraps this, and logs the root of the sum of its arguments."""

    @without_auto_cast()
    def _comm_and_clip(self, params_grads: Iterable[Pair], *squares: Tensor) -> list[Pair]:
        """ERNIE's trainer wraps this, and afterwards logs the root of the sum of `squares`."""
        clipped = self._clip_call(params_grads)
        if self._last is not None:
            paddle.assign(self._last.tensor[:1] ** 2, squares[0])
        return clipped

    def _use_auto_parallel_partitions(self) -> None:
        if hasattr(self, "mp_group"):
            raise NotImplementedError(
                "Tensor fusion in dist.shard_optimizer hides which weights are split over "
                "'mp', so replicated ones would count several times. Turn tensor fusion off."
            )
        if type(fsdp_context()).__module__.startswith("paddle.distributed.fsdp."):
            raise NotImplementedError(
                "paddle.distributed.fsdp hides which weights are experts or tensor parallel in its "
                "flat buffers, so the norm could be wrong. Use DistributedOptimizer with "
                "Layout(sharding=...), or paddle.nn.ClipGradByGlobalNorm."
            )
        self.grad_norm.use_partitions_of(getattr(self, "sharding_group", None) or self.fsdp_group)


def _checked_max_norm(value: object) -> float:
    if (number := _checks.real("clip_norm", value)) > 0:
        return number
    effect = ", which would make every gradient 0" if number == 0 else ""
    raise ValueError(
        f"clip_norm is {number}{effect}. Use a positive number, or float('inf') to measure the "
        "norm without clipping."
    )


ClipGradByGlobalNorm = ClipGradForMOEByGlobalNorm
_HOOKS = ("__call__", "_dygraph_clip", "_comm_and_clip")
_hooks_of = attrgetter(*_HOOKS)
_OWN_HOOKS = _hooks_of(ClipGradByGlobalNorm)
