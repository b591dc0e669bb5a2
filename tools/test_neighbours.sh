#!/usr/bin/env bash
# Runs the tests against PaddleFormers, transformers and zclip. Their pinned packages go into a
# throwaway environment, which sees Paddle and our build in the one of `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

venv=${VENV:-.venv}
make --silent VENV="$venv" "$venv/with-test"
"$venv/bin/python" -m venv "$scratch"
packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
echo "import site; site.addsitedir('$(packages "$venv")')" >"$(packages "$scratch")/ours.pth"
"$scratch/bin/pip" install --quiet --no-compile 'paddle-moe[neighbours]'
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # which would find those of the packages that are shadowed
export PADDLE_MOE_TEST_NO_SKIPS=1
run() { "$scratch/bin/python" -m pytest -q -p xdist -n 2 --dist loadgroup "$@"; }
run -m paddleformers "$@"
# Apart, since importing PaddleFormers hides PyTorch from transformers. It also brings a package
# that calls itself torchcodec, beside which transformers cannot import a model.
"$scratch/bin/pip" uninstall --quiet --yes paddlecodec
run -m 'transformers and not gpu' "$@"  # tools/check_gpu.sh runs those
