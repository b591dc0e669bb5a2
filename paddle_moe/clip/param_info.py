"""Decides, once for each parameter, how its gradient enters the norm and the replica checksum."""

import math
from typing import Any, NamedTuple
from zlib import crc32

from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.tensors import local_shard, merged_rows, stored_rows
from paddle_moe.clip.adaptive_state import History, Slots, count_of
from paddle_moe.clip.context import StepContext
from paddle_moe.clip.options import ClipOptions
from paddle_moe.clip.result import TotalsFormat
from paddle_moe.layout import meshes
from paddle_moe.layout.grid import Placement, Ranks
from paddle_moe.layout.replica_check import HALF_TOLERANCE, tolerance_for
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.layout.topology import ByFlatPartitions, ByMesh, Topology

_LEFT_OUT = -1
_NO_TAG = 2**31 - 1


class ParamClipInfo(NamedTuple):
    """Says how to clip one gradient. The extension caches it, and reads the first five fields."""

    subtotal: int  # that its squares are added to
    tag: int  # by which a kernel reports a gradient that is not finite
    scaled: bool
    coefficient: float  # in the gradients' replica checksum
    slots: Slots
    spec: Spec
    replicas: tuple[Ranks, ...]
    tolerance: float


Substitute = tuple[Any, Tensor, ParamClipInfo]  # a dense tensor for a sparse or distributed one


class ParamClipInfoMaker:
    """Makes the ParamClipInfo when the extension meets a new or changed parameter."""

    def __init__(self, options: ClipOptions, topology: Topology) -> None:
        self.format = TotalsFormat(options, topology.group)
        self.history: History | None = None
        self.context: Any = None  # during a step
        self.checks: Any = None  # of that step, once a parameter has needed them
        self.made = 0
        self._options, self._topology = options, topology
        self._coefficients: dict[tuple[Ranks, ...], int] = {}

    def __call__(
        self, given: Any, group: int = 0, placement: Placement | None = None
    ) -> ParamClipInfo:
        """`given` is a parameter or its ZeRO partition. `placement` overrides the topology's."""
        options, context = self._options, self.context
        self.checks = self.checks or context.reducer_checks(context, options, self._topology)
        parameter = context.callers.fleet.unsplit.get(getattr(given, "name", ""), given)
        spec, self.made = spec_of(parameter), self.made + 1
        self.checks.require_reduced(parameter, given, spec)
        tag, tolerance = self.made % _NO_TAG, tolerance_for(parameter)
        if not spec.clipped and not options.skips_nonfinite:
            return ParamClipInfo(_LEFT_OUT, tag, False, 0, Slots(), spec, (), tolerance)
        spec = spec if options.is_expert_param_func is None else options.spec_of(parameter)
        if placement is None:
            if isinstance(self._topology, ByMesh) and self._topology.group is not None:
                _require_replica_if_plain(parameter, spec)
            placement = self._topology.placement(spec)
            self.checks.require_unmixed(parameter, spec, placement)
        subtotal = self._subtotal(parameter, spec) if spec.clipped else self.format.watched
        subtotal = subtotal if placement.counts and spec.enters_norm else self.format.watched
        coefficient = self.coefficient(placement.copies) * round(HALF_TOLERANCE / tolerance)
        slots = self._slots(parameter, given, spec, context)
        notes = spec, placement.copies, tolerance
        return ParamClipInfo(subtotal, tag, spec.clipped, coefficient, slots, *notes)

    def coefficient(self, replicas: tuple[Ranks, ...]) -> int:
        """Returns this rank's coefficient in a checksum, in which those of replicas add up to 0.

        They are uneven, or two opposite faults could cancel.
        """
        if replicas not in self._coefficients:
            later = [64 + crc32(repr((e, len(replicas))).encode()) % 16 for e in replicas[1:]]
            every = zip(replicas, [-sum(later), *later], strict=False)
            self._coefficients[replicas] = sum(c for e, c in every if self._topology.rank in e)
        return self._coefficients[replicas]

    def local_shard(
        self, parameter: Any, gradient: Tensor, summed: dict[int, Tensor]
    ) -> list[Substitute]:
        """The substitute for a DistTensor. A partial one is summed first, and put into `summed`."""
        if id(parameter) in summed:
            return []
        if (whole := meshes.reduced(gradient)) is not gradient:
            summed[id(parameter)] = whole
        placement = Placement.of_whole_replicas(meshes.holders_of(whole), self._topology.rank)
        info = self(parameter, placement=placement if isinstance(self._topology, ByMesh) else None)
        if (shard := local_shard(whole)) is None:
            return []
        if info.slots.size:  # AdaGC counts the experts of the whole stack
            size = math.prod(shard.shape[1:])
            slots = info.slots._replace(size=size, begin=size * meshes.first_row(whole))
            info = info._replace(slots=slots)
        return [(parameter, shard, info)]

    def sparse_rows(
        self, parameter: Any, gradient: Tensor, info: ParamClipInfo
    ) -> list[Substitute]:
        """Repeated rows add up before they are squared, but are scaled where they lie."""
        if not gradient.is_selected_rows():
            return [(parameter, gradient, info)]  # for the extension to raise, by name
        if info.slots.size:
            raise NotImplementedError(
                f"Parameter '{info.spec.name}' is_stacked, but its gradient is sparse, so AdaGC "
                "cannot tell its experts apart. Use sparse=False."
            )
        merged = self(parameter)._replace(scaled=False)
        stored = self(parameter)._replace(subtotal=self.format.watched, coefficient=0, replicas=())
        return [
            (parameter, merged_rows(gradient), merged),
            (parameter, stored_rows(gradient), stored),
        ]

    def _slots(self, parameter: Any, given: Any, spec: Spec, context: StepContext) -> Slots:
        if (history := self.history) is None or not spec.clipped:
            return Slots()
        _checks.instance("For AdaGC, each parameter", parameter, Tensor, "a paddle.Tensor")
        if isinstance(self._topology, ByFlatPartitions):
            raise NotImplementedError(
                f"AdaGC cannot tell the tensors or experts in '{spec.name}' apart, since "
                "auto-parallel has fused them. Turn tensor fusion off, or use ZClip."
            )
        if len(span := history.spans.get(parameter.name, range(0))) != count_of(spec):
            history.lacks_some = True
            return Slots()
        begin = (context.spans or {}).get(parameter.name, range(0)).start
        if given is not parameter and spec.stacked:
            begin = (given.data_ptr() - parameter.data_ptr()) // parameter.element_size()
        return Slots.of(spec, span.start, begin)

    def _subtotal(self, parameter: Any, spec: Spec) -> int:
        label_func, labels = self._options.label_func, self._options.labels
        label = spec.label if label_func is None else label_func(parameter)
        if label not in labels:
            raise ValueError(
                f"label_func gives {_checks.shown(label)} for parameter '{spec.name}'. "
                f"Add it to labels={labels}."
            )
        return self.format.subtotal(label, spec.label == "expert")


def _require_replica_if_plain(parameter: Any, spec: Spec) -> None:
    """Raises for a plain tensor beside DistTensors that may differ between the ranks."""
    is_marked = spec.split or (spec.expert and not spec.all_experts)
    if is_marked and isinstance(parameter, Tensor) and not parameter.is_dist():
        raise ValueError(
            f"Parameter '{spec.name}' is a shard or an expert's by its attributes, but is a plain "
            "tensor beside DistTensors, so the clip cannot tell which ranks hold what. Give it "
            "placements with dist.shard_tensor or dist.shard_layer."
        )
