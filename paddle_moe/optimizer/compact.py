"""Stores an fp32 master weight as its bf16 weight and a 16-bit remainder."""

from collections.abc import Callable

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import (
    copy_into,
    device_of,
    flat_view,
    from_numpy,
    place_of,
    to_numpy,
)

Ties = tuple[NDArray[np.intp], NDArray[np.uint16]]  # places, and the weights that rounding gave


class CompactMaster:
    """Holds one master weight's remainder, and converts to and from fp32 on the host.

    A remainder goes with the weight that rounds a tie away from zero, and a run with full state has
    the even one. Since a model may be loaded before its optimizer or after, such weights are only
    moved when the next step begins. Until then a `state_dict` has the master as it was loaded, from
    which some trainers make the weight.
    """

    def __init__(self, parameter: Tensor, span: range | None) -> None:
        self.parameter, self._span = parameter, span
        shape = parameter.shape if span is None else [len(span)]
        self.remainder = ops.zeros(shape, "int16", device_of(parameter))
        self._ties: Ties | None = None
        self._lent: tuple[Tensor, int] | None = None  # with its fingerprint
        self._loaded: NDArray[np.uint16] | None = None  # the upper half of such a master

    def upper_half(self) -> Tensor:
        self._take_back()
        part = self._part()
        if self._ties is None:
            return part
        weights, (places, even) = to_numpy(part), self._ties
        flat, rest = weights.reshape(-1), to_numpy(self.remainder).reshape(-1)
        places, even = places[places < flat.size], even[places < flat.size]
        flat[places[(flat[places] == even) & (rest[places] == -0x8000)]] += 1
        return from_numpy(weights, part)

    def whole(self) -> Tensor:
        return self._joined(to_numpy(self.upper_half()))

    def load(self, master: NDArray[np.float32]) -> None:
        """Takes a master that may come without its weight."""
        self.taker(master)()
        bits = np.where(np.isnan(master), np.float32(np.nan), master).view(np.uint32)
        self._loaded = ((bits + 0x8000) >> 16).astype(np.uint16).reshape(self.remainder.shape)

    def taker(self, master: NDArray[np.float32]) -> Callable[[], None]:
        """Returns a function that sets this master weight, less any padding. It keeps no fp32."""
        rest = np.zeros(tuple(self.remainder.shape), np.int16)
        rest.reshape(-1)[: master.size] = ops.remainder_of(flat := master.reshape(-1))
        places = np.flatnonzero(rest == -0x8000)
        below = (flat[places].view(np.uint32) >> 16).astype(np.uint16)
        ties = places[below % 2 == 0], below[below % 2 == 0]

        def put() -> None:
            self.remainder.get_tensor().set(rest, place_of(device_of(self.remainder)))
            self._ties, self._lent, self._loaded = ties if ties[0].size else None, None, None

        return put

    def lend(self) -> Tensor:
        """The master for a `state_dict`. Loaders write into those, which counts until a step."""
        self._take_back()
        whole = self.whole() if self._loaded is None else self._joined(self._loaded)
        fingerprint = int(ops.Fingerprint(whole))
        if self._lent is None or self._lent[1] != fingerprint:
            self._lent = whole, fingerprint
        return self._lent[0]

    def commit(self) -> None:
        """Writes what was lent out or loaded into the weight and the remainder, for the kernel."""
        self._take_back()
        if self._ties is not None:
            part, moved = self._part(), self.upper_half()
            if part.is_contiguous():
                ops.copy_scale_add(moved, part)
            else:
                copy_into(part, moved)
        self._ties = self._lent = self._loaded = None

    def _take_back(self) -> None:
        if (lent := self._lent) and (now := int(ops.Fingerprint(lent[0]))) != lent[1]:
            self.load(to_numpy(lent[0]))
            self._lent = lent[0], now

    def _joined(self, weights: NDArray[np.uint16]) -> Tensor:
        values = np.asarray(ops.joined(weights, to_numpy(self.remainder)), np.float32)
        return paddle.to_tensor(values, place=paddle.CPUPlace())

    def _part(self) -> Tensor:
        weight = self.parameter.detach()
        return weight if self._span is None else flat_view(weight, self._span)
