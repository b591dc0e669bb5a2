#!/usr/bin/env bash
# Everything that needs a GPU. Run it with the package built for CUDA, and with the test and bench
# extras installed. Arguments go to bench.py.
# KERNELS_ONLY=1 leaves out all that needs Paddle's own kernels, for a GPU that Paddle has none for.
set -euo pipefail
cd "$(dirname "$0")/.."
kernels=(tests/test_gpu.py tests/test_ops.py tests/test_clip.py tests/optimizer/test_kernels.py
  tests/test_exact.py
  -m 'gpu and not paddle_kernels')

(cd / && python -m paddle_moe) | grep 'self-check on gpu.*ok'
pytest -q "${kernels[@]}"
for tool in memcheck racecheck initcheck; do
  # One allocation a tensor, or a write past its end would land inside Paddle's pool.
  FLAGS_use_system_allocator=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=paddle_moe pytest -q "${kernels[@]}" -k 'not 2_to_the_31 and not profiler and not graph'
done

if [ -z "${KERNELS_ONLY:-}" ]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  pytest -q -m 'gpu and paddle_kernels'
  python tools/bench_limits.py --workloads gpt2 moe-fine '30 decades'
  python tools/bench_moe.py
  python examples/train.py --steps 20 --out "$scratch/alone"
  for dtype in bfloat16 float16; do
    python examples/train.py --steps 20 --dtype "$dtype" --out "$scratch/$dtype"
  done
  if [ "$(python -c 'import paddle; print(paddle.device.cuda.device_count())')" -ge 2 ]; then
    PADDLE_MOE_TEST_NCCL=1 pytest -q -m 'ranks and not pretrained' tests/parallel tests/models \
      tests/reduce tests/sharding tests/optimizer/test_distributed*.py tests/test_{exact,adaptive}.py
    PADDLE_MOE_TEST_NCCL=1 pytest -q tests/half_types tests/fleet tests/test_gpu_path.py
    for cut in ep tp sharding; do
      python tools/launch.py --gpus 2 examples/train.py --steps 20 "--$cut" 2 --out "$scratch/$cut"
      python tools/compare_runs.py "$scratch/alone" "$scratch/$cut"
    done
    python tools/launch.py --gpus 2 tools/bench_reduce.py
  else
    echo "NCCL is not checked: that takes two GPUs."
  fi
else
  set -- --skip paddle paddle-moe-clip "$@"
fi
python tools/bench.py --device gpu "$@"
