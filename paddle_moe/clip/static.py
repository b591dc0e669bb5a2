"""Builds gradient clipping into a static (PIR) program."""

from collections import defaultdict
from typing import Any

import paddle
import paddle.distributed as dist

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ShowsTables, set_skip_flag, skip_flag
from paddle_moe._paddle.runtime import is_static_value, new_persistable, read_persistable
from paddle_moe.clip.options import ClipOptions
from paddle_moe.layout import meshes
from paddle_moe.layout.spec import spec_of


class StaticClip:
    """Adds the clip's ops to a program, and reads back its norm and count of skipped steps."""

    def __init__(self, options: ClipOptions) -> None:
        self._order = options.order
        self._nonfinite = options.nonfinite
        self._norm_name = self._skips_name = ""

    @property
    def is_built(self) -> bool:
        return bool(self._norm_name)

    def last_norm(self) -> float | None:
        norm = read_persistable(self._norm_name) if self._norm_name else None
        return None if norm is None or norm < 0 else norm

    def skipped_steps(self) -> int:
        return int((self._skips_name and read_persistable(self._skips_name)) or 0)

    def build(self, params_grads: list[Any], clip_norm: float, optimizer: Any) -> list[Any]:
        pairs = [(p, _dense(g)) for p, g in params_grads if g is not None]
        clipped = [index for index, (p, _) in enumerate(pairs) if spec_of(p).clipped]
        if not clipped:
            return pairs
        pairs = [(p, _reduced(g)) for p, g in pairs]
        total = self._total([pairs[index][1] for index in clipped])
        unclipped = [g for p, g in pairs if not spec_of(p).clipped]
        skips = self._nonfinite != "propagate"
        if unclipped and skips:
            total = total + 0 * _beside(self._total(unclipped), total)  # NaN, unless finite
        norm, factor, bad = ops.clip_result_in_program(total, clip_norm, self._order, skips)
        kept_norm, self._norm_name = new_persistable("paddle_moe_norm", -1.0, like=norm)
        paddle.assign(norm, kept_norm)
        if self._nonfinite == "raise":
            paddle.static.nn.control_flow.Assert(paddle.logical_not(bad), [norm])
        for indices in _by_placement({index: pairs[index][1] for index in clipped}):
            gradients = [pairs[index][1] for index in indices]
            scaled = ops.scale_in_program(gradients, _beside(factor, gradients[0]))
            for index, gradient in zip(indices, scaled, strict=True):
                pairs[index] = (pairs[index][0], gradient)
        return self._skipping(pairs, bad, optimizer) if self._nonfinite == "skip" else pairs

    def _total(self, gradients: list[Any]) -> Any:
        """The total, by one op for each placement. In a mixed list, replicas would be copied."""
        total = None
        for indices in _by_placement(dict(enumerate(gradients))):
            part = _reduced(ops.norm_power_in_program([gradients[i] for i in indices], self._order))
            if total is None:
                total = part
            elif self._order == ops.Order.MAX:
                total = paddle.maximum(total, _beside(part, total))
            else:
                total = total + _beside(part, total)
        return total

    def _skipping(self, pairs: list[Any], bad: Any, optimizer: Any) -> list[Any]:
        added = bad.astype("float64")
        skips, self._skips_name = new_persistable("paddle_moe_skips", 0.0, like=added)
        paddle.assign(skips + added, skips)
        if isinstance(optimizer, paddle.optimizer.Adam | paddle.optimizer.AdamW | ShowsTables):
            flag, earlier = bad.reshape([1]), skip_flag(optimizer)
            if is_static_value(earlier) and _same_program(earlier, flag):
                flag = paddle.logical_or(flag, earlier.reshape([1]))
            set_skip_flag(optimizer, flag)
            return pairs
        has_decay = any(getattr(each, "regularizer", None) for each, _ in pairs)
        is_plain = type(optimizer) is paddle.optimizer.SGD and not getattr(
            optimizer, "regularization", None
        )
        if optimizer is not None and (has_decay or not is_plain):  # zeros would still move it
            paddle.static.nn.control_flow.Assert(paddle.logical_not(bad), [bad])
        return [(p, paddle.where(_beside(bad, g), paddle.zeros_like(g), g)) for p, g in pairs]


def _same_program(first: Any, second: Any) -> bool:
    return first.block.program == second.block.program


def _dense(gradient: Any) -> Any:
    if gradient.is_selected_row_type():
        raise NotImplementedError(
            "In a static program the clip takes no sparse gradient. "
            "Use sparse=False, or eager mode."
        )
    return gradient


def _by_placement(gradients: dict[int, Any]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, gradient in gradients.items():
        how = gradient.dist_attr() if gradient.is_dist() else None
        key = how and (str(how.process_mesh), frozenset(how.dims_mapping) - {-1})
        groups[key].append(index)
    return list(groups.values())


def _reduced(value: Any) -> Any:
    return meshes.reduced(value) if value.is_dist() else value


def _beside(scalar: Any, value: Any) -> Any:
    """Moves a replicated scalar to the mesh of another pipeline stage."""
    if not (scalar.is_dist() and value.is_dist()) or scalar.process_mesh == value.process_mesh:
        return scalar
    return dist.reshard(scalar, value.process_mesh, [dist.Replicate()] * value.process_mesh.ndim)
