"""The kernels under AddressSanitizer and UBSan, without Python or Paddle."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import paddle_moe as pm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sanitizers")]  # to compile them once
HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "custom_ops"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread"]
X86_FLAGS = {"avx2": ["-mavx2", "-mf16c", "-mfma"], "avx512": ["-mavx512f"]}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")

    def compile_source(source):
        target = folder / f"{source.parent.name}-{source.stem}.o"
        flags = [
            "-std=c++17",
            "-O1",
            "-w",
            "-ffp-contract=off",
            f"-I{SOURCES}",
            f"-I{HERE}",
            *SANITIZE,
        ]
        flags += X86_FLAGS.get(source.stem, []) if platform.machine() == "x86_64" else []
        subprocess.run(["g++", *flags, "-x", "c++", "-c", source, "-o", target], check=True)
        return target

    patterns = ("cpu/*.cc", "cuda/*.cu", "core/*.cc")
    sources = [*HERE.glob("*.cc"), *(path for each in patterns for path in SOURCES.glob(each))]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_source, sources))
    subprocess.run(["g++", *SANITIZE, *objects, "-o", folder / "checks"], check=True)
    return folder / "checks"


@pytest.mark.parametrize("kernels", ["avx512", "avx2", "portable", "cuda"])
def test_kernels(program, kernels):
    """For "cuda", the kernels' source runs on the CPU: see cuda_runtime.h."""
    if kernels not in [*pm.ops.vector_paths(), "cuda"]:
        pytest.skip(f"this processor lacks {kernels}")
    result = subprocess.run([program, kernels], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (0, "all checks passed\n"), result.stderr
