"""Chooses Muon or AdamW for each parameter. Saved state may change that, but no later name."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.distributed import get_world_size

from paddle_moe import _checks
from paddle_moe._paddle.optimizers import Optimizer, ParamGroup, option_of, stepped_parameters
from paddle_moe.layout import muon_rules, records
from paddle_moe.layout.spec import spec_of

_NAME_THEM = "Pass the model itself, or model.named_parameters(), as Muon's parameters"


@dataclass
class ChosenParameter:
    """Holds one parameter with the rule that it was given."""

    parameter: Tensor  # of which fleet may hand the step a ZeRO partition, under the same name
    number: int  # among the matrices, or -1
    asked: tuple[bool | None, tuple[str, ...]]  # its group's use_muon and patterns
    by_head: bool
    hides_its_class: bool  # so it takes Muon only for lack of knowledge
    is_final: bool = False
    has_switched: bool = False  # since the ranks last told each other


class RuleChoice:
    """Numbers the parameters of an optimizer that take Muon. All others take AdamW."""

    def __init__(self) -> None:
        self.known: list[ChosenParameter] = []
        self.count = self.switches = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"known": self.known, "count": self.count, "switches": self.switches}

    def follow(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._by_name = {each.parameter.name: each for each in self.known}
        self._add_new()

    def number_of(self, parameter: Tensor) -> int:
        if parameter.name not in self._by_name:
            self._add_new()
        if (known := self._by_name.get(parameter.name)) is None:
            raise ValueError(
                f"Muon was handed '{spec_of(parameter).name}', which is none of its parameters, so "
                "it cannot tell whether that is a whole matrix. Give it to Muon in a group."
            )
        return self._finalized(known).number

    def _finalized(self, known: ChosenParameter) -> ChosenParameter:
        """Fleet's ties show only once its pipeline runs or loads, which is before any state."""
        if not known.is_final and not known.asked[0] and muon_rules.is_tied_head(known.parameter):
            self._give_rule(known, takes_muon=False)
        _require_class(known)
        known.is_final = True
        return known

    def may_switch(self, parameter: Tensor) -> bool:
        """Whether it can take the other rule, and the user has not asked for the one it has."""
        takes_muon, known = self.number_of(parameter) >= 0, self._by_name[parameter.name]
        use, patterns = known.asked
        is_asked = use is takes_muon or muon_rules.is_excluded(known.parameter, patterns)
        return not is_asked and known.parameter.ndim in (2, 3)

    def switch(self, parameter: Tensor) -> None:
        known = self._by_name[parameter.name]
        self._give_rule(known, takes_muon=known.number < 0)
        known.has_switched, self.switches = True, self.switches + 1

    def _give_rule(self, known: ChosenParameter, takes_muon: bool) -> None:
        known.number, self.count = self.count if takes_muon else -1, self.count + takes_muon
        records.edit(known.parameter).muon_choice = muon_rules.MuonChoice(takes_muon, known.by_head)

    def finalized(self) -> list[ChosenParameter]:
        return list(map(self._finalized, self.known))

    def stepped(self) -> dict[str, tuple[Tensor, ParamGroup]]:
        """What the optimizer has now, by name."""
        self._add_new()
        optimizer, found = self._optimizer(), {}
        for parameter, group in stepped_parameters(optimizer):
            known = self._by_name[parameter.name]
            if known.asked != _asked(optimizer, group) and known.parameter.ndim > 1:
                raise ValueError(
                    f"use_muon or muon_exclude_patterns has changed for '{spec_of(parameter).name}'"
                    ", whose state is that of its rule. Make a new optimizer."
                )
            if parameter.ndim == known.parameter.ndim:
                known.parameter = parameter
            found[parameter.name] = parameter, group
        return found

    def _add_new(self) -> None:
        optimizer = self._optimizer()
        for each, _ in (stepped := stepped_parameters(optimizer)):
            _checks.instance("Each parameter", each, Tensor, "a tensor")
        listed = {p.name: (p, group) for p, group in stepped}
        new = [
            (parameter, group, _asked(optimizer, group))
            for name, (parameter, group) in listed.items()
            if name not in self._by_name
        ]
        gone = [e.parameter for e in self.known if e.number >= 0 and e.parameter.name not in listed]
        _require_no_buffers([each for each, *_ in new], gone)
        routers = muon_rules.routers_among(each for each, _ in stepped) if new else set()
        takes = [_takes_muon(p, *asked, p.name in routers) for p, _, asked in new]
        by_default = [
            p for (p, _, (use, _)), own in zip(new, takes, strict=True) if own and not use
        ]
        patterns = {pattern for *_, (_, own) in new for pattern in own}
        if new and not self.known:
            _require_names([each for each, *_ in new], by_default, patterns)
        for (parameter, group, asked), own in zip(new, takes, strict=True):
            hides = own and not asked[0] and muon_rules.hides_its_class(parameter, listed)
            by_head = option_of(optimizer, group, "muon_qkv_update_mode") == "split_head"
            self._give_rule(known := ChosenParameter(parameter, -1, asked, by_head, hides), own)
            if get_world_size() == 1:  # or else a tie between pipeline stages may yet show
                _require_class(known)
            self._by_name[parameter.name] = known
            self.known.append(known)


def _asked(optimizer: Optimizer, group: ParamGroup) -> tuple[bool | None, tuple[str, ...]]:
    use, given = group.get("use_muon"), option_of(optimizer, group, "muon_exclude_patterns")
    patterns = _checks.sequence("muon_exclude_patterns", () if given is None else given, "strings")
    if not all(isinstance(each, str) and each for each in patterns):
        raise TypeError("muon_exclude_patterns must be a list of strings, none of them empty.")
    return None if use is None else _checks.flag("use_muon", use), tuple(patterns)


def _takes_muon(
    parameter: Tensor, use: bool | None, patterns: tuple[str, ...], is_router: bool
) -> bool:
    if use is False or muon_rules.is_excluded(parameter, patterns) or (is_router and not use):
        return False
    spec = spec_of(parameter)
    if use and len(spec.shape) > 2 and not muon_rules.is_made_of_matrices(parameter):
        raise ValueError(
            f"'{spec.name}' of the shape {list(spec.shape)} is in a group with \"use_muon\": True, "
            "but Muon takes only matrices and stacks of them, and no convolutions. Put it in a "
            "group without that, where it takes AdamW."
        )
    return muon_rules.takes_muon(parameter, (), bool(use))


def _require_class(known: ChosenParameter) -> None:
    if known.hides_its_class and known.number >= 0 and not known.parameter.stop_gradient:
        raise ValueError(
            f"'{spec_of(known.parameter).name}' may be the weight of an embedding or a "
            "convolution, which takes AdamW, and a list of parameters does not show its layer's "
            'class. Pass the model itself as Muon\'s parameters, or give its group "use_muon".'
        )


def _require_no_buffers(new: list[Tensor], gone: list[Tensor]) -> None:
    least = min((math.prod(each.shape) for each in gone), default=math.inf)
    if any(each.ndim == 1 and each.shape[0] >= least for each in new):
        raise NotImplementedError(
            f"Something has replaced '{spec_of(gone[0]).name}' with a flat buffer, in which Muon "
            "cannot find its matrices. Turn off fleet's tensor_fusion."
        )


def _require_names(parameters: list[Tensor], by_default: list[Tensor], patterns: set[str]) -> None:
    """Raises if the choice would depend on the model's names, and those are missing."""
    if any(spec_of(each).name != each.name for each in parameters):
        return
    for pattern in sorted(patterns):
        if not any(muon_rules.matches(pattern, each.name) for each in parameters) and by_default:
            raise ValueError(
                f"muon_exclude_patterns has '{pattern}', but these parameters have only Paddle's "
                f"names, such as '{by_default[0].name}'. {_NAME_THEM}."
            )
    shapes = [each.shape for each in parameters if muon_rules.is_embedding(each)]
    table = max(shapes, default=[0, 0])
    alike = [each for each in by_default if each.shape in (table, table[::-1])]
    if len(alike) == 1 and table[0] != table[1]:
        raise ValueError(
            f"'{alike[0].name}' has the shape of a head, which takes AdamW, but no name that says "
            f'so. {_NAME_THEM}, or give its group "use_muon".'
        )
