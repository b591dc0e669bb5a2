#!/usr/bin/env bash
# Runs the tests against PaddleFormers and transformers, in a throwaway environment.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

make --silent VENV="$scratch" "$scratch/has-paddle"
"$scratch/bin/pip" install --quiet --no-build-isolation '.[neighbours]'
# One after the other, since importing PaddleFormers hides PyTorch from transformers.
for neighbour in paddleformers transformers; do
  PADDLE_MOE_TEST_NO_SKIPS=1 "$scratch/bin/pytest" -q -m "$neighbour" "$@"
done
