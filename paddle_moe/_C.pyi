from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from paddle import Tensor

cuda_archs: str
nvcc_warning: str

class Order(Enum):
    MAX = 0
    L1 = 1
    L2 = 2

class Source(Enum):
    PAIRS = 0
    PARAMETERS = 1

class UpdateRule(Enum):
    SGD = 0
    ADAM = 1
    AMSGRAD = 2

_Role = Any  # see clip/roles.py
_Flag = Tensor | bool | None
_Item = tuple[Any, Tensor, _Role]

class Download:
    def __init__(self, tensor: Tensor, /) -> None: ...
    def values(self) -> list[float]: ...

class StorageIdentity:
    def __init__(self, tensor: Tensor, /) -> None: ...
    def matches(self, tensor: Tensor, /) -> bool: ...

class GradientTable:
    @property
    def device(self) -> int: ...
    @property
    def missing(self) -> int: ...
    def load(
        self,
        groups: list[list[Any]],
        source: Source,
        ask: Callable[[Any, int], _Role],
        stand_ins: list[_Item] | None,
        buckets: int,
        device_if_empty: int,
        /,
    ) -> list[_Item]: ...
    def measure(
        self, order: Order, all_reduce_follows: bool, counted: int, overflow: _Flag, /
    ) -> Tensor: ...
    def balance(self, totals: Tensor, order: Order, slot: int, start: float, /) -> Tensor: ...
    def decide(
        self,
        totals: Tensor,
        counted: int,
        max_norm: float,
        order: Order,
        skip_nonfinite: bool,
        then_scale: bool,
        /,
    ) -> Tensor: ...
    def roles(self) -> list[_Role]: ...
    def forget(self) -> None: ...

class Updater:
    def __init__(self, rule: UpdateRule, /) -> None: ...
    def load(
        self,
        groups: list[list[Any]],
        source: Source,
        ask: Callable[[Any, int], Any],
        settings: Sequence[tuple[float, float, float, float]],
        state: Callable[[], list[dict[str, Tensor]]],
        /,
    ) -> list[tuple[Tensor, Tensor, int]]: ...
    def load_items(self, items: list[Any], /) -> None: ...
    def run(self, rate: float, verdict: Tensor | None, skip_flag: _Flag, /) -> None: ...
    def forget(self) -> None: ...

def norm_power(tensors: list[Tensor], order: Order, per_tensor: bool, device: int, /) -> Tensor: ...
def scale(tensors: list[Tensor], factor: float | Tensor, /) -> None: ...
def clip_by_global_norm(tensors: list[Tensor], max_norm: float, device: int, /) -> Tensor: ...
def verdict(total: Tensor, max_norm: float, order: Order, skip_nonfinite: bool, /) -> Tensor: ...
def any_distributed(tensors: list[Tensor], /) -> bool: ...
def set_num_threads(count: int, /) -> None: ...
def get_num_threads() -> int: ...
def set_vector_path(name: str, /) -> None: ...
def get_vector_path() -> str: ...
def vector_paths() -> list[str]: ...
