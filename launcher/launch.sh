#!/usr/bin/env bash
# Shows snapblk at work on a fresh Debian machine. It boots a guest on a copy-on-write disk, takes a
# snapshot while the guest runs, pushes that, restores it into a second root, and boots it there.
#
# The script uses sudo to install the packages that are missing and to build a Debian image. It
# installs Rust if that is missing or too old, and downloads Firecracker if that is missing and KVM
# is usable.
#
# Set SNAPBLK_BIN to a folder of snapblk's binaries to use those instead of building them.
set -euo pipefail
# shellcheck source=launcher/setup.sh
source "$(dirname "$0")/setup.sh"

FIRECRACKER_VERSION=v1.16.1
FIRECRACKER_RELEASES=https://github.com/firecracker-microvm/firecracker/releases/download

need_guest_tools
need_packages jq
if [ -z "${SNAPBLK_BIN:-}" ]; then
    need_rust
    cargo build --release --locked --manifest-path "$REPO/Cargo.toml" --config "$REPO/.cargo/config.toml"
    SNAPBLK_BIN=$TARGET/release
fi

# Without Firecracker, `snapblk run` uses QEMU.
FIRECRACKER=$(find_firecracker)
if [ -z "$FIRECRACKER" ] && kvm_is_usable; then
    get_firecracker "$FIRECRACKER_RELEASES/$FIRECRACKER_VERSION" "$FIRECRACKER_VERSION"
    FIRECRACKER=$TARGET/firecracker
fi
export FIRECRACKER

image=$(debian_image debian-minimal ca-certificates)

# Nothing here may be pushed to a store of the user's own.
unset SNAPBLK_STORE

work=$(mktemp -d "$TARGET/launch.XXXXXX")
guest_pid=
clean_up() {
    if [ -n "$guest_pid" ]; then
        # The guest may have exited already, and its status no longer matters.
        kill "$guest_pid" 2>/dev/null || true
        wait "$guest_pid" || true
    fi
    rm -rf "$work"
}
trap clean_up EXIT

# Two roots stand for two hosts. They share only the store, and the folder with the guest's kernel,
# so that the kernel is unpacked only once.
mkdir -p "$TARGET/guest" "$work/first" "$work/second"
ln -s "$TARGET/guest" "$work/first/guest"
ln -s "$TARGET/guest" "$work/second/guest"
first=("$SNAPBLK_BIN/snapblk" --root "$work/first")
second=("$SNAPBLK_BIN/snapblk" --root "$work/second" --store "$work/first/store")

# Each step adds a line to this table, which is printed at the end.
report=()

start_step() {
    step=$1
    printf '\n== %s\n' "$step"
    # Without its decimal separator, the time counts microseconds.
    started_us=${EPOCHREALTIME/[.,]/}
}

# The arguments are the number of bytes that the step moved, and the words to print after it.
end_step() {
    local bytes=$1
    local meaning=$2
    local now_us=${EPOCHREALTIME/[.,]/}
    local ms=$(((now_us - started_us) / 1000))
    local size
    size=$(numfmt --to=iec-i --suffix=B "$bytes")
    report+=("$(printf '%-34s %7d ms %10s %s' "$step" "$ms" "$size" "$meaning")")
}

# Runs a snapblk command, and ends the step. The arguments are a jq filter that picks the bytes
# moved from the command's JSON result, the words to print after them, and the command.
measure() {
    local filter=$1
    local meaning=$2
    shift 2
    # The first three words are the binary's path, --root and the root.
    echo "snapblk ${*:4}"

    local result
    if ! result=$("$@" --json); then
        echo "$result" >&2
        return 1
    fi
    end_step "$(jq -r "$filter" <<<"$result")" "$meaning"
}

start_step "Import Debian"
measure .data_bytes "of data" "${first[@]}" import "$image" debian

start_step "Push the base image"
measure .uploaded_bytes uploaded "${first[@]}" push debian

start_step "Create a disk on it"
measure 0 copied "${first[@]}" create sandbox --from debian

start_step "Boot a guest, which writes files"
# The guest prints a hash of its files, and then keeps running until it reads a line of input.
mkfifo "$work/input" "$work/output"
"${first[@]}" run sandbox -- sh -ec '
    grep PRETTY_NAME /etc/os-release >/root/note
    head -c 16M /dev/urandom >/root/data
    sync
    sha256sum /root/note /root/data | sha256sum
    read -r _' <"$work/input" >"$work/output" &
guest_pid=$!
exec 3>"$work/input" 4<"$work/output"
read -r written <&4
echo "The guest is running, and its files hash to $written"
end_step "$("${first[@]}" inspect sandbox --json | jq .exclusive_bytes)" "in the overlay"

start_step "Snapshot the running guest's disk"
measure .changed_bytes changed "${first[@]}" snapshot sandbox checkpoint

start_step "Push the snapshot"
measure .uploaded_bytes uploaded "${first[@]}" push checkpoint

# This line of input lets the guest end.
echo >&3
wait "$guest_pid"
guest_pid=

start_step "Restore it into an empty root"
measure .downloaded_bytes downloaded "${second[@]}" pull checkpoint

start_step "Boot that, and find the files"
found=$("${second[@]}" run restored --from checkpoint -- sh -ec '
    cat /root/note >&2
    sha256sum /root/note /root/data | sha256sum' </dev/null)
end_step "$("${second[@]}" inspect restored --json | jq .exclusive_bytes)" "in the overlay"
if [ "$found" != "$written" ]; then
    echo "The restored files hash to $found, but should hash to $written" >&2
    exit 1
fi
echo "The restored files hash to $found, as they did before"

printf '\n== What each step cost\n'
printf '%s\n' "${report[@]}"
printf '\nThe binaries are in %s. Start with: snapblk --help\n' "$SNAPBLK_BIN"
