#!/usr/bin/env bash
# Packages every crate, then uses them as a stranger would: from the packages, from a git URL,
# and through `cargo install`. The git URL gives the last commit, so commit first.
# Arguments go to `cargo package`; `--exclude opforge-candle` saves building candle.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}

cd "$root"
version=$(cargo pkgid | sed 's/.*[#@]//')
cargo package --workspace --exclude opforge-released --exclude opforge-python --exclude opforge-llm "$@"

echo '[patch.crates-io]' >"$work/packages.toml"
for name in opforge{,-codegen,-macros,-runtime,-templates}; do
    tar -xmzf "$CARGO_TARGET_DIR/package/$name-$version.crate" -C "$work"
    echo "$name = { path = '$work/$name-$version' }" >>"$work/packages.toml"
done

# Runs the quickstart, which declares an op and checks its results, in a crate of its own.
run_outside() {
    local crate=$work/$1 dependency=$2
    shift 2
    cargo new --quiet --vcs none "$crate"
    echo "opforge = $dependency" >>"$crate/Cargo.toml"
    cp "$root/examples/quickstart.rs" "$crate/src/main.rs"
    cp "$root/Cargo.lock" "$crate"
    (cd "$crate" && cargo run --config profile.dev.debug=false "$@")
}
run_outside from-packages "'=$version'" --config "$work/packages.toml"
run_outside from-git "{ git = 'file://$root', rev = '$(git rev-parse HEAD)' }"

cd "$work"
cargo install --debug --config profile.dev.debug=false --config packages.toml \
    --path "opforge-$version" --features cli --root installed
installed/bin/opforge emit "$root/examples/quickstart.rs" im2col --shape img=1,3,8,8 \
    --arg k=3 --arg stride=1 --arg pad=1 | grep __global__
echo "The packages, the git URL and the installed command all work."
