#!/usr/bin/env bash
# Installs HEAD from a clone, an sdist, a wheel and a git URL, and runs each outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The first build compiles the sdist's sources. The others would give the same objects, so they
# reuse those, and only link.
cat >compiler <<'END'
#!/usr/bin/env bash
[[ ${*: -4:1} == -c ]] || exec g++ "$@"
kept=$(dirname "$0")/$(sha256sum <"${*: -3:1}" | cut -c-32).o
[[ -f $kept ]] || g++ "${@:1:$#-1}" "$kept" || exit
cp "$kept" "${*: -1}"
END
chmod +x compiler
export CXX=$scratch/compiler CXXFLAGS=-O0

git clone --quiet "$repository" clone
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }

python3 -m venv user
user/bin/pip install --quiet --upgrade pip  # older ones misread a local git URL with extras
for source in "./clone[cpu,models]" "$(echo dist/*.tar.gz)[cpu]" "$(echo dist/*.whl)[cpu]" \
  "paddle-moe[cpu] @ git+file://$scratch/clone"; do
  echo "== pip install $source"
  user/bin/pip install --quiet "$source"
  user/bin/python -m paddle_moe
  test -f user/lib/python*/site-packages/paddle_moe/py.typed
  user/bin/pip uninstall --quiet --yes paddle-moe
done
