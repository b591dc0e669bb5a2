"""How to shard a model, said apart from the model and from the code that does it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe.layout.layout import Layout


@dataclass(frozen=True)
class SubModuleReplacementDescription:
    """Puts `target_module(old_layer, layout, **kwargs)` at the dotted path `suffix`."""

    suffix: str
    target_module: Callable[..., nn.Layer]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModulePolicyDescription:
    """What changes in every layer of one class. Keys are dotted paths from that layer.

    A parameter replacement takes the parameter and the layout, and returns the new one. Neither it
    nor a `target_module` may change what it is given.
    """

    attribute_replacement: dict[str, Any] = field(default_factory=dict)
    param_replacement: dict[str, Callable[[Tensor, Layout], Tensor]] = field(default_factory=dict)
    sub_module_replacement: list[SubModuleReplacementDescription] = field(default_factory=list)


class Policy(ABC):
    """How to shard a model. `shard_model` sets `model` and `layout`, and calls its methods."""

    model: Any
    layout: Layout
    # If true, the policy also applies where its class is a layer of some other model.
    applies_inside_other_models = False

    def preprocess(self) -> None:  # noqa: B027
        """The place to refuse a model or a layout. Nothing has been changed yet."""

    @abstractmethod
    def module_policy(self) -> dict[type[nn.Layer], ModulePolicyDescription]:
        """The changes for each class of layer, subclasses included."""

    def postprocess(self) -> None:  # noqa: B027
        """Runs on the sharded model."""


_PolicyClass = TypeVar("_PolicyClass", bound=type[Policy])
_registered: dict[type, type[Policy]] = {}


def register_policy(model_class: type[nn.Layer]) -> Callable[[_PolicyClass], _PolicyClass]:
    """A class decorator: `shard_model` will use that policy for this class and its subclasses."""
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Layer)):
        raise TypeError(
            f"register_policy takes a subclass of nn.Layer, not {_checks.shown(model_class)}."
        )

    def register(policy: _PolicyClass) -> _PolicyClass:
        if not (isinstance(policy, type) and issubclass(policy, Policy)):
            raise TypeError(
                f"register_policy decorates a subclass of Policy, not {_checks.shown(policy)}."
            )
        _registered[model_class] = policy
        return policy

    return register


def policy_for(layer: nn.Layer) -> type[Policy] | None:
    return next((_registered[kind] for kind in type(layer).__mro__ if kind in _registered), None)
