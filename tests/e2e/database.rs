//! A real database in a real guest does not notice snapshots, and finds each of them sound.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::Host;
use snapblk_tests::process::{tool, wait_until};

/// Commits numbered transactions, and prints each number once its commit has returned.
const WRITER: &str = r#"
    { echo "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 50;
            CREATE TABLE log (n INTEGER PRIMARY KEY, body); CREATE INDEX by_body ON log (body);"
      n=0; while [ ! -e /dev/shm/stop ]; do
        n=$((n + 1)); echo "INSERT INTO log VALUES ($n, randomblob(1500)); SELECT 'done', $n; -- $(printf %4000s)"
      done
    } | sqlite3 -bail /root/db &
    read -r _ || true; touch /dev/shm/stop; wait $!"#;

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn fifty_snapshots_of_a_running_sqlite_each_hold_every_committed_transaction() {
    let host = Host::default();
    let tree = Tree::new(&host);
    tree.add_program("/usr/bin/sqlite3", "sqlite3");
    tree.install(&host);
    let ((mut run, lines), committed) = (guest::start(&host, "disk", WRITER), AtomicUsize::new(0));
    let taken: Vec<usize> = std::thread::scope(|scope| {
        let _input = run.0.stdin.take();
        scope.spawn(|| {
            lines
                .map_while(Result::ok)
                .flat_map(|line| line.strip_prefix("done|")?.parse().ok())
                .for_each(|n| committed.store(n, SeqCst))
        });
        let mut before = 0;
        let take = |n| {
            wait_until("another commit", || committed.load(SeqCst) > before);
            before = committed.load(SeqCst);
            host.ok(&format!("snapshot disk s{n} --no-sync"));
            before
        };
        (0..50).map(take).collect()
    });
    assert!(run.wait().success());

    for (n, before) in taken.into_iter().enumerate() {
        let (image, folder) = (
            guest::check_filesystem(&host, &format!("s{n}"), true),
            host.path(format!("s{n}")),
        );
        std::fs::create_dir(&folder).unwrap();
        tool(
            Command::new("debugfs")
                .args(["-R", "rdump /root ."])
                .arg(image)
                .current_dir(&folder),
        );
        let query = format!(
            "PRAGMA integrity_check; SELECT count(*) = max(n), max(n) >= {before} FROM log"
        );
        assert_eq!(
            tool(
                Command::new("sqlite3")
                    .arg(folder.join("root/db"))
                    .arg(query)
            ),
            "ok\n1|1\n",
            "snapshot {n}"
        );
    }
}
