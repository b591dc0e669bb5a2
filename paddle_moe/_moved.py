"""Import paths that programs and pickles still use, for modules that now lie elsewhere.

They are aliases, since as modules of their own they would close circles of imports.
"""

import importlib
import sys

_MOVED = {
    "sharding.checkpoint": "checkpoint",
    "models.moe": "moe.layer",
    "models.experts": "moe.experts",
    "clipping": "clip",
    "clipping.engine": "clip.pickles",
    "clipping.roles": "clip.pickles",
    "clipping.static": "clip.static",
}


def install_aliases() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[f"paddle_moe.{old}"] = importlib.import_module(f"paddle_moe.{new}")
        parent, _, name = f"paddle_moe.{old}".rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)
