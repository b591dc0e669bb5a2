"""Loads the compiled extension, after checking that it was built for this Paddle."""

import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType

from paddle_moe._paddle.runtime import build_name, register_custom_ops

_REBUILD = (
    "Rebuild it for the installed Paddle. In its source folder, or with its URL for the dot, run:\n"
    "  pip install setuptools wheel\n"
    "  pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir ."
)


def load() -> ModuleType:
    spec = importlib.util.find_spec("paddle_moe._C")
    if spec is None or spec.origin is None:
        raise ImportError(
            f"{Path(__file__).parent} has no compiled extension. If that is a source checkout, "
            'run Python from another folder, or build it in place: pip install -e ".[cpu]"'
        )
    stamp = re.search(rb"paddle_moe built for <([^>]+)>", Path(spec.origin).read_bytes())
    built_for = stamp[1].decode() if stamp else "an unknown Paddle"
    if built_for != build_name():
        raise ImportError(
            f"paddle_moe was built for {built_for}, but {build_name()} is installed. " + _REBUILD
        )
    module = importlib.import_module(spec.name)
    register_custom_ops(spec.origin)
    return module
