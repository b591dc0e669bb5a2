"""Keeps an optimizer's state: the fp32 master weights, and each rule's fields, such as moments."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.utils import unique_name

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup, StateTables
from paddle_moe._paddle.runtime import current_device, without_auto_cast
from paddle_moe._paddle.tensors import (
    contiguous,
    device_of,
    flat_view,
    from_numpy,
    is_freed,
    on_device,
    place_of,
    to_numpy,
    uninitialised,
)
from paddle_moe.comm.collectives import Group
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.state_tensor import StateTensor, reset_overwritten_master
from paddle_moe.optimizer.compact import CompactMaster
from paddle_moe.optimizer.update_rules import Field, Rule

Fields = dict[str, Tensor]  # of one parameter, with its "master"


class State:
    """Creates, partitions, casts and renames state tensors, in the `tables` that fleet reads."""

    gives_views = False

    def __init__(self, rule: Rule, tables: StateTables) -> None:
        self.rule, self.tables = rule, tables
        self.spans: Mapping[str, range] = {}  # a new one whenever ZeRO partitions anew
        self.sliced: list[tuple[Group, list[Tensor]]] = []  # partitioned over each ZeRO group
        self.zero_groups: dict[bool, Group] = {}  # by whether a parameter is an expert's
        self.owner = ""  # the rank and the layout that the partitions are for
        self.waiting: dict[str, Fields] = {}  # by name: loaded, for state that is yet to be made
        self.compact: dict[str, CompactMaster] = {}  # by name, and out of others' sight
        self.is_distributed = self.has_grown = self.has_pending_masters = False
        tables.lacks_bfloat16_masters = rule.has_compact_masters

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"sliced": [], "zero_groups": {}}  # groups belong to their ranks

    def note_partitioned(self, parameters: list[Tensor]) -> None:
        """Takes the parameters whose state the ranks have between them, alike on all."""
        self.sliced = [
            (group, own)
            for kind, group in sorted(self.zero_groups.items())
            if group.nranks > 1 and (own := [p for p in parameters if spec_of(p).expert == kind])
        ]

    def of(self, parameter: Tensor) -> Fields:
        """Returns a parameter's fields as they are stored, so "master" may be a remainder."""
        own = {field: held[key] for field, (held, key) in self.tables.entries(parameter).items()}
        compact = self.compact.get(parameter.name)
        return own if compact is None else {"master": compact.remainder} | own

    def whole(self, parameter: Tensor) -> Fields:
        compact = self.compact.get(parameter.name)
        return self.of(parameter) | ({} if compact is None else {"master": compact.whole()})

    def dicts(self) -> list[dict[str, Any]]:
        return [*self.tables.dicts(), self.compact]

    def compacts(self, parameter: Tensor) -> bool:
        is_wanted = self.rule.has_compact_masters and self.tables.wants_masters
        return is_wanted and parameter.dtype == paddle.bfloat16

    def commit(self) -> None:
        """Writes back the compact master weights that were lent out or loaded, before an update."""
        for each in self.compact.values():
            if self.compacts(each.parameter) and not is_freed(each.parameter):
                each.commit()
        self.has_pending_masters = False

    def stepped_part(self, parameter: Tensor) -> Tensor:
        span, weight = self.spans.get(parameter.name), parameter.detach()
        return weight if span is None else flat_view(weight, span)

    @without_auto_cast()
    def create(self, parameter: Tensor, group: ParamGroup, lazy: bool = False) -> None:
        self._follow_cast(parameter)
        part, tables = self.stepped_part(parameter), self.tables
        if tables.uses_master(parameter) and parameter.name not in tables.masters:
            self._add_master(parameter, unique_name.generate(f"{parameter.name}_fp32_master"))
        if self.compacts(parameter) and parameter.name not in self.compact:
            self._add_compact_master(parameter)
        elif self.compacts(parameter):  # a trainer may have made it for a proxy of that name
            self.compact[parameter.name].parameter = parameter
        owner = tables.masters[parameter.name] if tables.uses_master(parameter) else parameter
        device = current_device() if part.is_dist() else device_of(part)
        for field in self.rule.fields_of(parameter):
            held = tables.accumulators[tables.prefix + field.name]
            if owner.name not in held:
                made = held[owner.name] = _new(field, group, part, owner.dtype, device, lazy)
                made.name = unique_name.generate(f"{owner.name}_{tables.prefix}{field.name}")
                made.persistable = self.has_grown = True
                tables.names.append(made.name)
            elif field.is_scalar and not part.is_dist():  # Paddle keeps them on the host
                self.replace(parameter, field.name, on_device(held[owner.name], device))
            # After a cast to or from float64, or a load of state that was kept in another type.
            if held[owner.name].dtype != (dtype := field.dtype_beside(owner.dtype)):
                self.replace(parameter, field.name, held[owner.name].astype(dtype))
        if (loaded := self.waiting.get(parameter.name)) is not None:
            self.write(parameter, loaded)
            del self.waiting[parameter.name]

    def write(self, parameter: Tensor, values: Mapping[str, Tensor]) -> None:
        """Sets the existing fields. A value is of this rank's partition, its shard, or whole."""
        span, shard = self.spans.get(parameter.name), spec_of(parameter).shard
        for field, tensor in self.of(parameter).items():
            if (value := values.get(field)) is None or value is tensor:
                continue
            if tensor.is_dist() or value.is_dist():
                tensor.set_value(value)
                continue
            if shard and tuple(value.shape) == shard.whole_shape != tuple(parameter.shape):
                value = from_numpy(shard.take(to_numpy(value), parameter.shape), value)
            value = on_device(contiguous(value), device_of(tensor))
            if span is not None and value.size == parameter.size and tensor.size == len(span):
                value = flat_view(value, span) if value.size != tensor.size else value
            require_size(parameter, field, value, {int(tensor.size)})
            if field == "master" and (compact := self.compact.get(parameter.name)):
                ops.copy_scale_add(
                    value, wide := uninitialised(value.shape, "float32", device_of(value))
                )
                compact.load(to_numpy(wide))
                self.has_pending_masters = True
            elif tensor.size:
                ops.copy_scale_add(value, tensor)

    def assign(self, parameter: Tensor, values: Mapping[str, Tensor]) -> None:
        """Makes its state anew, for the partition that it has now."""
        self.drop(parameter)
        if self.rule.switches_for(parameter, values):  # which only other ranks had loaded
            self.rule.switch(parameter)
        if values and self.spans.get(parameter.name) != range(0):
            if values.keys() == {"master"} and self.rule.fields:
                return
            self.create(parameter, {})
            self.write(parameter, values)

    def replace(self, parameter: Tensor, field: str, tensor: Tensor) -> None:
        held, key = self.tables.entries(parameter)[field]
        if tensor is not held[key]:
            tensor.name, held[key] = held[key].name, tensor

    def drop(self, parameter: Tensor) -> None:
        for held, key in self.tables.entries(parameter).values():
            del held[key]
        self.waiting.pop(parameter.name, None)
        self.compact.pop(parameter.name, None)

    def tensors(
        self, parameter: Tensor, shape: Sequence[int] | None = None
    ) -> dict[str, StateTensor]:
        if shape is None:
            self._follow_cast(parameter)
        span, sizes = self.spans.get(parameter.name), list(shape or parameter.shape)
        scalars, axes = {f.name for f in self.rule.fields if f.is_scalar}, tuple(range(len(sizes)))
        compact = {"master": self.compact.get(parameter.name)}
        self.has_pending_masters |= bool(self.compact)
        return {
            field: StateTensor(tensor, axes, span, compact.get(field))
            if field not in scalars and (span is not None or list(tensor.shape) == sizes)
            else StateTensor(tensor, (None,) * tensor.ndim)
            for field, tensor in self.of(parameter).items()
        }

    def before_saving(self, parameter: Tensor, group: ParamGroup) -> None:
        if parameter.name in self.waiting:
            self.create(parameter, group)
        self._follow_cast(parameter)
        master = self.of(parameter).get("master")
        if master is not None and not parameter.is_dist() and not self.compacts(parameter):
            reset_overwritten_master(master, self.stepped_part(parameter))

    def forget_pending(self) -> None:
        self.waiting.clear()

    def undoer(self) -> Callable[[], None]:
        return self.tables.undoer(self.waiting, self.compact)

    def rename(self, old: str, new: str) -> None:
        """Follows a deep copy, whose parameters have new names."""
        if (master := self.tables.masters.pop(old, None)) is not None:
            self.tables.masters[new], key = master, _before_copying(master.name)
            master.name = new + key.removeprefix(old)
            self._move_fields(key, master.name)
        self._move_fields(old, new)
        if old in self.compact:
            self.compact[new] = self.compact.pop(old)
        for field, tensor in self.waiting.pop(old, {}).items():
            tensor.name = new + _before_copying(tensor.name).removeprefix(old)
            self.waiting.setdefault(new, {})[field] = tensor

    def _follow_cast(self, parameter: Tensor) -> None:
        """Adds or drops the master. One that stayed would undo these steps after a cast back."""
        name, masters = parameter.name, self.tables.masters
        if not self.compacts(parameter):
            self.compact.pop(name, None)
        elif name not in self.compact and self.of(parameter):
            self._add_compact_master(parameter)
        elif name in masters:
            raise NotImplementedError(
                f"Something else keeps a float32 master weight of '{spec_of(parameter).name}' in "
                "this optimizer, which compact_state would not update. Leave out compact_state."
            )
        if (name in masters) == self.tables.uses_master(parameter):
            return
        if name not in masters and not self.of(parameter):
            return
        if parameter.is_dist() and self.of(parameter):
            raise NotImplementedError(
                f"Parameter '{spec_of(parameter).name}' is a DistTensor, and has been cast since "
                "its last step, which its master weight cannot follow. Make a new optimizer."
            )
        if name in masters:
            self._move_fields(masters.pop(name).name, name)
        else:
            self._add_master(parameter, f"{name}_fp32_master_0")

    def _add_master(self, parameter: Tensor, name: str) -> None:
        part = self.stepped_part(parameter)
        if part.is_dist() or not part.is_contiguous():
            master = part.astype("float32")
        else:
            master = uninitialised(part.shape, "float32", device_of(part))
            if 0 not in part.shape:
                ops.copy_scale_add(part, master)
        master.name, self.tables.masters[parameter.name], self.has_grown = name, master, True
        self._move_fields(parameter.name, name)

    def _add_compact_master(self, parameter: Tensor) -> None:
        """It takes the place of a whole one, if there is that."""
        if parameter.is_dist():
            raise NotImplementedError(
                f"Parameter '{spec_of(parameter).name}' is a DistTensor, whose master weight "
                "cannot be compact. Pass use_lowprecision_moment=True in place of compact_state."
            )
        name = parameter.name
        self.compact[name] = CompactMaster(parameter, self.spans.get(name))
        if (master := self.tables.masters.pop(name, None)) is not None:
            self._move_fields(master.name, name)
            self.write(parameter, {"master": master})

    def _move_fields(self, old: str, new: str) -> None:
        for held in self.tables.accumulators.values():
            if old in held:
                held[new] = held.pop(old)
                held[new].name = new + _before_copying(held[new].name).removeprefix(old)


def require_size(parameter: Tensor, field: str, value: Tensor, sizes: set[int]) -> None:
    if math.prod(value.shape) not in sizes:
        raise ValueError(
            f"The state_dict's {field} of '{spec_of(parameter).name}' has the shape "
            f"{list(value.shape)}, where {min(sizes)} elements belong. Load that of this model."
        )


def _new(
    field: Field, group: ParamGroup, part: Tensor, dtype: object, device: int, lazy: bool
) -> Tensor:
    dtype = field.dtype_beside(dtype)
    start = (
        given if isinstance(given := group.get(field.start_option), numbers.Real) else field.start
    )
    if field.is_scalar:
        return paddle.to_tensor([float(start)], dtype, place_of(device))
    if start:
        return uninitialised(part.shape, dtype, device).fill_(start)
    return (uninitialised if lazy else ops.zeros)(part.shape, dtype, device)


def _before_copying(name: str) -> str:
    """A tensor's deep copy has a suffix, which a parameter's has too, in the middle."""
    start, suffix, number = name.rpartition("_deepcopy_")
    return start if suffix and number.lstrip("_").isdecimal() else name
