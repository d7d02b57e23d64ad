#!/bin/sh
# Stops what runs by itself. Disks that are served go on, and the root is never deleted.
set -eu
if [ "$1" = remove ] && command -v systemctl >/dev/null; then
    systemctl disable snapblk-snapshotter.socket snapblk-gc.timer
    [ ! -d /run/systemd/system ] || systemctl stop snapblk-gc.timer
fi
