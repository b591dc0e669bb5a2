"""Converts between our State and Paddle's `state_dict`, with or without master weights in either.

Paddle's keys are `<parameter>[_fp32_master_<n>]_<field>_<n>`, with counters that differ by process.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import copy_of, is_freed
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.state import Fields, State, require_size

_NO_TENSORS = ("master_weights", "LR_Scheduler", "slices", "sliced")


def to_state_dict(state: State) -> dict[str, Any]:
    """Returns the state under Paddle's keys. Compact master weights come in fp32, on the host."""
    masters, waiting = state.tables.masters, state.waiting.items()
    if state.rule.has_compact_masters:
        masters = masters | {name: own["master"] for name, own in waiting if "master" in own}
        for name, each in state.compact.items():
            if state.compacts(each.parameter):
                masters[name], state.has_pending_masters = each.lend(), True
                masters[name].name = f"{name}_fp32_master_0"
    held = [each for tensors in state.tables.accumulators.values() for each in tensors.values()]
    held += [each for _, own in waiting for field, each in own.items() if field != "master"]
    return {each.name: each for each in held} | ({"master_weights": masters} if masters else {})


class Loading:
    """Reads and validates a `state_dict`. Only `apply` changes the optimizer."""

    def __init__(self, state: State, parameters: list[Tensor], saved: Mapping[str, Any]) -> None:
        _checks.instance("state_dict", saved, Mapping, "a dict")
        spans = {name: range(*each) for name, each in saved.get("slices", {}).items()}
        self._state, self._parameters = state, {each.name: each for each in parameters}
        self._spans = spans or state.spans
        self._moved = {name for name, _ in self._spans.items() ^ state.spans.items()}
        self._sliced = self._sliced_by_this_rank(saved.get("sliced"))
        if self._moved and self._sliced is None and not self._are_regrouped_experts():
            raise ValueError(
                "The state_dict has the ZeRO partitions of another rank, layout or model. Give "
                "each rank its own, or use save_checkpoint and load_checkpoint, which move them."
            )
        self._found: dict[str, Fields] = {}
        self._keys: dict[tuple[str, str], str] = {}
        self.others: dict[str, Any] = {}  # under no field that is known yet
        prefix = state.tables.prefix
        known = {each.removeprefix(prefix) for each in state.tables.accumulators}
        fields = "|".join(map(re.escape, known | {each.name for each in state.rule.fields}))
        form = re.compile(rf"(.*?)(?:_fp32_master_\d+)?_{re.escape(prefix)}({fields})_\d+")
        for name, value in (saved.get("master_weights") or {}).items():
            self._add(name, "master", f"{name}_fp32_master_0", value)
        for key in saved.keys() - set(_NO_TENSORS):
            is_array = isinstance(saved[key], Tensor | np.ndarray)
            if is_array and fields and (match := form.fullmatch(key)):
                self._add(match[1], match[2], key, saved[key])
            else:
                self.others[key] = saved[key]
        self._switched = self._find_switched()
        self._require_fit()

    @without_auto_cast()
    def apply(self) -> None:
        state = self._state
        state.forget_pending()
        for each in self._switched.values():
            state.drop(each)
            state.rule.switch(each)
        for name in self._moved:  # which the next step partitions anew
            state.drop(self._parameters[name])
            state.spans = self._spans
        if self._moved and self._sliced is not None:
            state.note_partitioned(self._sliced)
        for name, values in self._found.items():
            parameter = self._parameters.get(name)
            is_ready = (
                parameter is not None and state.compacts(parameter) and not is_freed(parameter)
            )
            if parameter is not None and (state.spans or is_ready):
                state.assign(parameter, values)
            elif parameter is not None and state.of(parameter).keys() >= (
                self._wanted(parameter) or {"master"}
            ):
                state.write(parameter, values)
            else:
                self._leave_waiting(name, values)
        for name, parameter in self._parameters.items():
            master = state.of(parameter).get("master")
            is_stale = master is not None and "master" not in self._found.get(name, {})
            if is_stale and not parameter.is_dist() and not is_freed(parameter):
                state.write(parameter, {"master": state.stepped_part(parameter)})

    def _find_switched(self) -> dict[str, Tensor]:
        """The parameters that keep the saved one of Muon and AdamW, where they have the other."""
        rule = self._state.rule
        # A state_dict that has second moments throughout is an AdamW's, and would turn Muon off.
        # But a Muon may have given them to a Linear whose class is named like an embedding.
        is_muons = any("moment1" in own and "moment2" not in own for own in self._found.values())
        return {
            name: each
            for name, each in self._parameters.items()
            if (is_muons or "embedding" in name)
            and rule.switches_for(each, self._found.get(name, {}))
        }

    def _wanted(self, parameter: Tensor) -> set[str]:
        return {each.name for each in self._state.rule.fields_of(parameter)}

    def _sliced_by_this_rank(self, saved: Any) -> list[Tensor] | None:
        """The parameters that were partitioned, frozen ones too, if this rank saved the state."""
        is_own = saved is not None and saved["owner"] == self._state.owner
        if not is_own or not self._parameters.keys() >= set(saved["names"]):
            return None
        return [self._parameters[name] for name in saved["names"]]

    def _are_regrouped_experts(self) -> bool:
        """Whether only experts lie otherwise, as when their biases were saved in their group."""
        specs = {name: spec_of(each) for name, each in self._parameters.items()}
        experts = {name for name, spec in specs.items() if spec.expert}
        has_biases = any(specs[name].bias for name in experts)
        return has_biases and bool(self._state.spans) and self._moved <= experts

    def _add(self, name: str, field: str, key: str, value: Any) -> None:
        tensor = value if isinstance(value, Tensor) else paddle.to_tensor(value)
        self._found.setdefault(name, {})[field] = tensor
        self._keys[name, field] = key

    def _leave_waiting(self, name: str, values: Fields) -> None:
        """Keeps copies for the first step, since the optimizer they are from may step first."""
        for field, value in values.items():
            copy = copy_of(value)
            copy.name = self._keys[name, field]
            if field == "master" and not self._state.rule.has_compact_masters:
                self._state.tables.masters[name] = copy
            else:
                self._state.waiting.setdefault(name, {})[field] = copy

    def _require_fit(self) -> None:
        state, scalars = self._state, {f.name for f in self._state.rule.fields if f.is_scalar}
        foreign = [str(k) for k, v in self.others.items() if not isinstance(v, Tensor | np.ndarray)]
        if foreign and not self._found:
            problems = _checks.listing(unexpected=foreign)
            raise ValueError(f"This is not what an optimizer's state_dict() gives. {problems}")
        unknown = self._found.keys() - self._parameters.keys()
        for name, parameter in self._parameters.items():
            values, wanted = self._found.get(name, {}), self._wanted(parameter)
            if name in self._switched:
                wanted = set(values)
            if of_adam := values.keys() & {each.name for each in state.rule.fields} - wanted:
                raise ValueError(
                    f"The state_dict has {min(of_adam)} for '{spec_of(parameter).name}', which "
                    "takes Muon. Load one of an optimizer that gave it the same rule, or give its "
                    'group "use_muon": False.'
                )
            held = {} if name in self._moved or name in self._switched else state.of(parameter)
            for field, value in values.items():
                own = {int(held[field].size)} if field in held else set()
                if (span := self._spans.get(name)) is not None:
                    own = {1} if field in scalars else {len(span), int(parameter.size)}
                elif state.compacts(parameter) and not is_freed(parameter):  # it will not wait
                    shard = spec_of(parameter).shard
                    whole = math.prod(shard.whole_shape if shard else parameter.shape)
                    own = {1} if field in scalars else {whole, math.prod(parameter.shape)}
                if own and not parameter.is_dist():
                    require_size(parameter, field, value, own)
            has_some = bool(values.keys() - {"master"})
            if (
                unknown
                and name not in self._found
                and not parameter.stop_gradient
                and (wanted or held)
            ):
                raise ValueError(
                    f"The state_dict has '{min(unknown)}', which is none of the optimizer's "
                    f"parameters, and nothing for '{name}'. Paddle goes by the names that it gives "
                    "them, so build the model as it was built then."
                )
            if lacking := (held.keys() | (wanted if has_some else set())) - {"master", *values}:
                raise ValueError(
                    f"The state_dict has no {min(lacking)} for '{spec_of(parameter).name}'. Load a "
                    f"whole one, or load it into a new optimizer.{state.rule.load_advice}"
                )
