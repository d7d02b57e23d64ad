#!/bin/sh
# Turns off the units that start by themselves. Disks that are being served keep running, and the
# root is never deleted.
set -eu

if [ "$1" = remove ] && command -v systemctl >/dev/null; then
    systemctl disable snapblk-snapshotter.socket snapblk-gc.timer
    # This folder exists only while systemd is running.
    if [ -d /run/systemd/system ]; then
        systemctl stop snapblk-gc.timer
    fi
fi
