#!/usr/bin/env bash
# Everything that needs a GPU: the tests, compute-sanitizer and the benchmark. Run it with the
# package built for CUDA, and pytest, hypothesis and PyTorch installed. Arguments go to bench.py.
set -euo pipefail
cd "$(dirname "$0")/.."
suite=(tests/test_gpu.py tests/test_ops.py tests/test_clip.py tests/optimizer/test_kernels.py -m gpu)

(cd / && python -m paddle_moe) | grep 'self-check on gpu.*ok'
pytest -q "${suite[@]}"
for tool in memcheck racecheck initcheck; do
  # One allocation a tensor, or a write past its end would land inside Paddle's pool.
  FLAGS_use_system_allocator=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=paddle_moe pytest -q "${suite[@]}" -k 'not 2_to_the_31 and not profiler and not graph'
done
python tools/bench.py --device gpu "$@"
