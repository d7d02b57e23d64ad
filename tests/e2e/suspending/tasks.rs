//! `exec`, `cp` and freezing across a suspend.

use std::fs;
use std::io::Write;

use super::{ask, with_first_release};
use crate::executing::{said, start};

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts, has_release)),
    ignore = "it needs Firecracker, MinIO, root and the first release"
)]
fn tasks_work_across_suspends_and_the_first_release_resumes_such_a_vm() {
    with_first_release(|new_host, release| {
        let mut host = new_host();
        host.ok("run box --from base --suspendable --memory 192M --env A=kept -d");
        let mut survivor = start(&host, "box", "echo; read status; exit $status");
        let script = "echo; until [ -e /go ]; do sleep 1; done; echo on; touch /went";
        let mut saved = start(&host, "box", script);
        assert!(host.ok("suspend box first --keep-running")["freeze"].is_null());
        writeln!(survivor.0.stdin.take().unwrap(), "7").unwrap();
        assert_eq!(survivor.wait().code(), Some(7));
        host.ok("suspend box second");
        assert_eq!(saved.wait().code(), Some(125));

        host.fails("run box --user 1 -d", (125, "usage"), "give a new command");
        assert_eq!(host.ok("run box -d")["resumed"], true);
        fs::write(host.path("go"), "copied").unwrap();
        host.ok("cp go box:/");
        let script = "until [ -e /went ]; do sleep 1; done; echo $A $(cat /go)";
        assert_eq!(said(&host, "box --timeout 60s", script), "kept copied\n");
        assert_eq!(host.ok("snapshot box frozen")["freeze"]["frozen"], true);
        host.ok("stop box");

        host.ok("push second");
        host = new_host();
        host.binaries = release;
        assert_eq!(host.ok("run box --from second -d")["resumed"], true);
        assert_eq!(ask(&host, "box", "echo $A"), "kept");
        host.ok("stop box");
    });
}
