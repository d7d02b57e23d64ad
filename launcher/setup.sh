# shellcheck shell=bash
# Installs what building and running snapblk needs on Debian. The other scripts source this.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

case $(uname -m) in
    aarch64) QEMU_PACKAGE=qemu-system-arm ;;
    *) QEMU_PACKAGE=qemu-system-x86 ;;
esac

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the packages that are missing.
need_packages() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# Debian's own Rust is too old, so a machine without a new enough one gets it from rustup.
need_rust() {
    need_packages build-essential ca-certificates curl
    local wanted have
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$REPO/Cargo.toml")
    have=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) || true
    if [ -n "$have" ] && dpkg --compare-versions "$have" ge "$wanted"; then
        return 0
    fi
    if ! command -v rustup >/dev/null; then
        curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none
    fi
    rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$wanted PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
}

# `snapblk run` downloads its kernel with apt, so apt's lists must be there.
need_guest_tools() {
    need_packages "$QEMU_PACKAGE" e2fsprogs
    apt-cache show "linux-image-cloud-$(dpkg --print-architecture)" >/dev/null 2>&1 || as_root apt-get update -qq
}

# Prints the path of a program, from PATH or else from a package of conda-forge. Prints nothing if it cannot be had.
find_program() {
    local program=$1 package=$2 prefix=$TARGET/$1
    if command -v "$program"; then
        return 0
    elif [ ! -x "$prefix/bin/$program" ] && command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$package" >&2 || true
    fi
    if [ -x "$prefix/bin/$program" ]; then echo "$prefix/bin/$program"; fi
}

# Prints the path of Firecracker, if this machine has one.
find_firecracker() {
    if [ -n "${FIRECRACKER:-}" ]; then
        realpath -e "$FIRECRACKER"
    elif ! command -v firecracker && [ -x "$TARGET/firecracker" ]; then
        echo "$TARGET/firecracker"
    fi
}

kvm_is_usable() {
    { : <>/dev/kvm; } 2>/dev/null && { [ "$(uname -m)" != x86_64 ] || grep -qwE 'vmx|svm' /proc/cpuinfo; }
}

# Downloads Firecracker's official release from the folder at the given URL, and checks its published checksum.
get_firecracker() {
    local url=$1 version=$2 name scratch
    name=firecracker-$version-$(uname -m)
    mkdir -p "$TARGET"
    scratch=$(mktemp -d "$TARGET/download.XXXXXX")
    curl -fsSL -o "$scratch/$name.tgz" "$url/$name.tgz"
    curl -fsSL -o "$scratch/published" "$url/$name.tgz.sha256.txt"
    if [ "$(sha256sum <"$scratch/$name.tgz" | cut -d ' ' -f 1)" != "$(cut -d ' ' -f 1 "$scratch/published")" ]; then
        echo "$name.tgz does not match its published checksum; try again, or install Firecracker yourself" >&2
        rm -r "$scratch"
        return 1
    fi
    tar -C "$scratch" --no-same-owner -xzf "$scratch/$name.tgz"
    mv "$scratch/release-$version-$(uname -m)/$name" "$TARGET/firecracker"
    rm -r "$scratch"
}

# Prints the path of a raw image of Debian with these packages beyond the minimum, building it the first time.
debian_image() {
    local name=$1 packages=$2 image tree
    image=$TARGET/$name.img
    if [ ! -e "$image" ]; then
        need_packages mmdebstrap e2fsprogs
        echo "Building a Debian root filesystem, once" >&2
        mkdir -p "$TARGET"
        tree=$(mktemp -d "$TARGET/$name.XXXXXX")
        chmod 755 "$tree"
        as_root mmdebstrap --quiet --variant=minbase --include="$packages" bookworm "$tree" >&2 &&
            truncate -s 2G "$tree.img" &&
            as_root mkfs.ext4 -q -b 4096 -E lazy_journal_init=1 -d "$tree" "$tree.img" &&
            mv "$tree.img" "$image"
        as_root rm -rf --one-file-system "$tree" "$tree.img"
    fi
    realpath -e "$image"
}
