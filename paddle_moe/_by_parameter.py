"""Facts about parameters, kept apart from them so that no copy or file takes them along."""

import weakref
from typing import Generic, TypeVar

_Fact = TypeVar("_Fact")


class ByParameter(Generic[_Fact]):
    """An entry ends with its parameter. A WeakKeyDictionary would compare the tensors' values."""

    def __init__(self) -> None:
        self._facts: dict[int, _Fact] = {}

    def __len__(self) -> int:
        return len(self._facts)

    def get(self, parameter: object) -> _Fact | None:
        return self._facts.get(id(parameter))

    def put(self, parameter: object, fact: _Fact) -> _Fact:
        if id(parameter) not in self._facts:
            weakref.finalize(parameter, self._facts.pop, id(parameter)).atexit = False
        self._facts[id(parameter)] = fact
        return fact
