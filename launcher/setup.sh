# shellcheck shell=bash
# Functions that install what building and running snapblk needs on Debian. The other scripts
# source this file. Installing a package uses sudo, unless the user is root.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin

case $(uname -m) in
    aarch64) QEMU_PACKAGE=qemu-system-arm ;;
    *) QEMU_PACKAGE=qemu-system-x86 ;;
esac

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        sudo "$@"
    fi
}

is_installed() {
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

# Installs those of the packages that are missing.
need_packages() {
    local package
    local missing=()
    for package in "$@"; do
        if ! is_installed "$package"; then
            missing+=("$package")
        fi
    done
    if [ ${#missing[@]} -eq 0 ]; then
        return 0
    fi

    echo "Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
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
        curl --proto '=https' -fsSL https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain none
    fi
    rustup toolchain install "$wanted" --profile minimal --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$wanted
    export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
}

# Installs QEMU, and the tools with which the tests and the benchmarks make and check ext4 images.
need_guest_tools() {
    need_packages "$QEMU_PACKAGE" e2fsprogs

    # `snapblk run` downloads its kernel with apt, so apt must have its lists of packages.
    if ! apt-cache show "linux-image-cloud-$(dpkg --print-architecture)" >/dev/null 2>&1; then
        as_root apt-get update -qq
    fi
}

# Prints the path of a program. One that is not on PATH is installed from a package of conda-forge.
# If that is not possible either, this prints nothing.
find_program() {
    local program=$1
    local package=$2
    if command -v "$program"; then
        return 0
    fi

    local prefix=$TARGET/$program
    if [ ! -x "$prefix/bin/$program" ] && command -v micromamba >/dev/null; then
        # If this fails, the caller decides whether it can do without the program.
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$package" >&2 ||
            true
    fi
    if [ -x "$prefix/bin/$program" ]; then
        echo "$prefix/bin/$program"
    fi
}

# Prints the path of Firecracker, if this machine has one.
find_firecracker() {
    if [ -n "${FIRECRACKER:-}" ]; then
        realpath -e "$FIRECRACKER"
    elif command -v firecracker >/dev/null; then
        command -v firecracker
    elif [ -x "$TARGET/firecracker" ]; then
        echo "$TARGET/firecracker"
    fi
}

# Prints the path of the jailer that lies beside the given Firecracker, if there is one.
find_jailer() {
    realpath -qe "$(dirname "${1:-/none/}")/jailer" || true
}

kvm_is_usable() {
    # This opens the device for reading and writing, and does nothing else.
    { : <>/dev/kvm; } 2>/dev/null || return 1
    # Some nested x86 hosts open the device, and then cannot run a guest.
    [ "$(uname -m)" != x86_64 ] || grep -qwE 'vmx|svm' /proc/cpuinfo
}

# Downloads a release of Firecracker from the folder at the given URL to $TARGET/firecracker, and
# checks it against its published checksum.
get_firecracker() {
    local url=$1
    local version=$2
    local name scratch actual published
    name=firecracker-$version-$(uname -m)
    mkdir -p "$TARGET"
    scratch=$(mktemp -d "$TARGET/download.XXXXXX")

    curl -fsSL -o "$scratch/$name.tgz" "$url/$name.tgz"
    curl -fsSL -o "$scratch/published" "$url/$name.tgz.sha256.txt"
    actual=$(sha256sum <"$scratch/$name.tgz" | cut -d ' ' -f 1)
    published=$(cut -d ' ' -f 1 "$scratch/published")
    if [ "$actual" != "$published" ]; then
        echo "$name.tgz does not match its published checksum;" \
            "try again, or install Firecracker yourself" >&2
        rm -r "$scratch"
        return 1
    fi

    tar -C "$scratch" --no-same-owner -xzf "$scratch/$name.tgz"
    mv "$scratch/release-$version-$(uname -m)/$name" "$TARGET/firecracker"
    rm -r "$scratch"
}

# Prints the path of a raw image of Debian, and builds that image if it does not exist yet. The
# arguments are the image's name, and the packages to add to a minimal system, separated by commas.
debian_image() {
    local name=$1
    local packages=$2
    local image=$TARGET/$name.img
    local tree
    if [ ! -e "$image" ]; then
        need_packages mmdebstrap e2fsprogs
        echo "Building a Debian root filesystem; this happens only once" >&2
        mkdir -p "$TARGET"
        tree=$(mktemp -d "$TARGET/$name.XXXXXX")
        chmod 755 "$tree"

        # Callers run this in a command substitution, where `set -e` is off. So the steps are
        # chained, and the image gets its name only if all of them have succeeded.
        as_root mmdebstrap --quiet --variant=minbase --include="$packages" bookworm "$tree" >&2 &&
            truncate -s 2G "$tree.img" &&
            as_root mkfs.ext4 -q -b 4096 -E lazy_journal_init=1 -d "$tree" "$tree.img" &&
            mv "$tree.img" "$image"
        as_root rm -rf --one-file-system "$tree" "$tree.img"
    fi
    # This fails if the image could not be built.
    realpath -e "$image"
}
