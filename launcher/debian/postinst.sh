#!/bin/sh
# Makes the service user and its root, and upgrades the workers of running disks.
set -eu
[ "$1" = configure ] || exit 0

systemd-sysusers snapblk.conf
# A root that is there already keeps its owner.
if [ ! -e /var/lib/snapblk ]; then
    install -d -m 0700 -o snapblk -g snapblk /var/lib/snapblk /var/lib/snapblk/run
fi
if [ -z "${2:-}" ] && command -v systemctl >/dev/null; then
    systemctl enable snapblk-snapshotter.socket snapblk-gc.timer
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    [ -n "${2:-}" ] || systemctl start snapblk-snapshotter.socket snapblk-gc.timer
    systemctl try-restart snapblk-snapshotter.service
    systemctl try-reload-or-restart 'snapblk@*.service'
fi
