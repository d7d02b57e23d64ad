#!/usr/bin/env bash
# Builds one fuzz target and runs it for some seconds. Further arguments go to libFuzzer.
# The corpus, and any input that fails, are kept under target/fuzz.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
repo=$here/../..

if [ $# -lt 2 ] || [ ! -f "$here/targets/$1.rs" ]; then
    echo "usage: $0 ext4|files|layers|manifest|maps|pax|queue|sockets|tar|trim|vhs SECONDS [LIBFUZZER-OPTION...]" >&2
    exit 2
fi
target=$1 seconds=$2 work=$repo/target/fuzz
shift 2

cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
# The parsers are fuzzed with the versions that they ship with.
cp "$repo/Cargo.lock" "$here/Cargo.lock"
# A sanitizer cannot see into mapped files, which is all that our unsafe code touches.
cargo fuzz build --fuzz-dir "$here" --target-dir "$work" --dev --sanitizer none "$target"

mkdir -p "$work/corpus/$target"
exec "$work/$(rustc --print host-tuple)/debug/$target" -max_total_time="$seconds" -max_len=4096 -timeout=60 \
    -len_control=10 -entropic_scale_per_exec_time=1 -artifact_prefix="$work/$target-" -print_final_stats=1 \
    "$@" "$work/corpus/$target"
