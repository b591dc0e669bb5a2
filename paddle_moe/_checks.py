"""Validates plain arguments, and raises errors that name the argument."""

import math
import numbers
from collections.abc import Iterable
from types import UnionType
from typing import Any

import numpy as np
import paddle

from paddle_moe._paddle.tensors import is_freed


def real(name: str, value: Any) -> float:
    """Takes what `float` takes, as Paddle's own arguments do."""
    if isinstance(value, paddle.Tensor):
        has_storage(name, value)
    try:
        return float(value.item() if isinstance(value, paddle.Tensor) else value)
    except (TypeError, ValueError, OverflowError, AssertionError):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.") from None


def limit(name: str, value: object) -> float:
    """Checks a max norm, which is 0 or more, and may be infinite."""
    number = real(name, value)
    if math.isnan(number) or number < 0:
        raise ValueError(f"{name} is {number}. Use 0 or more, or inf to measure without clipping.")
    return number


def fraction(name: str, value: object) -> float:
    if not 0 <= (number := real(name, value)) <= 1:
        raise ValueError(f"{name} is {number}. It must be from 0 to 1.")
    return number


def non_negative(name: str, value: object) -> float:
    if not 0 <= (number := real(name, value)) < math.inf:
        raise ValueError(f"{name} is {number}. It must be finite, and 0 or more.")
    return number


def integer(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}. It must be {least} or more.")
    return int(value)


def at_most(name: str, value: int, most: int) -> int:
    if value > most:
        text = value if value < 10**30 else "over 10**30"  # Python does not print the longest
        raise ValueError(f"{name} is {text}. It must be {most} or less.")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_ | numbers.Integral):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}.")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {shown(value)}. Use one of {', '.join(map(repr, choices))}.")
    return value


def shown(value: object) -> str:
    """A value as text for a message. Printing a freed or sparse tensor can crash Paddle."""
    is_plain = value is None or isinstance(value, str | numbers.Number | type)
    return repr(value) if is_plain else f"a {type(value).__name__}"


def instance(name: str, value: object, kind: type | UnionType, kind_name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {kind_name}, not {type(value).__name__}.")


def sequence(name: str, value: object, of: str) -> list[Any]:
    if isinstance(value, str | bytes | dict | paddle.Tensor) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of {of}, not {type(value).__name__}.")
    return list(value)


def divisors(number: int) -> str:
    """A number's divisors as text: '1, 2, 3 or 6'. Of a large number, only the small ones."""
    found = [str(each) for each in range(1, min(number, 4096) + 1) if number % each == 0]
    *most, last = found if number <= 4096 else [*found[:12], f"another divisor of {number}"]
    return f"{', '.join(most)} or {last}" if most else last


def divides(name: str, value: int, whole_name: str, whole: int) -> None:
    if whole % value:
        raise ValueError(
            f"{name}={value} does not divide {whole_name}={whole}. Use {name}={divisors(whole)}."
        )


def has_storage(name: str, tensor: paddle.Tensor) -> None:
    """Paddle crashes on reading a tensor that fails this."""
    if is_freed(tensor):
        raise ValueError(f"{name} has no storage: it was freed or never initialised.")
    if not tensor.is_dense() and not tensor.is_dist():
        raise TypeError(f"{name} is not a dense tensor. Make it one first, as with to_dense().")


def listing(**names_by_problem: list[str]) -> str:
    """Names as text: 'Missing: a, b. Unexpected: c.', or '' if there are none."""
    sentences = []
    for problem, names in names_by_problem.items():
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        if names:
            sentences.append(f"{problem.capitalize()}: {', '.join(names[:10])}{more}.")
    return " ".join(sentences)
