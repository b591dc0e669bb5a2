"""Runs a script on the emulated GPU: run.py SCRIPT [ARGUMENT ...]"""

import os
import runpy
import sys
from pathlib import Path

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
root = Path(__file__).resolve().parents[2]
sys.path[:1] = map(str, (Path(sys.argv[0]).resolve().parent, root / "tests", root / "tools"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from fakes import native  # noqa: E402

native.load_before_paddle()

from fakes import (  # noqa: E402
    accelerator,
    expert_dispatch,
    flashmask,
    half_types,
    memory_efficient,
    nccl,
)

half_types.enable()
accelerator.enable()
expert_dispatch.enable()
flashmask.enable()
memory_efficient.enable()
with nccl.enabled():
    runpy.run_path(sys.argv[0], run_name="__main__")
