#!/usr/bin/env bash
# Builds against another Paddle in a throwaway environment, and runs the tests on that build.
#   tools/test_with_paddle.sh paddlepaddle==3.1.1 [pytest arguments]
# TRITON=triton==3.7.0 chooses that too.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch"
"$scratch/bin/pip" install --quiet --upgrade pip setuptools wheel
"$scratch/bin/pip" install --quiet "$1"
"$scratch/bin/pip" install --quiet --no-build-isolation '.[test]' "${TRITON:-triton}"
(cd "$scratch" && bin/python -m paddle_moe | tee report)
[ -z "${EXPECT_CUDA:-}" ] || grep -q 'CUDA kernels: sm_' "$scratch/report"
"$scratch/bin/pytest" -q -n 2 --dist loadgroup "${@:2}"
