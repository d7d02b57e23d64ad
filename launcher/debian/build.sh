#!/usr/bin/env bash
# Builds the Debian package, and prints its path.
#
# Set SNAPBLK_BIN to a folder of snapblk's binaries to use those instead of building them.
set -euo pipefail
# shellcheck source=launcher/setup.sh
source "$(dirname "$0")/../setup.sh"

need_packages binutils dpkg-dev
if [ -z "${SNAPBLK_BIN:-}" ]; then
    need_rust >&2
    cargo build --release --locked --manifest-path "$REPO/Cargo.toml" --config "$REPO/.cargo/config.toml"
    SNAPBLK_BIN=$TARGET/release
fi

umask 022
mkdir -p "$TARGET"
work=$(mktemp -d "$TARGET/deb.XXXXXX")
trap 'rm -rf "$work"' EXIT

# The package's files are gathered in this tree.
tree=$work/tree
units=$tree/lib/systemd/system
share=$tree/usr/share

install -D --strip -t "$tree/usr/bin" "$SNAPBLK_BIN"/snapblk{,-backend,-snapshotter}

# Every service gets the shared settings as a drop-in.
install -D -m 644 -t "$units" "$REPO"/launcher/systemd/snapblk*
for service in "$units"/*.service; do
    install -D -m 644 -t "$service.d" "$REPO/launcher/systemd/common.conf"
done

# The services run as the user snapblk, who is a member of the group kvm.
mkdir -p "$tree/usr/lib/sysusers.d"
cat >"$tree/usr/lib/sysusers.d/snapblk.conf" <<EOF
u snapblk - "snapblk disks" /var/lib/snapblk
g kvm -
m snapblk kvm
EOF

# The binary writes its own completions and man pages.
snapblk=$tree/usr/bin/snapblk
mkdir -p "$share"/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
"$snapblk" completions bash >"$share/bash-completion/completions/snapblk"
"$snapblk" completions zsh >"$share/zsh/vendor-completions/_snapblk"
"$snapblk" completions fish >"$share/fish/vendor_completions.d/snapblk.fish"
"$snapblk" man-pages "$share/man/man1"
gzip -9n "$share"/man/man1/*

mkdir -p "$share/doc/snapblk"
cp -r "$REPO/README.md" "$REPO/docs" "$share/doc/snapblk"
cp "$REPO/LICENSE" "$share/doc/snapblk/copyright"

for script in postinst prerm; do
    install -D "$REPO/launcher/debian/$script.sh" "$tree/DEBIAN/$script"
done

# dpkg-shlibdeps runs only in a folder that has debian/control. It prints "shlibs:Depends=LIST".
mkdir "$work/debian"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$tree"/usr/bin/* 2>/dev/null)

version=$("$snapblk" --version | cut -d ' ' -f 2)
architecture=$(dpkg --print-architecture)
cat >"$tree/DEBIAN/control" <<EOF
Package: snapblk
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-The snapblk project} <${DEBEMAIL:-root@localhost}>
Section: admin
Priority: optional
Installed-Size: $(du -sk "$tree" | cut -f 1)
Depends: ${libraries#*=}, systemd | systemd-sysusers
Recommends: ca-certificates, fuse3
Suggests: $QEMU_PACKAGE
Description: copy-on-write disks with S3 snapshots for stock Firecracker
 A vhost-user block backend serves an overlay over base images that all VMs
 share. Snapshots cost only what changed, and restores from S3 start at once.
EOF

package=$TARGET/snapblk_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$package" >&2
echo "$package"
