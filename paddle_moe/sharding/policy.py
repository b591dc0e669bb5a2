"""Defines policies, which declare how to shard a model apart from the model's own code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe.layout.layout import Layout


@dataclass(frozen=True)
class SubModuleReplacementDescription:
    """Tells `shard_model` to replace one sublayer.

    Args:
        suffix: The sublayer's dotted path.
        target_module: `target_module(old_layer, layout, **kwargs)` makes the new one.
        kwargs: Its further arguments.
    """

    suffix: str
    target_module: Callable[..., nn.Layer]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModulePolicyDescription:
    """Tells `shard_model` what to change in every layer of one class.

    Keys are dotted paths from that layer. A replacement must not modify its arguments.

    Args:
        attribute_replacement: The new values of attributes.
        param_replacement: Functions that take a parameter and the layout, and return the new one.
        sub_module_replacement: The sublayers to replace.
    """

    attribute_replacement: dict[str, Any] = field(default_factory=dict)
    param_replacement: dict[str, Callable[[Tensor, Layout], Tensor]] = field(default_factory=dict)
    sub_module_replacement: list[SubModuleReplacementDescription] = field(default_factory=list)


class Policy(ABC):
    """Declares how to shard a model. Subclass it, and override `module_policy`.

    `shard_model` sets the attributes, and calls `preprocess`, `module_policy` and `postprocess` in
    that order.

    Attributes:
        model: The layer to shard. Where the registered class occurs inside a larger model, each
            such layer gets a policy object of its own.
        layout: The parallel layout.
    """

    model: Any
    layout: Layout
    # If true, one policy serves all layers of its class, and `model` is the whole model.
    applies_inside_other_models = False

    def preprocess(self) -> None:  # noqa: B027
        """Runs before anything changes. Raise here if the model or the layout does not fit."""

    @abstractmethod
    def module_policy(self) -> dict[type[nn.Layer], ModulePolicyDescription]:
        """Returns a `ModulePolicyDescription` for each class of layer, subclasses included."""

    def postprocess(self) -> None:  # noqa: B027
        """Runs after the model has been sharded."""


_PolicyClass = TypeVar("_PolicyClass", bound=type[Policy])
_registered: dict[type, type[Policy]] = {}


def register_policy(model_class: type[nn.Layer]) -> Callable[[_PolicyClass], _PolicyClass]:
    """Registers the policy that `shard_model` uses for a class and its subclasses, in any model.

    Args:
        model_class: The model's class.

    Returns:
        A decorator for a subclass of `Policy`.

    Raises:
        TypeError: `model_class` is no subclass of `nn.Layer`.
    """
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


def policy_for(layer: nn.Layer, overridden: Container[type] = ()) -> type[Policy] | None:
    """That of its nearest class, unless another policy describes that class or a nearer one."""
    kind = next((k for k in type(layer).__mro__ if k in _registered or k in overridden), None)
    return None if kind is None or kind in overridden else _registered[kind]
