"""What a model returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.moe.layer import MoELayer


@dataclass(kw_only=True, init=False)
class GPT2Output(dict[str, Tensor]):
    """A model's results. It is also a dict, since DataParallel finds tensors only in those."""

    last_hidden_state: Tensor
    logits: Tensor | None = None
    loss: Tensor | None = None
    aux_loss: Tensor | None = None  # the mean load-balancing loss of the MoE layers, if any
    tokens_per_expert: Tensor | None = None  # [MoE layers, experts], over the global batch
    z_loss: Tensor | None = None  # the mean of the MoE layers that have one, if any

    def __init__(self, items: Any = None, /, **fields: Tensor | None) -> None:
        if items is not None:  # as Paddle's functions for nested results rebuild a dict
            _checks.instance("items", items, Iterator | Mapping, "a dict")
        for name, value in dict(items or {}, **fields).items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"GPT2Output has no field '{name}'.")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.pop(name, None) if value is None else self.update({name: value})


@without_auto_cast()
def output_of(last_hidden_state: Tensor, mlps: Iterable[nn.Layer]) -> GPT2Output:
    output = GPT2Output(last_hidden_state=last_hidden_state)
    if sparse := [each for each in mlps if isinstance(each, MoELayer)]:
        output.aux_loss = paddle.stack([each.aux_loss for each in sparse]).mean()
        output.tokens_per_expert = paddle.stack([each.tokens_per_expert for each in sparse])
    if z_losses := [each.z_loss for each in sparse if each.records_z_loss]:
        output.z_loss = paddle.stack(z_losses).mean()
    return output
