"""Runs a script on several ranks of this machine: launch.py [--gpus] RANKS SCRIPT [ARGUMENT ...]

The ranks run on the CPU and talk by gloo, whatever GPUs there are. With --gpus, each takes a GPU
and they talk by NCCL.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def environment(gpus: bool = False) -> dict[str, str]:
    own = {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if gpus:
        return {**os.environ, **own, "PADDLE_DISTRI_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}
    return {**os.environ, **own, "PADDLE_DISTRI_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": ""}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(
    ranks: int, logs: Path, port: int | None = None, nodes: int = 1, gpus: bool = False
) -> list[str]:
    """To be followed by the script and its arguments, and run in `environment(gpus)`."""
    # The launcher wants a device for each rank, and takes the empty list for one with no name.
    devices = [] if gpus else ["--devices", "," * (ranks - 1)] * (ranks > 1)
    return [
        *(sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", *devices),
        *("--master", f"127.0.0.1:{port or free_port()}", "--nnodes", str(nodes)),
        *("--nproc_per_node", str(ranks), "--enable_gpu_log", "0", "--log_level", "WARNING"),
        *("--log_dir", str(logs)),
    ]


if __name__ == "__main__":
    on_gpus = sys.argv[1:2] == ["--gpus"]
    arguments = sys.argv[1 + on_gpus :]
    if len(arguments) < 2 or not arguments[0].isdecimal():
        sys.exit(__doc__)
    # The launcher may write the whole environment into its logs, so they do not outlive it.
    with tempfile.TemporaryDirectory() as folder:
        launcher = command(int(arguments[0]), Path(folder), gpus=on_gpus)
        sys.exit(subprocess.run([*launcher, *arguments[1:]], env=environment(on_gpus)).returncode)
