"""Marks what lies in a declared LayerList of experts, and gives it a name for all ranks."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakSet

from paddle import Tensor, nn

from paddle_moe._paddle.fleet import expert_mesh, fleet_topology
from paddle_moe.layout import records
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import declare

_DECLARATION, _PATHS = "declared_experts", "paths_in_expert_list"
# An adapter that is added to an expert later shows in no other way in a list of parameters.
_lists: "WeakSet[nn.LayerList]" = WeakSet()


class Declaration(NamedTuple):
    """Says which experts a LayerList holds."""

    layout: Layout
    numbers: list[int | None]  # among those of all ranks, by index. None for another rank's


def declaration_of(layer: nn.Layer) -> Declaration | None:
    return vars(layer).get(_DECLARATION)


def record(experts: nn.LayerList, declaration: Declaration) -> None:
    vars(experts)[_DECLARATION] = declaration
    mark(experts)


def mark(experts: nn.Layer) -> None:
    """Gives all that a declared list now holds its attributes. Other layers are left alone."""
    if (declaration := declaration_of(experts)) is None:
        return
    layout, numbers = declaration
    if [each is None for each in experts] != [each is None for each in numbers]:
        raise ValueError(
            "Experts have been added to a list, or taken out of it, since declare_experts, so "
            "their numbers are not known. Make a new LayerList, and declare that."
        )
    _lists.add(experts)
    for index, (expert, number) in enumerate(zip(experts, numbers, strict=True)):
        if number is None:
            continue
        layers = list(expert.named_sublayers(include_self=True))
        for path, each in (*layers, *expert.named_parameters(), *expert.named_buffers()):
            vars(each)[_PATHS] = tuple(f".{at}.{path}".rstrip(".") for at in (index, number))
            if isinstance(each, Tensor) and vars(each).get(_DECLARATION) != (layout, number):
                _mark_tensor(each, layout, number)


def _mark_tensor(tensor: Tensor, layout: Layout, number: int) -> None:
    vars(tensor)[_DECLARATION] = layout, number
    # DataParallel and fleet go by no_sync, and fleet's ep_degree by expert and color too.
    tensor.is_expert, tensor.expert, tensor.no_sync = True, True, layout.ep > 1
    if expert_mesh(fleet_topology()) is not None and not hasattr(tensor, "color"):
        tensor.color = {"color": "moe_expert", "group": layout.expert_dp_group}
    declare(tensor, layout=layout, expert_number=number)
    records.note_grid([tensor], layout.grid)


def mark_lists_with(parameters: Iterable[Tensor]) -> None:
    """Marks the lists that have any of these parameters."""
    ids = set(map(id, parameters))
    for experts in list(_lists):
        if not ids.isdisjoint(map(id, experts.parameters())):
            mark(experts)


def are_any_spread() -> bool:
    """Whether the experts of a declared list differ between ranks."""
    declarations = filter(None, map(declaration_of, list(_lists)))
    return any(layout.ep * layout.expert_tp > 1 for layout, _ in declarations)


def global_name(name: str, tensor_or_layer: object) -> str:
    """The name with the expert's number among those of all ranks, in place of its index."""
    local, numbered = getattr(tensor_or_layer, "__dict__", {}).get(_PATHS, ("", ""))
    if local == numbered or not f".{name}".endswith(local):
        return name
    return (f".{name}".removesuffix(local) + numbered)[1:]
