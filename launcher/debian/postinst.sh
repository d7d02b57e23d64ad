#!/bin/sh
# Makes the service user and its root, and upgrades the workers of running disks.
set -eu

action=$1
# This is empty on a first installation.
previous_version=${2:-}
if [ "$action" != configure ]; then
    exit 0
fi

systemd-sysusers snapblk.conf

# A root that is there already keeps its owner.
if [ ! -e /var/lib/snapblk ]; then
    install -d -m 0700 -o snapblk -g snapblk /var/lib/snapblk /var/lib/snapblk/run
fi

# An upgrade leaves the units enabled or disabled, as the administrator has set them.
if [ -z "$previous_version" ] && command -v systemctl >/dev/null; then
    systemctl enable snapblk-snapshotter.socket snapblk-gc.timer
fi

# This folder exists only while systemd is running.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if [ -z "$previous_version" ]; then
        systemctl start snapblk-snapshotter.socket snapblk-gc.timer
    fi
    systemctl try-restart snapblk-snapshotter.service
    # A reload replaces each disk's worker with the new binary, while its guest keeps running.
    systemctl try-reload-or-restart 'snapblk@*.service'
fi
