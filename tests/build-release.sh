#!/usr/bin/env bash
# Builds an earlier release from this repository's history, and prints the folder of its binaries. Prints nothing
# if the history lacks that commit, as that of a shallow clone or of a source archive does.
set -euo pipefail
commit=$1
target=$2
folder=$target/releases/$commit

if [ ! -d "$folder/bin" ]; then
    git cat-file -e "$commit^{commit}" 2>/dev/null || exit 0
    rm -rf "$folder"
    mkdir -p "$folder/source" "$folder/staged"
    git archive "$commit" | tar -x -C "$folder/source"
    # It shares the dependencies that are built already. A setting of their own keeps its crates apart from today's.
    apart=()
    for crate in snapblk snapblk-backend snapblk-cache snapblk-snapshotter snapblk-tests; do
        apart+=(--config "profile.dev.package.$crate.codegen-units=99")
    done
    apart+=(--config profile.dev.package.libsqlite3-sys.opt-level=1)
    (cd "$folder/source" && cargo test --locked --workspace --no-run --test manual --target-dir "$target" "${apart[@]}") >&2
    cp "$target"/debug/snapblk{,-backend,-snapshotter} "$folder/staged"
    mv "$folder/staged" "$folder/bin"
fi
echo "$folder/bin"
