#!/usr/bin/env bash
# Installs what the tests need on Debian, and runs them all. Arguments go to the test harness, so
# `tests/run.sh guests::` runs one group. A test that cannot run here is reported as ignored, with its reason.
set -euo pipefail
# shellcheck source=launcher/setup.sh
source "$(dirname "$0")/../launcher/setup.sh"

need_rust
need_guest_tools
need_packages bsdutils busybox-static bzip2 docker-registry fdisk fio fuse3 jq nginx-light openssl python3 \
    qemu-utils runc skopeo sqlite3 strace systemd umoci xfsprogs xz-utils zstd

SNAPBLK_TEST_MINIO=$(find_program minio minio-server)
SNAPBLK_TEST_SEAWEED=$(find_program weed seaweedfs)
SNAPBLK_TEST_FIRECRACKER=$(find_firecracker)
SNAPBLK_TEST_JAILER=$(find_jailer "$SNAPBLK_TEST_FIRECRACKER")
SNAPBLK_TEST_MOUNTS=$(if [ "$(id -u)" = 0 ]; then losetup --find 2>/dev/null || true; fi)
export SNAPBLK_TEST_JAILER
export SNAPBLK_TEST_GUEST=yes SNAPBLK_TEST_MOUNTS SNAPBLK_TEST_MINIO SNAPBLK_TEST_SEAWEED SNAPBLK_TEST_FIRECRACKER
if [ -z "$SNAPBLK_TEST_MINIO" ] && [ -n "${CI:-}" ]; then
    echo "CI must run the S3 tests, but MinIO is not on PATH and micromamba could not get it" >&2
    exit 1
fi

cd "$REPO"
SNAPBLK_TEST_RELEASE=$(tests/build-release.sh d15c799 "$TARGET")
export SNAPBLK_TEST_RELEASE
cargo test --locked --workspace --no-fail-fast -- "$@"
