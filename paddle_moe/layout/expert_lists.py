"""Gives the tensors in a declared LayerList of experts their attributes and global names."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakSet

from paddle import Tensor, nn

from paddle_moe._paddle.declarations import every_sublayer, own_tensors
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
    paths: dict[int, dict[str, str]] = {}  # a tied tensor or a shared layer has several
    numbered: dict[str, int] = {}
    own = (number for number in numbers if number is not None)
    for path, layer in list(every_sublayer(experts))[1:]:
        key, _, inner = path.partition(".")
        if not inner:
            numbered[key] = next(own)
        for name, each in (("", layer), *own_tensors(layer).items()):
            if not hasattr(each, "__dict__"):  # a buffer before Paddle 3: see declare_experts
                continue
            suffix = "".join(f".{part}" for part in (inner, name) if part)
            vars(each)[_PATHS] = found = paths.setdefault(id(each), {})
            found[f".{key}{suffix}"] = f".{numbered[key]}{suffix}"
            if name and vars(each).get(_DECLARATION) != (layout, numbered[key]):
                _mark_tensor(each, layout, numbered[key])


def is_in_expert(layer: nn.Layer) -> bool:
    return _PATHS in vars(layer)


def require_untied(model: nn.Layer) -> None:
    """Raises if a layer outside the model's declared lists trains a weight of an expert."""
    layers = list(model.named_sublayers(include_self=True))
    if not any(declaration_of(each) for _, each in layers):
        return
    for path, layer in (each for each in layers if not is_in_expert(each[1])):
        for name, each in layer.named_parameters(path, include_sublayers=False):
            if _is_spread(each) and not each.stop_gradient:
                raise ValueError(
                    f"'{name}' is tied to a weight of a declared expert, so each rank would train "
                    "its own copy. Give the expert a weight of its own."
                )


def _is_spread(tensor: Tensor) -> bool:
    declared = getattr(tensor, _DECLARATION, None)
    return declared is not None and declared[0].ep > 1


def _mark_tensor(tensor: Tensor, layout: Layout, number: int) -> None:
    vars(tensor)[_DECLARATION] = layout, number
    # DataParallel and fleet go by no_sync, and fleet's ep_degree by expert and color too.
    tensor.is_expert, tensor.expert, tensor.no_sync = True, True, layout.ep > 1
    if expert_mesh(fleet_topology()) is not None and not hasattr(tensor, "color"):
        tensor.color = {"color": "moe_expert", "group": layout.expert_dp_group}
    declare(tensor, layout=layout, expert_number=number)
    records.note_grid([tensor], layout.grid)


def mark_lists_with(parameters: Iterable[Tensor]) -> None:
    """Sets the attributes in each declared list that has any of these parameters."""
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
    if (local := _path_at_end_of(name, tensor_or_layer)) is None:
        return name
    return (f".{name}".removesuffix(local) + vars(tensor_or_layer)[_PATHS][local])[1:]


def stored_name(name: str, tensor: Tensor) -> str:
    """The global name of an entry of a `state_dict`, which no other rank's expert may have."""
    if _is_spread(tensor) and _path_at_end_of(name, tensor) is None:
        raise ValueError(
            f"'{name}' is a declared expert's, but that name does not say whose. Keep its tensors "
            "in its list alone, under the names that Paddle's state_dict gives them, and pass a "
            "model that has the whole list."
        )
    return global_name(name, tensor)


def _path_at_end_of(name: str, tensor_or_layer: object) -> str | None:
    paths: Iterable[str] = getattr(tensor_or_layer, "__dict__", {}).get(_PATHS, ())
    return max(filter(f".{name}".endswith, paths), key=len, default=None)
