#!/bin/busybox sh
# shellcheck shell=dash
# The first program in a guest: loads the drivers, mounts the disk read-only, and hands over to snapblk.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /sys /proc /disk
mount -t devtmpfs devtmpfs /dev
mount -t sysfs sysfs /sys
mount -t proc proc /proc

for module in /modules/*.ko; do
    [ -e "$module" ] && insmod "$module"
done
ip link set lo up

# The whole disk, or else the first of its partitions that holds a system.
for device in /dev/vda /dev/vda[0-9]*; do
    mount -t ext4 -o ro "$device" /disk 2>/dev/null || continue
    if [ "$device" = /dev/vda ] || [ -d /disk/etc ]; then
        break
    fi
    umount /disk
done

exec /lib/loader --library-path /lib /snapblk guest-init
