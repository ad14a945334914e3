#!/usr/bin/env bash
# Times the debug build of a crate with 20 ops of its own: from clean, and after an edit to one.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset CARGO_TARGET_DIR

cargo new --quiet --vcs none "$work/twenty"
cd "$work/twenty"
echo "opforge = { path = '$root' }" >>Cargo.toml
cp "$root/Cargo.lock" .
{
    for n in $(seq 20); do
        echo "#[opforge::op]
fn blur$n<T: Float>(img: [T; [N, C, H, W]], taps: [T; [K, K]], pad: usize) -> [T; [N, C, H, W]] {
    |n, c, y, x| $n.0 * sum(0..K, 0..K, |i, j| {
        taps[[i, j]] * img.get([n, c, y + i - pad, x + j - pad]).unwrap_or(0.0)
    })
}"
    done
    echo "fn main() -> opforge::Result<()> {
    let img = opforge::Tensor::<f32>::zeros(&opforge::Device::cpu(), &[1, 1, 3, 3])?;
    let taps = img.view().reshape(&[3, 3])?;"
    for n in $(seq 20); do
        echo "    blur$n::vjp(&img, &taps, 1, &blur$n(&img, &taps, 1)?).img.run()?;"
    done
    echo "    Ok(()) }"
} >src/main.rs

cargo fetch --quiet
TIMEFORMAT='clean build: %1R s (%1U s of CPU)'
time cargo build --quiet
TIMEFORMAT='after an edit: %1R s (%1U s of CPU)'
for digit in 1 2 3; do
    sed -i "s/| 7\.[0-9] /| 7.$digit /" src/main.rs
    time cargo build --quiet
done
target/debug/twenty

cargo clean --quiet -p opforge
TIMEFORMAT='the opforge crate alone, with every standard op: %1R s (%1U s of CPU)'
time cargo build --quiet -p opforge
