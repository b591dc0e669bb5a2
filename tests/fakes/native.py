"""Builds and loads the fakes' C++. It must not import Paddle."""

import ctypes
import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).resolve().parent
_BUILT = _HERE.parents[1] / "build/fakes"
_PADDLE = Path(importlib.util.find_spec("paddle").origin).parent


def _library(name, *flags):
    source, core = _HERE / f"{name}.cc", (_PADDLE / "libs/libphi_core.so")
    inputs = [source.read_bytes(), (_HERE / "widened.h").read_bytes(), bytes(core)]
    digest = hashlib.sha256(b"".join([*inputs, b"%d" % core.stat().st_size])).hexdigest()
    built = _BUILT / f"{name}-{digest[:12]}.so"
    _BUILT.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            draft = built.with_suffix(".draft")
            command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", source, *flags, "-o", draft]
            subprocess.run(command, check=True)
            draft.replace(built)
    return built


def load_before_paddle():
    """A symbol that is loaded first wins over Paddle's own."""
    assert "paddle" not in sys.modules
    ctypes.CDLL(_library("auto_cast", "-O1", "-ldl"), ctypes.RTLD_GLOBAL)


def add_half_kernels():
    headers = [f"-I{_PADDLE}/include", f"-I{_PADDLE}/include/third_party"]
    links = [f"-L{_PADDLE}/libs", f"-Wl,-rpath,{_PADDLE}/libs", "-l:libphi_core.so"]
    flags = ["-DPADDLE_WITH_CUSTOM_KERNEL", *headers, *links, "-l:libcommon.so"]
    ctypes.CDLL(_library("half_kernels", *flags)).add_half_kernels()
