"""`python -m paddle_moe`: says how the package was built, and checks that it computes.

It compares every kernel in every dtype, on the CPU and the current GPU, with the portable CPU
loops, and Triton's kernels with NumPy. It needs none of Paddle's own kernels, and warns if Paddle
has none for the GPU. Run it outside the clone, where Python would find the uncompiled source.
"""

import sys

import paddle

from paddle_moe import __version__, _selfcheck, ops
from paddle_moe._paddle.runtime import HOST, build_name, current_device, lacks_kernels_for
from paddle_moe.kernels import launch


def main() -> int:
    print(f"paddle_moe {__version__}, built for {build_name()}")
    print(f"CUDA kernels: {ops.CUDA_ARCHS or 'not built'}")
    if ops.NVCC_WARNING:
        print(f"warning: {ops.NVCC_WARNING}")
    print(f"vector path: {ops.get_vector_path()} (available: {', '.join(ops.vector_paths())})")
    print(f"threads: {ops.get_num_threads()}")
    places = {"cpu": paddle.CPUPlace()}
    if (device := current_device()) != HOST:
        places[f"gpu:{device}"] = paddle.CUDAPlace(device)
    if lacks_kernels_for(device):
        print(
            f"warning: Paddle {paddle.__version__} has no kernels of its own for this GPU, so no "
            "model can run on it. Install the GPU build of Paddle 3 from Paddle's own package "
            "index, and build paddle_moe again."
        )
    if obstacle := launch.obstacle(device):
        print(f"Triton's kernels: not in use ({obstacle}), so Paddle's operators run instead")
    else:
        print("Triton's kernels: in use")
    results = {f"on {name}": _selfcheck.failures(place) for name, place in places.items()}
    if not obstacle:
        results[f"of Triton's kernels on {list(places)[-1]}"] = _selfcheck.triton_failures()
    for name, failures in results.items():
        print(f"self-check {name}: {'FAILED: ' + ', '.join(failures) if failures else 'ok'}")
    return 1 if any(results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
