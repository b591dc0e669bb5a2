"""Builds the extension against the Paddle that the build can import, with CUDA if that has it.

Paddle is never a dependency of the package, so an install does not replace the user's. An isolated
build, from a clone, an sdist or a git URL, compiles against the CPU Paddle that pyproject.toml
names, and a wheel of it needs that Paddle. Any other needs `--no-build-isolation`. If Paddle
changes afterwards, the import fails with the command that rebuilds.

`PADDLE_MOE_CUDA_ARCHS` lists the GPU architectures, such as `80,90`, or is `none` for no CUDA. The
default is the local GPU, or else sm_70 (or nvcc's oldest) to sm_90. PTX is added for the newest.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("custom_ops")
OBJECTS = Path("build/objects")  # not pip's temporary folder, so that a second install is quick
# Only these files may use these instructions. The processor is asked before any of them runs.
X86_FLAGS = {
    "avx2.cc": ["-mavx2", "-mf16c", "-mfma"],
    # GCC 12 warns of its own intrinsics.
    "avx512.cc": ["-mavx512f", "-Wno-uninitialized", "-Wno-maybe-uninitialized"],
}


@dataclass(frozen=True)
class Paddle:
    folder: Path
    version: str
    commit: str
    cuda: str

    @classmethod
    def find(cls) -> "Paddle":
        # Read, not imported: a GPU build may not import on a machine without a driver.
        spec = importlib.util.find_spec("paddle")
        if spec is None or spec.origin is None:
            raise SystemExit(
                "Paddle is not installed. Install paddlepaddle or paddlepaddle-gpu first, "
                'or leave out --no-build-isolation and run: pip install ".[cpu]"'
            )
        folder = Path(spec.origin).parent
        text = (folder / "version/__init__.py").read_text(encoding="utf-8")
        fields = dict(re.findall(r"^(\w+) *= *'(.*)'", text, re.MULTILINE))
        return cls(folder, fields["full_version"], fields["commit"], fields["cuda_version"])

    @property
    def stamp(self) -> str:
        """Spelled as paddle_moe/_extension.py spells it."""
        kind = "CPU" if self.cuda == "False" else f"CUDA {self.cuda}"
        return f"Paddle {self.version} ({kind}, commit {self.commit[:10]})"


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = home and shutil.which(f"{home}/bin/nvcc")
    found = found or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not found:
        raise SystemExit(
            "This Paddle has CUDA, but nvcc was not found. Put it on PATH or set CUDA_HOME, "
            "or set PADDLE_MOE_CUDA_ARCHS=none to build for the CPU only."
        )
    return found


def toolkit_flags(nvcc: str, variable: str) -> list[str]:
    """The -I or -L flags that nvcc itself uses, wherever its toolkit is installed."""
    plan = subprocess.run([nvcc, "--dryrun", "empty.cu"], capture_output=True, text=True).stderr
    line = re.search(rf"^#\$ {variable}=(.*)", plan, re.MULTILINE)
    return re.findall(r'-[IL][^"\s]+', line[1]) if line else []


def cuda_archs(nvcc: str) -> list[int]:
    known = sorted(set(map(int, re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code")))))
    if asked := os.environ.get("PADDLE_MOE_CUDA_ARCHS"):
        words = [re.sub(r"sm_|\.|\+PTX", "", word) for word in re.findall(r"[^\s,;]+", asked)]
        if not words or not set(words) <= set(map(str, known)):
            raise SystemExit(f"PADDLE_MOE_CUDA_ARCHS is {asked!r}. Use 'none' or some of {known}.")
        return sorted(set(map(int, words)))
    if shutil.which("nvidia-smi"):
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        local = {int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", listing)}
        if local and local <= set(known):
            return sorted(local)
    return [arch for arch in (70, 75, 80, 86, 89, 90) if arch in known]


def nvcc_warning(nvcc: str, paddle: Paddle) -> str:
    """CUDA's runtime is linked in, and each major version needs a newer driver than the last."""
    release = re.search(r"release (\d+)\.", output_of(nvcc, "--version"))
    wanted = paddle.cuda.partition(".")[0]
    if release is None or int(release[1]) <= int(wanted):
        return ""
    return (
        f"nvcc is of CUDA {release[1]}, but Paddle was built with CUDA {paddle.cuda}. A driver "
        f"that runs Paddle may be too old for these kernels. If so, point CUDA_HOME at CUDA "
        f"{wanted} and build again."
    )


class BuildExtension(build_ext):
    """Paddle's own setup() overwrites the package's __init__.py, and setuptools has no nvcc."""

    def build_extension(self, ext: Extension) -> None:
        paddle = Paddle.find()
        with_cuda = paddle.cuda != "False" and os.environ.get("PADDLE_MOE_CUDA_ARCHS") != "none"
        with_spmd = (paddle.folder / "include/paddle/phi/api/ext/spmd_infer.h").exists()
        nvcc = find_nvcc() if with_cuda else ""
        archs = cuda_archs(nvcc) if with_cuda else []
        mismatch = nvcc_warning(nvcc, paddle) if with_cuda else ""
        if mismatch:  # pip hides this without -v, so python -m paddle_moe repeats it
            warnings.warn(mismatch, stacklevel=1)
        compiler = os.environ.get("CXX", "g++").split()
        common = ["-std=c++17", "-O3", f"-I{SOURCES}", "-D_GLIBCXX_USE_CXX11_ABI=1"]
        host = [*compiler, *common, "-fPIC", "-fvisibility=hidden", "-Wall", "-DNDEBUG"]
        # Without contraction, every vector path rounds alike.
        host += ["-ffp-contract=off", "-fno-math-errno"]
        binding = [
            *host,
            "-O2",
            "-DPADDLE_WITH_CUSTOM_KERNEL",
            f"-DPADDLE_MOE_WITH_SPMD={with_spmd:d}",
            f'-DPADDLE_MOE_BUILT_FOR="{paddle.stamp}"',
            f'-DPADDLE_MOE_CUDA_ARCHS="{" ".join(f"sm_{arch}" for arch in archs)}"',
            f'-DPADDLE_MOE_NVCC_WARNING="{mismatch}"',
            f"-isystem{paddle.folder}/include",
            f"-isystem{paddle.folder}/include/third_party",
            f"-isystem{sysconfig.get_path('include')}",
        ]
        link = [f"-L{paddle.folder}/base", "-Wl,--no-as-needed", "-l:libpaddle.so", "-pthread"]
        link += ["-Wl,-rpath,$ORIGIN/../paddle/base:$ORIGIN/../paddle/libs"]

        commands = {}
        for source in map(Path, ext.sources):
            if source.suffix == ".cc" and (with_spmd or source.stem != "spmd"):
                commands[source] = list(binding if source.parts[1] == "paddle" else host)
                commands[source] += os.environ.get("CXXFLAGS", "").split()
                if "x86_64" in sysconfig.get_platform():
                    commands[source] += X86_FLAGS.get(source.name, [])
            elif source.suffix == ".cu" and with_cuda:
                codes = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
                codes.append(f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}")
                commands[source] = [nvcc, *common, *codes, "--expt-relaxed-constexpr"]
                # A slice's ragged end must round as the middle of a tensor does.
                commands[source] += ["-Xcompiler=-fPIC,-fvisibility=hidden", "--fmad=false"]
        if with_cuda:
            headers = toolkit_flags(nvcc, "INCLUDES")
            headers += [f"{flag}/cccl" for flag in headers]
            commands[SOURCES / "paddle/compat/stream.cc"] += ["-DPADDLE_WITH_CUDA", *headers]
            commands[SOURCES / "paddle/backends.cc"] += ["-DPADDLE_MOE_WITH_CUDA"]
            folders = toolkit_flags(nvcc, "LIBRARIES")
            folders += [flag.removesuffix("64") for flag in folders]  # as NVIDIA's wheels have it
            link += [*folders, "-lcudart_static", "-ldl", "-lrt"]

        newest_header = max(Path(header).stat().st_mtime for header in ext.depends)

        def compile_source(source: Path) -> str:
            # The command is in the name, so an object is never reused with another Paddle.
            command = [*commands[source], "-c", str(source)]
            target = Path(OBJECTS, f"{source.stem}-{crc32(repr(command).encode()):x}.o")
            newest = max(newest_header, source.stat().st_mtime)
            if self.force or not target.exists() or target.stat().st_mtime < newest:
                print("compiling", source, flush=True)
                subprocess.run([*command, "-o", target], check=True)
            return str(target)

        library = Path(self.get_ext_fullpath(ext.name))
        for folder in (OBJECTS, library.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            objects = list(pool.map(compile_source, commands))
        subprocess.run([*compiler, "-shared", *objects, *link, "-o", library], check=True)


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.rglob(pattern))


setup(
    ext_modules=[Extension("paddle_moe._C", files("*.cc", "*.cu"), depends=files("*.h", "*.cuh"))],
    cmdclass={"build_ext": BuildExtension},
)
