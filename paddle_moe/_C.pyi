from collections.abc import Callable
from enum import Enum
from typing import Any

from paddle import Tensor

cuda_archs: str

class Order(Enum):
    MAX = 0
    L1 = 1
    L2 = 2

class Source(Enum):
    PAIRS = 0
    MAIN_GRAD_FIRST = 1
    PLAIN_GRAD_FIRST = 2

class Rule(Enum):
    SGD = 0
    ADAM = 1
    AMSGRAD = 2

_Role = tuple[int, int, bool]
_Item = tuple[Any, Tensor, _Role]

class Gradients:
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
    def measure(self, order: Order, all_reduce_follows: bool, /) -> Tensor: ...
    def clip(
        self, totals: Tensor, max_norm: float, order: Order, skip_nonfinite: bool, scale: bool, /
    ) -> Tensor: ...
    def read(self, tensor: Tensor, count: int, /) -> list[float]: ...
    def take_skips(self) -> tuple[int, int, bool]: ...
    def forget(self) -> None: ...

class Updater:
    def __init__(self, rule: Rule, /) -> None: ...
    def load(
        self,
        groups: list[list[Any]],
        source: Source,
        ask: Callable[[Any, int], Any],
        settings: list[tuple[float, float, float, float]],
        state: Callable[[], list[dict[str, Tensor]]],
        /,
    ) -> list[tuple[Tensor, Tensor, int]]: ...
    def load_items(self, items: list[Any], /) -> None: ...
    def run(self, rate: float, verdict: Tensor | None, skip_flag: Tensor | None, /) -> None: ...
    def forget(self) -> None: ...

def norm_power(tensors: list[Tensor], order: Order, per_tensor: bool, device: int, /) -> Tensor: ...
def scale(tensors: list[Tensor], factor: float | Tensor, /) -> None: ...
def clip_by_global_norm(tensors: list[Tensor], max_norm: float, device: int, /) -> Tensor: ...
def any_distributed(tensors: list[Tensor], /) -> bool: ...
def set_num_threads(count: int, /) -> None: ...
def get_num_threads() -> int: ...
def set_vector_path(name: str, /) -> None: ...
def get_vector_path() -> str: ...
def vector_paths() -> list[str]: ...
