"""Checks that a policy's new layer loses nothing of the one that it replaces."""

from paddle import Tensor, nn

from paddle_moe._paddle.tensors import has_forward_hooks
from paddle_moe.sharding.embedding import Embedding

_STOCK = (nn.Linear, Embedding, nn.Embedding, nn.Dropout)


def check(path: str, old: nn.Layer, new: nn.Layer, target_module: object) -> None:
    kinds = f"{path} is a {type(old).__name__}, and its replacement, a {type(new).__name__},"
    had, has = _tensors(old), _tensors(new)
    # Any tensor that is neither one of the old ones nor its shard may have them merged into it.
    is_only_cut = {each.name for each in has.values()} <= {each.name for each in had.values()}
    if is_only_cut and (lost := _without_successor(had, has)):
        raise ValueError(
            f"{kinds} would lose its {', '.join(lost)}. Merge them into the weight first, or give "
            "the policy a target_module that keeps them."
        )
    if type(new) is target_module and type(new).__module__.startswith("paddle_moe."):
        stock = next((kind for kind in _STOCK if isinstance(old, kind)), type(old))
        if type(old).forward is not stock.forward or has_forward_hooks(old):
            raise ValueError(
                f"{kinds} would run neither its own forward nor its hooks. Register hooks after "
                "shard_model, or give the policy a function of your own as target_module."
            )


def _tensors(layer: nn.Layer) -> dict[str, Tensor]:
    return dict([*layer.named_parameters(), *layer.named_buffers()])


def _without_successor(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> list[str]:
    """A shard has the place of its whole in the layer, or else Paddle's name for it."""
    names = {each.name for each in others.values()}
    return [key for key, each in tensors.items() if key not in others and each.name not in names]
