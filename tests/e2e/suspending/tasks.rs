//! `exec`, `cp` and freezing across a suspend, and between releases.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use snapblk_tests::host::{files_in, text};
use snapblk_tests::nested;

use super::{ask, with_firecracker_and};
use crate::executing::{assert_fails, exec, said, start};
use crate::exit::UNSUPPORTED;
use crate::released;

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts, has_release)),
    ignore = "it needs Firecracker, MinIO, root and the first release"
)]
fn tasks_work_across_suspends_and_either_release_resumes_the_others_vm() {
    let (release, programs) = if nested::is_nested() {
        (PathBuf::from("/"), Vec::new())
    } else {
        (released::release(), files_in(released::release()))
    };
    with_firecracker_and(programs, |new_host| {
        let host = new_host();
        host.ok("run box --from base --suspendable --memory 192M --env A=kept -d");
        let mut survivor = start(&host, "box", "echo; read status; exit $status");
        let mut saved = start(
            &host,
            "box",
            "echo; until [ -e /go ]; do sleep 1; done; echo on; touch /went",
        );
        assert!(host.ok("suspend box first --keep-running")["freeze"].is_null());
        writeln!(survivor.0.stdin.take().unwrap(), "7").unwrap();
        assert_eq!(survivor.wait().code(), Some(7));
        host.ok("suspend box second --push");
        assert_eq!(saved.wait().code(), Some(125));

        host.fails("run box --user 1 -d", (125, "usage"), "give a new command");
        assert_eq!(host.ok("run box -d")["resumed"], true);
        fs::write(host.path("go"), "copied").unwrap();
        host.ok("cp go box:/");
        let script = "until [ -e /went ]; do sleep 1; done; echo $A $(cat /go)";
        assert_eq!(said(&host, "box --timeout 60s", script), "kept copied\n");
        assert_eq!(host.ok("snapshot box frozen")["freeze"]["frozen"], true);
        host.ok("stop box");

        let mut host = new_host();
        let today = std::mem::replace(&mut host.binaries, release.clone());
        assert_eq!(host.ok("run box --from second -d")["resumed"], true);
        assert_eq!(ask(&host, "box", "echo $A"), "kept");
        host.ok("stop box");
        host.ok("run old --from base --suspendable --memory 192M -d");
        host.binaries.clone_from(&today);
        assert_fails(
            &exec(&host, "old", "true").output().unwrap(),
            125,
            "first release of snapblk runs",
        );
        host.binaries = release;
        host.ok("suspend old saved");

        host.binaries = today;
        host.fails(
            "run fork --from saved --rm --timeout 1m -d -- true",
            (125, "failed"),
            "neither --user nor --timeout",
        );
        assert_eq!(host.ok("run old -d")["resumed"], true);
        assert_fails(
            &exec(&host, "old", "true").output().unwrap(),
            125,
            "run --boot",
        );
        host.fails("cp old:/bin .", UNSUPPORTED, "run --boot");
        let freeze = host.ok("snapshot old unfrozen")["freeze"].take();
        assert!(text(&freeze["skipped"]).contains("first release"));
        assert_eq!(ask(&host, "old", "echo alive"), "alive");
        host.ok("stop old");
    });
}
