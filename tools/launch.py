"""Runs a script on several CPU ranks of this machine: launch.py RANKS SCRIPT [ARGUMENT ...]"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def environment() -> dict[str, str]:
    loopback = {"POD_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    return {**os.environ, **loopback, "OMP_NUM_THREADS": "1"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(ranks: int, logs: Path, port: int | None = None, nodes: int = 1) -> list[str]:
    """To be followed by the script and its arguments."""
    return [
        *(sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1"),
        *("--master", f"127.0.0.1:{port or free_port()}", "--nnodes", str(nodes)),
        *("--nproc_per_node", str(ranks), "--enable_gpu_log", "0", "--log_level", "WARNING"),
        *("--log_dir", str(logs)),
    ]


if __name__ == "__main__":
    # The launcher may write the whole environment into its logs, so they do not outlive it.
    with tempfile.TemporaryDirectory() as folder:
        launcher = command(int(sys.argv[1]), Path(folder))
        sys.exit(subprocess.run([*launcher, *sys.argv[2:]], env=environment()).returncode)
