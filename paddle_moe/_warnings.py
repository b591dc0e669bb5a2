"""Issues all the package's warnings, so that one filter covers them: `error:::paddle_moe`."""

import warnings
from typing import Any

_shown: dict[Any, Any] = {}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    # Not `warnings.warn`: its stacklevel would name a module that depends on who has called us.
    warnings.warn_explicit(message, category, __file__, 0, module="paddle_moe", registry=_shown)
