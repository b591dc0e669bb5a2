"""Tells a setting that a run has changed, which is state, from an argument of the script."""

from collections.abc import Mapping
from typing import Any


class InitialValues:
    """Remembers the learning rate or max norm that a script set before its first step.

    That is the constructor's argument, and the last value that was set after it.
    """

    def __init__(self, value: float, is_certain: bool = True) -> None:
        self._values, self._is_certain, self._is_resumed = [value], is_certain, False
        self._of_the_run = self._values  # after a resume, those of the script that began the run

    def note(self, value: float, has_stepped: bool) -> None:
        if not has_stepped and not self._is_resumed:
            self._values[1:] = [value]

    def has_changed(self, current: float) -> bool:
        return self._of_the_run != [current]

    def state(self, current: float) -> dict[str, Any]:
        return {"value": current, "initial": list(self._of_the_run), "is_certain": self._is_certain}

    def differs_from(self, saved: Mapping[str, Any]) -> bool:
        """Whether this script starts from another value than the one that saved did."""
        (argument, *set_later), theirs = self._values, saved["initial"]
        return argument != theirs[0] or set_later not in ([], theirs[-1:])

    def resume(self, saved: Mapping[str, Any], current: float) -> float:
        if self.differs_from(saved):
            return current
        self._of_the_run, self._is_resumed = list(saved["initial"]), True
        return float(saved["value"])
