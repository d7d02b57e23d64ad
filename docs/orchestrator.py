#!/usr/bin/env python3
"""Boots, checkpoints, suspends, forks and moves a jailed sandbox. Run it as root."""

import argparse
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

# The guest's init is a shell on its console, which stands in for your own agent.
BOOT_ARGS = "console=ttyS0 quiet reboot=k panic=-1 i8042.noaux init=/bin/sh PS1=guest>"


@dataclass
class Host:
    root: Path  # snapblk's root. Both hosts find their store in SNAPBLK_STORE.
    jails: Path
    kernel: Path
    initrd: Path | None

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return ["snapblk", "--json", "--root", self.root, *arguments]

    def snapblk(self, *arguments: str | Path) -> Any:
        return parse(subprocess.run(self.command(*arguments), stdout=PIPE, check=False).stdout)


@dataclass
class Sandbox:
    host: Host
    disk: str
    jail: Path
    firecracker: Popen[bytes]

    def snapblk(self, verb: str, *arguments: str) -> Any:
        """Runs a snapblk command that needs this sandbox's Firecracker."""
        flags = [f"--firecracker-api={self.jail}/api", f"--jail={self.jail}"]
        return self.host.snapblk(verb, self.disk, *arguments, *flags)

    def shell(self, line: str) -> str:
        """Types a line on the console, and returns the last line of the answer."""
        assert self.firecracker.stdin
        self.firecracker.stdin.write(f"{line}\n".encode())
        return self.read_to_prompt().splitlines()[-2]

    def read_to_prompt(self) -> str:
        assert self.firecracker.stdout
        output = b""
        while not output.endswith(b"guest>"):
            # On x86, a guest that powers off only halts, and its Firecracker lives on.
            if output.endswith(b"System halted") or not (byte := self.firecracker.stdout.read(1)):
                raise RuntimeError(f"the VM has ended: {output!r}")
            output += byte
        return output.decode(errors="replace")


def parse(line: bytes) -> Any:
    result = json.loads(line)
    if "error" in result:
        raise RuntimeError(result["error"]["message"], result["error"])
    return result


def write_config(host: Host, jail: Path) -> None:
    boot = {"kernel_image_path": "/kernel", "boot_args": BOOT_ARGS}
    shutil.copyfile(host.kernel, jail / "kernel")
    if host.initrd:
        boot["initrd_path"] = "/initrd"
        shutil.copyfile(host.initrd, jail / "initrd")
    drive = {"drive_id": "root", "path_on_host": "/disk", "is_root_device": True}
    drives = [drive | {"is_read_only": False, "cache_type": "Writeback"}]
    machine = {"vcpu_count": 1, "mem_size_mib": 256, "track_dirty_pages": True}
    config = {"boot-source": boot, "drives": drives, "machine-config": machine}
    (jail / "vm.json").write_text(json.dumps(config))


def unmount(mount: Popen[bytes]) -> None:
    """Returns once the disk is durable, and a persistent one has been pushed."""
    mount.terminate()
    for line in mount.communicate()[0].splitlines():
        parse(line)


@contextmanager
def start(host: Host, disk: str, uid: int) -> Iterator[Sandbox]:
    """Resumes the disk's VM if it has one, and otherwise boots it."""
    program = Path(shutil.which("firecracker") or "firecracker").resolve(strict=True)
    jail = host.jails / program.name / str(uid) / "root"
    with ExitStack() as cleanup:
        jail.mkdir(mode=0o700, parents=True)
        cleanup.callback(shutil.rmtree, jail.parent)

        # The mount comes first, since the jail may not see one that is made later.
        flags = [f"--owner={uid}:{uid}", "--cache=read"]
        mount = Popen(host.command("mount", disk, jail / "disk", *flags), stdout=PIPE, bufsize=0)
        cleanup.callback(unmount, mount)
        assert mount.stdout
        parse(mount.stdout.readline())

        resumes = host.snapblk("inspect", disk)["vm"] is not None
        command = ["jailer", "--id", str(uid), "--uid", str(uid), "--gid", str(uid)]
        command += ["--exec-file", str(program), "--chroot-base-dir", str(host.jails)]
        command += ["--", "--api-sock", "/api", "--level", "Error"]
        if not resumes:
            write_config(host, jail)
            command += ["--config-file", "/vm.json"]
        firecracker = cleanup.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0))
        cleanup.callback(firecracker.kill)
        sandbox = Sandbox(host, disk, jail, firecracker)
        if resumes:
            sandbox.snapblk("resume")
        else:
            sandbox.read_to_prompt()
        yield sandbox


def read_arguments(description: str | None) -> tuple[str, list[Host]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("template")
    parser.add_argument("kernel", type=Path)
    parser.add_argument("roots", type=Path, nargs=2)
    parser.add_argument("--initrd", type=Path)
    parser.add_argument("--jails", type=Path, default="/srv/jailer")
    args = parser.parse_args()
    return args.template, [Host(root, args.jails, args.kernel, args.initrd) for root in args.roots]


if __name__ == "__main__":
    template, (here, there) = read_arguments(__doc__)
    here.snapblk("create", "demo/box", "--from", template, "--persist")
    with start(here, "demo/box", uid=61000) as box:
        box.shell("echo on-disk >/note; sync; word=in-memory")
        here.snapblk("snapshot", "demo/box", "demo/checkpoint")  # The disk alone, with no pause.
        box.snapblk("suspend", "demo/suspended")

    for uid in (61001, 61002):
        here.snapblk("create", f"demo/fork-{uid}", "--from", "demo/suspended")
        with start(here, f"demo/fork-{uid}", uid) as fork:
            print("fork:", fork.shell(f"echo {uid} >>/note; echo $word $(cat /note)"))

    there.snapblk("create", "demo/box", "--persist")
    with start(there, "demo/box", uid=61003) as box:
        print("moved:", box.shell("echo $word $(cat /note)"))
