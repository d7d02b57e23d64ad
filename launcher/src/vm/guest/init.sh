#!/bin/busybox sh
# shellcheck shell=dash
# The first program in a guest. It loads the drivers, mounts the disk read-only, and hands over
# to snapblk.

/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /sys /proc /disk
mount -t devtmpfs devtmpfs /dev
mount -t sysfs sysfs /sys
mount -t proc proc /proc

# The modules are numbered so that each comes after those that it depends on.
for module in /modules/*.ko; do
    if [ -e "$module" ]; then
        insmod "$module"
    fi
done
ip link set lo up

# Mount the whole disk, or else the first of its partitions that holds a system. If none mounts,
# snapblk reports that to the host.
for device in /dev/vda /dev/vda[0-9]*; do
    mount -t ext4 -o ro "$device" /disk 2>/dev/null || continue
    if [ "$device" = /dev/vda ] || [ -d /disk/etc ]; then
        break
    fi
    umount /disk
done

# The loader and the libraries are copies of the host's, so they are not at their usual paths.
exec /lib/loader --library-path /lib /snapblk guest-init
