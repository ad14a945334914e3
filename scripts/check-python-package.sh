#!/usr/bin/env bash
# Installs the Python package as a stranger would, from a wheel and from a git URL, and runs its example outside the
# checkout. `python` must have PyTorch. The git URL gives the last commit, so commit first.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
unset PYTHONPATH

cd "$work"
cp -r "$root/adapters/python/examples" .

run_outside() {
    python -m venv --system-site-packages "$1"
    "$1/bin/pip" install --quiet --ignore-installed --no-deps "$2"
    "$1/bin/python" examples/train.py
}
python -m pip wheel --quiet --no-deps "$root/adapters/python"
run_outside from-wheel opforge-*.whl
run_outside from-git "git+file://$root@$(git -C "$root" rev-parse HEAD)#subdirectory=adapters/python"
echo "The wheel and the git URL both work."
