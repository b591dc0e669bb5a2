"""`python -m paddle_moe`: says how the package was built, and checks that it computes."""

import sys

import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe import _paddle, ops


def clips_correctly(place: object) -> bool:
    random = np.random.default_rng(0)
    arrays = [
        random.normal(size=100_003).astype(kind) for kind in ("float16", "float32", "float64")
    ]
    tensors = [paddle.to_tensor(array, place=place) for array in arrays]
    expected = np.sqrt(sum(np.sum(array.astype(np.float64) ** 2) for array in arrays))
    norm = ops.clip_by_global_norm_(tensors, expected / 2).numpy()
    return bool(abs(norm / expected - 1) < 1e-6) and all(
        np.allclose(tensor.numpy(), array / 2, rtol=1e-3, atol=1e-7)
        for tensor, array in zip(tensors, arrays, strict=True)
    )


def main() -> int:
    print(f"paddle_moe {pm.__version__}, built for {_paddle.build_name()}")
    print(f"CUDA kernels: {ops.CUDA_ARCHS or 'not built'}")
    print(f"vector path: {ops.get_vector_path()} (available: {', '.join(ops.vector_paths())})")
    print(f"threads: {pm.get_num_threads()}")
    places = {"cpu": paddle.CPUPlace()}
    if (device := _paddle.current_device()) != _paddle.HOST:
        places[f"gpu:{device}"] = paddle.CUDAPlace(device)
    results = {name: clips_correctly(place) for name, place in places.items()}
    for name, passed in results.items():
        print(f"self-check on {name}: {'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
