#!/usr/bin/env python3
"""Fails a jailed sandbox over from a dead host, and then drains the live one. Run it as root."""

import json
import os
import signal
import subprocess
import time
from typing import Any

from orchestrator import Host, read_arguments, start

BOX = "demo/leased"
POLICY = ["--persist", "--lease", "30s", "--persist-every", "1s", "--keep", "10"]


def details(error: RuntimeError) -> Any:
    """The error object that snapblk has printed."""
    return error.args[1]


def wait_until_pushed(host: Host) -> None:
    while host.snapblk("stats", BOX)["disks"][0]["unpushed_age_seconds"] > 0:
        time.sleep(0.2)


def events(host: Host, cursor: str | None = None) -> list[Any]:
    since = ["--since", cursor] if cursor else []
    lines = subprocess.check_output(host.command("events", *since)).splitlines()
    return [json.loads(line) for line in lines]


def push_owed(host: Host) -> str | None:
    """If the sandbox has diverged, this returns the name that has this host's version."""
    try:
        host.snapblk("push", "--owed")
    except RuntimeError as error:
        if details(error)["code"] != "diverged":
            raise
        return str(details(error)["saved"]["name"])
    return None


def drain(host: Host) -> list[str]:
    """Call this once the host's VMs have stopped. Returns what the host still has to lose."""
    push_owed(host)
    for entry in host.snapblk("ls")["entries"]:
        if entry["persistence"]:
            host.snapblk("rm", "--if-pushed", entry["name"])
    return [entry["name"] for entry in host.snapblk("ls", "--unpushed")["entries"]]


def main() -> None:
    template, (first, second) = read_arguments(__doc__)

    first.snapblk("create", BOX, "--from", template, *POLICY)
    first.snapblk("limit", BOX, "--max-bytes", "1G")
    with start(first, BOX, uid=61000) as box:
        box.shell("echo pushed >/note; sync")
        wait_until_pushed(first)

        print("resumed:", second.snapblk("create", BOX, *POLICY)["resumed"])
        try:
            with start(second, BOX, uid=61001):
                print("two hosts run the sandbox")
        except RuntimeError as error:
            print("refused:", details(error)["code"])

        # The first host dies, just after a write that it could no longer push.
        server = first.snapblk("inspect", BOX)["server"]["pid"]
        os.kill(server, signal.SIGSTOP)
        box.shell("echo unpushed >>/note; sync")
        os.kill(server, signal.SIGKILL)
    cursor = events(first)[-1]["cursor"]

    # This waits until the lease has run out.
    with start(second, BOX, uid=61001) as box:
        print("failed over:", box.shell("echo $(cat /note); echo later >>/note; sync"))

        # The first host comes back.
        saved = push_owed(first)
        first.snapblk("revert", BOX, f"{BOX}@latest")
        note = subprocess.check_output(first.command("files", "cat", f"{saved}@latest", "/note"))
        print("saved:", *note.decode().split())
        print("events:", *(event["code"] for event in events(first, cursor)))

    # The stop has pushed the disk and released its lease, so the next host does not wait.
    print("drained:", drain(second))
    with start(first, BOX, uid=61002) as box:
        print("moved back:", box.shell("echo $(cat /note)"))


if __name__ == "__main__":
    main()
