"""Encodes trees of Python values as strict JSON. What JSON lacks is an object with a "$" key."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe.files import tensor_files

MAX_DEPTH = 100
Store = Callable[[NDArray[Any]], str]  # keeps an array, and gives its key
Fetch = Callable[[str], NDArray[Any]]


def encode(value: Any, name: str, store: Store | None = None, depth: int = 0) -> Any:
    """A value as JSON. With no `store` it takes only what JSON holds, and tuples become lists."""

    def inner(each: Any, key: Any) -> Any:
        return encode(each, f"{name}[{key!r}]", store, depth + 1)

    if depth > MAX_DEPTH:
        raise ValueError(f"{name[:60]}... is nested over {MAX_DEPTH} deep, or holds itself.")
    if store is not None and isinstance(value, Tensor):
        _checks.has_storage(name, value)
        return {"$": "tensor", "key": store(tensor_files.view(value))}
    if store is not None and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$": "array", "key": store(value)}
    if isinstance(value, np.generic):
        plain = encode(value.item(), name, None, depth + 1)
        is_typed = store is not None and value.dtype.kind in "biuf"
        return {"$": "numpy", "dtype": value.dtype.name, "value": plain} if is_typed else plain
    if isinstance(value, float):
        # A formatter may write 1.0 as 1, and a large integer as a float.
        is_safe = math.isfinite(value) and not value.is_integer()
        return value if is_safe else {"$": "float", "value": repr(float(value))}
    if isinstance(value, int) and abs(value) > 2**53:
        return {"$": "int", "value": str(int(value))}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        items = [inner(each, index) for index, each in enumerate(value)]
        return {"$": "tuple", "items": items} if store and isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        has_names = all(isinstance(key, str) for key in value)
        if has_names and "$" not in value:
            return {key: inner(each, key) for key, each in value.items()}
        if has_names or store:
            return {"$": "dict", "items": [[inner(k, k), inner(v, k)] for k, v in value.items()]}
    raise TypeError(
        f"{name} is a {type(value).__name__} that JSON cannot hold. Use numbers, strings, lists, "
        f"and dicts{', arrays and tensors' if store else ' with string keys'}."
    )


def decode(value: Any, fetch: Fetch) -> Any:
    if isinstance(value, list):
        return [decode(each, fetch) for each in value]
    if not isinstance(value, dict):
        return value
    match value.get("$"):
        case None:
            return {key: decode(each, fetch) for key, each in value.items()}
        case "tensor":
            return paddle.to_tensor(tensor_files.for_paddle(fetch(value["key"])))
        case "array":
            return fetch(value["key"])
        case "numpy":
            return np.dtype(value["dtype"]).type(decode(value["value"], fetch))
        case "float":
            return float(value["value"])
        case "int":
            return int(value["value"])
        case "tuple":
            return tuple(decode(value["items"], fetch))
        case "dict":
            return dict(decode(value["items"], fetch))
    raise ValueError(f"The checkpoint has a value of the unknown kind {value['$']}.")


def plain(value: Any) -> Any:
    """Inverts `encode` without a store."""
    no_arrays: dict[str, NDArray[Any]] = {}
    return decode(value, no_arrays.__getitem__)


def copied(value: Any, name: str) -> Any:
    arrays: list[NDArray[Any]] = []

    def store(array: NDArray[Any]) -> str:
        arrays.append(array.copy())
        return str(len(arrays) - 1)

    return decode(encode(value, name, store), lambda key: arrays[int(key)])
