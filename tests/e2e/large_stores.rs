//! The commands that go through a whole store print as they go, delete in batches, and outlast a failed request.

use std::fs;
use std::io::Read;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use snapblk_tests::host::{Host, files_in, list, text};
use snapblk_tests::minio::Minio;
use snapblk_tests::population::{Population, slot};
use snapblk_tests::process::{Process, tool, wait_until};
use snapblk_tests::proxy::Message;

use crate::exit::*;
use crate::s3::behind;

const NOW: &str = "gc --remote --grace 0";
/// This is more than a page of results, and more than a batch of keys.
const MANY: usize = 1100;

/// A server with the generations `box@1` to `box@COUNT`.
fn minio_with_generations(count: usize, has_expired: bool) -> Minio {
    let minio = Minio::start();
    let mut population = Population::new(&minio.folder.path().join("objects"));
    if has_expired {
        population.manifest["expires"] = "2001-01-01T00:00:00Z".into();
    }
    (1..=count).for_each(|generation| population.add_generation("box", generation));
    population.upload(&minio);
    minio
}

/// How many objects the server has in one of the store's folders.
fn objects_in(minio: &Minio, folder: &str) -> usize {
    files_in(minio.folder.path().join("data/snapshots/team").join(folder)).len()
}

fn body_has(request: &Message, part: &str) -> bool {
    String::from_utf8_lossy(&request.body).contains(part)
}

#[test]
fn long_results_are_whole_and_in_order_as_json_and_as_text() {
    let host = Host::with_outside_store();
    let mut population = Population::new(&host.path("store"));
    population.manifest["expires"] = "2001-01-01T00:00:00Z".into();
    let mut expected = Vec::new();
    // The keys of these names sort the other way round.
    for name in ["a", "a-b"] {
        for generation in 1..=MANY / 2 {
            population.add_generation(name, generation);
            expected.push(format!("{name}@{generation}"));
        }
    }

    for (line, field) in [
        ("ls --remote", "entries"),
        ("rm --prefix a --remote --dry-run", "removed"),
        ("gc --remote --dry-run", "expired"),
    ] {
        let result = host.ok(line);
        let entries = list(&result[field]).iter();
        let names =
            entries.map(|entry| format!("{}@{}", text(&entry["name"]), entry["generation"]));
        assert_eq!(Vec::from_iter(names), expected, "{line}");

        let printed = tool(&mut host.command(line));
        let words = printed.split([' ', ',', '\n']);
        assert_eq!(
            Vec::from_iter(words.filter(|word| word.contains('@'))),
            expected,
            "{line}"
        );
    }
}

#[test]
fn a_reader_that_has_gone_ends_a_list_and_does_not_end_a_removal() {
    let host = Host::with_outside_store();
    let population = Population::new(&host.path("store"));
    (0..2 * MANY).for_each(|number| population.add_generation(&format!("box-{number}"), 1));
    for line in ["ls --remote", "rm --prefix box --remote"] {
        let mut command = Process::spawn(host.command(line).stdout(Stdio::piped()));
        drop(command.0.stdout.take());
        assert!(command.0.wait().unwrap().success(), "{line}");
    }
    assert_eq!(host.names("--remote"), [""; 0]);
}

#[test]
fn a_long_list_shows_its_progress_on_a_terminal() {
    let host = Host::with_outside_store();
    let population = Population::new(&host.path("store"));
    (1..=MANY).for_each(|generation| population.add_generation("box", generation));
    // The reader is slow, so that the stage lasts long enough to be drawn.
    let program = host.binaries.join("snapblk");
    host.shell(&format!(
        "TERM=xterm script -qec '{} --root root --store store ls --remote | (sleep 1; cat > list)' screen",
        program.display()
    ));
    let screen = fs::read_to_string(host.path("screen")).unwrap();
    assert!(
        screen.contains("reading manifests") && screen.contains("of 1,100"),
        "{screen}"
    );
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn a_list_is_printed_before_its_end_is_read_and_a_late_failure_ends_its_object() {
    let minio = minio_with_generations(MANY, false);
    let has_printed = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&has_printed);
    let last_key = slot("box", MANY).replace('@', "%40");
    let host = behind(&minio, move |request, forward| {
        if !request.is("GET", &last_key) {
            return Some(forward(request));
        }
        wait_until("the first page", || seen.load(SeqCst));
        Some(Message::error(403, "AccessDenied"))
    });

    let mut command = Process::spawn(host.command("--json ls --remote").stdout(Stdio::piped()));
    let mut stdout = command.0.stdout.take().unwrap();
    let mut printed = vec![0];
    stdout.read_exact(&mut printed).unwrap();
    has_printed.store(true, SeqCst);
    stdout.read_to_end(&mut printed).unwrap();

    let result: serde_json::Value = serde_json::from_slice(&printed).unwrap();
    assert_eq!(command.wait().code(), Some(UNAVAILABLE.0));
    assert_eq!(result["error"]["code"], UNAVAILABLE.1);
    assert_eq!(list(&result["entries"]).len(), MANY - 1);
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn gc_deletes_in_batches_and_one_by_one_only_where_a_store_refuses_those() {
    const GENERATIONS: usize = 40;
    for (takes_batches, expected) in [(true, 3), (false, 3 + 3 * GENERATIONS)] {
        let minio = minio_with_generations(GENERATIONS, true);
        let deletes = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&deletes);
        let host = behind(&minio, move |request, forward| {
            let is_batch = request.is("POST", "?delete");
            if is_batch || request.is("DELETE", "") {
                counted.fetch_add(1, SeqCst);
            }
            if is_batch && !(takes_batches && request.header("content-md5").is_some()) {
                return Some(Message::error(501, "NotImplemented"));
            }
            Some(forward(request))
        });
        assert_eq!(host.ok(NOW)["deleted_layers"], GENERATIONS);
        assert_eq!(deletes.load(SeqCst), expected);
        for folder in ["layers", "marks", "ids"] {
            assert_eq!(objects_in(&minio, folder), 0, "{folder}");
        }
    }
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn gc_goes_on_past_a_failed_request_and_keeps_only_what_depends_on_it() {
    // Each case: the request that fails once, and the layers, the marks and the pointers that must stay.
    let cases = [
        (("PUT", "/marks/"), [1, 0, 0]),
        (("DELETE", "/layers/"), [1, 1, 0]),
        (("PUT", "/9999999989.json"), [1, 0, 1]),
    ];
    for ((method, path), expected) in cases {
        let minio = minio_with_generations(10, true);
        let has_failed = AtomicBool::new(false);
        let host = behind(&minio, move |request, forward| {
            let is_batch_of_layers = request.is("POST", "?delete") && body_has(request, "/layers/");
            if is_batch_of_layers || (request.is(method, path) && !has_failed.swap(true, SeqCst)) {
                return Some(Message::error(403, "AccessDenied"));
            }
            Some(forward(request))
        });
        host.fails(NOW, UNAVAILABLE, "1 of its requests failed");
        let left = ["layers", "marks", "ids"].map(|folder| objects_in(&minio, folder));
        assert_eq!(left, expected, "{method} {path}");
        assert_eq!(host.ok(NOW)["deleted_layers"], 1);
    }
}

#[test]
#[cfg_attr(
    not(has_minio),
    ignore = "MinIO is not on PATH, and micromamba could not get it"
)]
fn gc_gives_up_on_a_store_that_fails_every_request() {
    let minio = minio_with_generations(200, false);
    minio.host().ok("rm box --remote");
    let host = behind(&minio, |request, forward| {
        if request.is("GET", "") {
            return Some(forward(request));
        }
        Some(Message::error(403, "AccessDenied"))
    });
    host.fails(NOW, UNAVAILABLE, "keep failing");
}
