#!/bin/sh
# A whole orchestrator: one life of a persistent sandbox, in a jailed Firecracker. Run it as root.
#
#     orchestrator.sh NAME TEMPLATE KERNEL [INITRD]
#
# The sandbox resumes from the store if it has ever run, on any host, and otherwise starts from TEMPLATE. Its
# console is on standard input and standard error. When its guest reboots or halts, the VM ends and the disk is
# pushed. Everything here goes by snapblk's JSON and exit codes, and the last result is this script's own.
set -eu
name=$1 template=$2 kernel=$3 initrd=${4:-}
vm_user=${VM_USER:-61000} jails=${JAILS:-/srv/jailer} firecracker=$(command -v firecracker)

# A disk that this host still has from an earlier life is as good as a new one: serve catches it up.
if created=$(snapblk create "$name" --from "$template" --persist --keep 3 --json); then
    id=$(echo "$created" | jq -r .id)
elif ! id=$(echo "$created" | jq -er '.error.existing | select(.kind == "disk") | .id'); then
    echo "$created"
    exit 1
fi

# The jailer makes this folder the VM's whole filesystem, so the socket and the kernel go inside it.
jail=$jails/firecracker/$id/root
mkdir -p "$jails/firecracker"
mkdir "${jail%/root}" "$jail"
trap 'rm -rf "${jail%/root}"' EXIT
cp "$kernel" "$jail/kernel"
[ -z "$initrd" ] || cp "$initrd" "$jail/initrd"
jq -n --arg initrd "$initrd" --arg extra "${BOOT_ARGS:-}" '{
    "boot-source": {
        kernel_image_path: "/kernel",
        initrd_path: (if $initrd == "" then null else "/initrd" end),
        boot_args: "console=ttyS0 reboot=k panic=-1 \($extra)"
    },
    drives: [{drive_id: "root", is_root_device: true, cache_type: "Writeback", socket: "/disk.sock"}],
    "machine-config": {vcpu_count: 1, mem_size_mib: 256}
}' >"$jail/vm.json"
chmod a+r "$jail"/*

mkfifo "${jail%/root}/events"
snapblk serve "$id" --once --json --socket "$jail/disk.sock" --socket-owner "$vm_user:$vm_user" >"${jail%/root}/events" &
server=$!
exec 3<"${jail%/root}/events"
read -r event <&3
if [ "$(echo "$event" | jq -r .event)" != ready ]; then
    echo "$event"
    wait "$server"
fi

# If the VM never connects, the server would wait for ever.
vm_status=0
jailer --id "$id" --exec-file "$firecracker" --uid "$vm_user" --gid "$vm_user" --chroot-base-dir "$jails" \
    -- --no-api --config-file /vm.json >&2 3<&- || { vm_status=$?; kill "$server" || true; }

# The last line is the push, or the error that says why it is still owed or where it was saved.
tail -n 1 <&3
wait "$server"
exit "$vm_status"
