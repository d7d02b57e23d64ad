#!/usr/bin/env bash
# Installs what the benchmarks need on Debian, builds them, and runs them. See perf/run.sh --help.
set -euo pipefail
# shellcheck source=launcher/setup.sh
source "$(dirname "$0")/../launcher/setup.sh"

need_rust
need_guest_tools
need_packages busybox-static curl fio fuse3 jq nginx-light python3-pip skopeo umoci util-linux-extra zstd
command -v qemu-storage-daemon >/dev/null || need_packages qemu-system-common
command -v qemu-img >/dev/null || need_packages qemu-utils

SNAPBLK_TEST_MINIO=$(find_program minio minio-server)
SNAPBLK_PERF_DEBIAN=${SNAPBLK_PERF_DEBIAN:-$(debian_image debian-tools build-essential,fio,git,python3)}
SNAPBLK_PERF_POSTGRES=${SNAPBLK_PERF_POSTGRES:-$(debian_image debian-postgres postgresql)}
FIRECRACKER=$(find_firecracker)
SNAPBLK_TEST_JAILER=$(find_jailer "$FIRECRACKER")
export SNAPBLK_TEST_JAILER SNAPBLK_TEST_MINIO SNAPBLK_PERF_DEBIAN SNAPBLK_PERF_POSTGRES
export FIRECRACKER SNAPBLK_TEST_FIRECRACKER=$FIRECRACKER

cd "$REPO"
cargo build --release --locked --workspace
exec "$TARGET/release/snapblk-perf" "$@"
