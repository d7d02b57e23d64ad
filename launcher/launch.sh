#!/usr/bin/env bash
# The main job, from a fresh Debian machine: boot a guest on a copy-on-write disk, snapshot it while it
# runs, push the snapshot, restore it into a second root, and boot that.
#
# SNAPBLK_BIN names a folder of binaries to use instead of building them.
set -euo pipefail
# shellcheck source=launcher/setup.sh
source "$(dirname "$0")/setup.sh"

FIRECRACKER_VERSION=v1.16.1

need_guest_tools
need_packages jq
if [ -z "${SNAPBLK_BIN:-}" ]; then
    need_rust
    cargo build --release --locked --manifest-path "$REPO/Cargo.toml"
    SNAPBLK_BIN=$TARGET/release
fi
FIRECRACKER=$(find_firecracker)
if [ -z "$FIRECRACKER" ] && kvm_is_usable; then
    get_firecracker "https://github.com/firecracker-microvm/firecracker/releases/download/$FIRECRACKER_VERSION" \
        "$FIRECRACKER_VERSION"
    FIRECRACKER=$TARGET/firecracker
fi
export FIRECRACKER
image=$(debian_image debian-minimal ca-certificates)

unset SNAPBLK_STORE
work=$(mktemp -d "$TARGET/launch.XXXXXX")
guest=
finish() {
    if [ -n "$guest" ]; then
        kill "$guest" 2>/dev/null || true
        wait "$guest" || true
    fi
    rm -rf "$work"
}
trap finish EXIT

# Two roots stand for two hosts. They share only the store, and the guest's kernel, which is unpacked once.
mkdir -p "$TARGET/guest" "$work/first" "$work/second"
ln -s "$TARGET/guest" "$work/first/guest"
ln -s "$TARGET/guest" "$work/second/guest"
first=("$SNAPBLK_BIN/snapblk" --root "$work/first")
second=("$SNAPBLK_BIN/snapblk" --root "$work/second" --store "$work/first/store")

report=()
start() {
    printf '\n== %s\n' "$1"
    step=$1 started=${EPOCHREALTIME/[.,]/}
}
# Takes the bytes that the step moved, and what they were.
stop() {
    local ms=$(((${EPOCHREALTIME/[.,]/} - started) / 1000))
    report+=("$(printf '%-34s %7d ms %10s %s' "$step" "$ms" "$(numfmt --to=iec-i --suffix=B "$1")" "$2")")
}
# Runs a command with --json, and stops the step with one field of its result.
measure() {
    local field=$1 meaning=$2 result
    shift 2
    echo "snapblk ${*:4}"
    result=$("$@" --json) || { echo "$result" >&2 && return 1; }
    stop "$(jq -r "$field" <<<"$result")" "$meaning"
}

start "Import Debian"
measure .data_bytes "of data" "${first[@]}" import "$image" debian

start "Push the base image"
measure .uploaded_bytes uploaded "${first[@]}" push debian

start "Create a disk on it"
measure 0 copied "${first[@]}" create sandbox --from debian

start "Boot a guest, which writes files"
mkfifo "$work/input" "$work/output"
"${first[@]}" run sandbox -- sh -ec '
    grep PRETTY_NAME /etc/os-release >/root/note
    head -c 16M /dev/urandom >/root/data
    sync
    sha256sum /root/note /root/data | sha256sum
    read -r _' <"$work/input" >"$work/output" &
guest=$!
exec 3>"$work/input" 4<"$work/output"
read -r written <&4
echo "The guest is running, and its files hash to $written"
stop "$("${first[@]}" inspect sandbox --json | jq .exclusive_bytes)" "in the overlay"

start "Snapshot the running guest's disk"
measure .changed_bytes changed "${first[@]}" snapshot sandbox checkpoint

start "Push the snapshot"
measure .uploaded_bytes uploaded "${first[@]}" push checkpoint

echo >&3
wait "$guest"
guest=

start "Restore it into an empty root"
measure .downloaded_bytes downloaded "${second[@]}" pull checkpoint

start "Boot that, and find the files"
found=$("${second[@]}" run restored --from checkpoint -- sh -ec '
    cat /root/note >&2
    sha256sum /root/note /root/data | sha256sum' </dev/null)
stop "$("${second[@]}" inspect restored --json | jq .exclusive_bytes)" "in the overlay"
if [ "$found" != "$written" ]; then
    echo "The restored files hash to $found, which is wrong" >&2
    exit 1
fi
echo "The restored files hash to $found, as they did before"

printf '\n== What each step cost\n'
printf '%s\n' "${report[@]}"
printf '\nThe binaries are in %s. Start with: snapblk --help\n' "$SNAPBLK_BIN"
