#!/usr/bin/env bash
# Everything that needs a GPU. Run it with the package built for CUDA, and with the test and bench
# extras installed. Arguments go to benchmarks/kernels.py.
# Where Paddle has no kernels of its own for this GPU, or with KERNELS_ONLY=1, it leaves out all
# that needs them.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export OMP_NUM_THREADS=1 PADDLE_MOE_NUM_THREADS=2
declare -A running

# start NAME COMMAND...: runs it beside the others. One that takes too long has failed.
start() {
  timeout --verbose "${SECONDS_A_JOB:-170}" "${@:2}" >"$scratch/$1.log" 2>&1 &
  running[$1]=$!
}

finish() {
  local name status=0
  for name in "${!running[@]}"; do
    if wait "${running[$name]}"; then
      echo "ok: $name: $(tail -n 1 "$scratch/$name.log")"
    else
      echo "FAILED: $name" && tail -n 60 "$scratch/$name.log"
      status=1
    fi
  done
  running=()
  return "$status"
}

(cd / && python -m paddle_moe) | tee "$scratch/report"
grep -q 'self-check on gpu.*ok' "$scratch/report" || { echo "FAILED: Paddle sees no GPU."; exit 1; }
# Such a Paddle gives garbage, and no error.
adds='import paddle; assert (paddle.arange(99) + 1).numpy().tolist() == list(range(1, 100))'
[ -n "${KERNELS_ONLY:-}" ] || python -c "$adds" 2>/dev/null || KERNELS_ONLY=1

tests=(pytest -q -p no:cacheprovider)
slim='gpu and not paddle_kernels'
# Only these are imported, so the host needs no library that the other tests use.
files=(tests/ops/test_{gpu,ops}.py tests/clip/test_{global,exact}_norm.py
  tests/optimizer/{,compact/}test_kernels.py tests/optimizer/muon/test_rule.py
  tests/kernels/test_*.py)
start kernels "${tests[@]}" -m "$slim and not slow" "${files[@]}"
start huge-tensors "${tests[@]}" -m "$slim and slow" "${files[@]}"
start real-text env PADDLE_MOE_TEST_NO_SKIPS=1 "${tests[@]}" -m gpu \
  tests/integration/test_real_text.py
for tool in memcheck racecheck initcheck; do
  # One allocation a tensor, or a write past its end would land inside Paddle's pool. Each kernel
  # that Paddle lacks would be an API error. initcheck must also see what cuBLAS writes.
  sanitize=(env FLAGS_use_system_allocator=1 compute-sanitizer --tool "$tool" --error-exitcode 1
    --report-api-errors no)
  [ "$tool" = initcheck ] || sanitize+=(--kernel-name kns=paddle_moe)
  # The self-check launches every kernel in every dtype, on sizes that a sanitizer gets through.
  start "$tool" "${sanitize[@]}" "${tests[@]}" -m gpu tests/ops/test_gpu.py -k self_check
  start "$tool-compact-and-muon" "${sanitize[@]}" "${tests[@]}" -m "$slim" "${files[@]}" \
    -k 'what_is_kept or is_set_leads or every_type'
done
if [ -n "${KERNELS_ONLY:-}" ]; then
  echo "Paddle's own kernels are not used, so the models' layers and NCCL are not checked."
  finish
  python benchmarks/kernels.py --device gpu --without-paddle-kernels "$@"
  exit
fi

start layers "${tests[@]}" -m 'gpu and paddle_kernels' tests
for dtype in float32 bfloat16 float16; do
  start "example-$dtype" python examples/train.py --steps 20 --dtype "$dtype" --out "$scratch/$dtype"
done
finish
python benchmarks/kernels.py --device gpu "$@"
PADDLE_MOE_TEST_NCCL=1 "${tests[@]}" -m 'not ranks' tests/moe/test_kernels.py
python benchmarks/moe_layer.py
python benchmarks/moe_layer.py --shapes

if [ "$(python -c 'import paddle; print(paddle.device.cuda.device_count())')" -lt 2 ]; then
  echo "NCCL is not checked: that takes two GPUs."
  exit
fi
PADDLE_MOE_TEST_NCCL=1 "${tests[@]}" -m 'ranks and not pretrained' \
  tests/{clip,layout,models,moe,reduce,sharding} tests/optimizer/test_distributed*.py \
  tests/interop/test_optimizer_wrappers.py
PADDLE_MOE_TEST_NCCL=1 "${tests[@]}" tests/interop/{test_amp.py,fleet} \
  tests/optimizer/test_mixed_precision.py tests/package/test_gpu_branches.py
for axis in ep tp sharding; do
  python tools/launch.py --gpus 2 examples/train.py --steps 20 "--$axis" 2 --out "$scratch/$axis"
  python examples/compare_runs.py "$scratch/float32" "$scratch/$axis"
done
python tools/launch.py --gpus 2 benchmarks/reduce.py
