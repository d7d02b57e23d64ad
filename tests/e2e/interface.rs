//! A program that was written against a release keeps working: no command, flag, setting, JSON field or metric ever goes.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};
use snapblk_cache::host::config::Config;
use snapblk_tests::client::Client;
use snapblk_tests::guest::{self, Tree};
use snapblk_tests::host::{Host, text};
use snapblk_tests::process::{Process, tool};
use snapblk_tests::{BLOCK, MIB, noise};

use crate::containers::images;
use crate::memory;
use crate::suspending::with_firecracker;

/// What a test needs in order to see a line of `interface.txt`.
#[derive(PartialEq)]
enum Needs {
    Nothing,
    Guest,
    Firecracker,
}

impl Needs {
    fn of(line: &str) -> Self {
        let field = line
            .strip_prefix("json ")
            .and_then(|rest| rest.split(' ').next())
            .unwrap_or_default();
        match field.split('.').next() {
            Some("stop") => Self::Guest,
            Some("suspend") => Self::Firecracker,
            _ if ["record.vm.vmm", "record.vm.guest_protocol"].contains(&field) => {
                Self::Firecracker
            }
            _ => Self::Nothing,
        }
    }
}

/// Checks that `offered` has every released line with these needs, and no line that is not written down.
fn compare(offered: &BTreeSet<String>, needs: Needs) {
    let released: BTreeSet<&str> = include_str!("../golden/interface.txt").lines().collect();
    let expected = released
        .iter()
        .copied()
        .filter(|line| Needs::of(line) == needs);
    let gone: Vec<&str> = expected.filter(|line| !offered.contains(*line)).collect();
    assert!(
        gone.is_empty(),
        "these were released, and are gone:\n{}",
        gone.join("\n")
    );
    let new: Vec<&str> = offered
        .iter()
        .map(String::as_str)
        .filter(|line| !released.contains(line))
        .collect();
    assert!(
        new.is_empty(),
        "add these to tests/golden/interface.txt:\n{}",
        new.join("\n")
    );
}

/// The commands from `command` down, each with its flags.
fn flags(host: &Host, command: &str, found: &mut BTreeSet<String>) {
    let help = tool(&mut host.command(&format!("{command} --help")));
    let section = |title: &'static str| {
        help.lines()
            .skip_while(move |line| *line != title)
            .skip(1)
            .take_while(|line| !line.starts_with(char::is_alphabetic))
    };
    let titles = if command.is_empty() {
        &["Options:", "Options of every command:"][..]
    } else {
        &["Options:"]
    };
    for line in titles
        .iter()
        .flat_map(|title| section(title))
        .filter(|line| !line.starts_with("       "))
    {
        let own = line
            .split([' ', ','])
            .filter(|word| !word.is_empty())
            .take_while(|word| word.starts_with('-'));
        found.extend(
            own.filter(|flag| !["-h", "--help"].contains(flag))
                .map(|flag| format!("flag{command} {flag}")),
        );
    }
    let inner = section("Commands:").filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for name in inner.filter(|name| !["", "help"].contains(name)) {
        found.insert(format!("command{command} {name}"));
        flags(host, &format!("{command} {name}"), found);
    }
}

/// Each field as `OBJECT.FIELD`, with its type. A record is the same wherever it stands, and is listed once.
fn fields(object: &str, value: &Value, found: &mut BTreeSet<String>) {
    const RECORD: &str =
        "name generation id kind size_bytes created parent layers vm labels expires image";
    let kind = match value {
        Value::Object(map) => {
            let is_record = RECORD.split(' ').all(|field| map.contains_key(field));
            found.extend(is_record.then(|| format!("json {object} record")));
            for (field, value) in map {
                let owner = if is_record && RECORD.split(' ').any(|own| own == field) {
                    "record"
                } else {
                    object
                };
                fields(&format!("{owner}.{field}"), value, found);
            }
            return;
        }
        Value::Array(items) => {
            return items
                .iter()
                .for_each(|item| fields(&format!("{object}[]"), item, found));
        }
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    found.insert(format!("json {object} {kind}"));
}

fn results(host: &Host, found: &mut BTreeSet<String>) {
    let mut run = |lines: &str| {
        for line in lines.split("; ") {
            let words = line.split(' ').enumerate();
            let is_title = |&(at, word): &(usize, &str)| {
                at == 0
                    || at == 1 && (line.starts_with("cache") || line.starts_with("files"))
                    || ["--remote", "--owed"].contains(&word)
            };
            let title: Vec<&str> = words.filter(is_title).map(|(_, word)| word).collect();
            fields(&title.join(" "), &host.attempt(line).1, found);
        }
    };
    host.add_disk(&noise(1, MIB));
    memory::attach(host, "disk vm", &noise(2, MIB));
    images::greeter(
        host,
        "greeter",
        &[
            "--config.env=A=b",
            "--config.workingdir=/",
            "--config.entrypoint=a",
            "--config.cmd=b",
        ],
    );
    run(
        "import oci:layout:greeter image --size 16M; create box --from base --persist --lease 1m --keep 2 --persist-every 1h --ttl 1h",
    );
    host.shell(r#"mkdir odd; ln -s "$(printf '\377')" "odd/$(printf '\377')""#);
    host.ok("import odd odd --size 16M");
    run("files ls odd; files diff image odd");
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &noise(3, BLOCK));
    client.flush();
    // Each is counted by the time that the next is answered.
    client.read(0, BLOCK);
    client.read(0, BLOCK);
    run("stats; inspect disk; reload disk");
    let metrics = tool(&mut host.command("stats --prometheus"));
    drop(client);
    server.stop();
    host.ok("resize box 2M");
    run("snapshot disk one --with box=two --memory memory --vm-state state");
    // Only `next` has this block, so a disk on it needs a hold after the eviction.
    host.write_block("disk", 1, 9);
    run(
        "snapshot disk next --push --label key=value --memory memory --vm-state state; push --owed; push box; push base",
    );
    run(
        "du; du --remote; ls; ls --remote; inspect next; inspect box; diff base next; verify next; verify next --remote; export next file",
    );
    run(
        "flatten next flat; revert disk base; snapshot disk trimmed --trim; push disk --as trimmed --trim; resize disk 2M; create disk --size 1M; pull next; cache pin next; cache ls",
    );
    run(
        "limit disk --requests-per-second 1 --bytes-per-second 1M --max-overlay-bytes 1G --max-bytes 2G; cache unpin next; rm flat",
    );
    run(
        "cache prune --max-bytes 0; create thin --from next --ttl 1ms; gc --remote; gc; rm base --remote",
    );
    found.extend(
        metrics
            .lines()
            .filter_map(|line| Some(format!("metric {}", line.strip_prefix("# TYPE ")?))),
    );
}

/// The fields that only a root or a store with something wrong has.
fn repairs(found: &mut BTreeSet<String>) {
    let host = Host::with_outside_store();
    host.add_disk(&noise(1, MIB));
    host.import("other", &noise(2, MIB));
    host.ok("snapshot disk brief --ttl 1ms");
    for line in [
        "push base",
        "push brief --as base",
        "push other",
        "create box --size 1M",
    ] {
        host.ok(line);
    }
    fs::write(host.path("store/layers/notes"), "").unwrap();
    fields("gc --remote", &host.ok("gc --remote"), found);
    fs::remove_dir_all(host.path("store/names/other@")).unwrap();
    // Only a whole layer leads `recover` back to its generation.
    host.ok("cache pin base");
    fields("cache prune", &host.ok("cache prune --max-bytes 0"), found);
    fields("recover", &host.ok("recover --adopt-store"), found);

    host.write_block("box", 0, 1);
    fs::remove_file(host.layers("box")[0].join("map")).unwrap();
    fields("recover", &host.ok("recover"), found);
    for name in ["catalog.db", "journal"] {
        fs::remove_file(host.root.join(name)).unwrap();
    }
    fields("recover", &host.ok("recover"), found);
    fs::create_dir(host.root.join("layers").join("0".repeat(32))).unwrap();
    fs::write(
        host.root.join("layers").join("0".repeat(32)).join("data"),
        [1],
    )
    .unwrap();
    fields("gc", &host.ok("gc"), found);
}

fn diagnosis(found: &mut BTreeSet<String>) {
    let mut host = Host::default();
    // Only a check that finds a fault has a remedy.
    host.environment
        .push(("FIRECRACKER", host.path("absent").into()));
    fields("doctor", &host.attempt("doctor").1, found);
}

/// What `serve` and `events` print for a persistent disk that is written and then stopped, and its resume.
fn events(found: &mut BTreeSet<String>) {
    let host = Host::default();
    host.ok("create box --size 1M --persist");
    let mut command = host.command("--json serve box --socket socket");
    let mut server = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::null()));
    for line in BufReader::new(server.0.stdout.take().unwrap()).lines() {
        let event: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let kind = text(&event["event"]);
        fields(&format!("serve {kind}"), &event, found);
        if kind == "ready" {
            Client::connect(&host.path("socket")).write(0, &noise(1, BLOCK));
            server.signal(Signal::TERM);
        }
    }
    assert!(server.wait().success());

    for event in crate::events::events(&host, "") {
        fields("events", &event, found);
    }
    let created = host.neighbour().ok("create box --persist");
    fields("create", &created, found);
}

/// The keys of the table at `path` in `snapblk.toml`, or `None` if no table with fixed keys is there.
///
/// The parser lists them when it meets a key that it does not know.
fn keys_of(path: &[&str]) -> Option<Vec<String>> {
    let probe = path
        .iter()
        .rev()
        .fold(json!({ "?": 0 }), |inner, key| json!({ *key: inner }));
    let refusal = serde_json::from_value::<Config>(probe).err()?.to_string();
    let keys = refusal.strip_prefix("unknown field `?`, expected")?;
    Some(
        keys.split('`')
            .skip(1)
            .step_by(2)
            .map(String::from)
            .collect(),
    )
}

/// The settings from `path` down. `NAME` stands for a key that the user chooses.
fn settings(path: &[&str], found: &mut BTreeSet<String>) {
    let named = [path, &["NAME"]].concat();
    if let Some(keys) = keys_of(path) {
        for key in &keys {
            settings(&[path, &[key]].concat(), found);
        }
    } else if keys_of(&named).is_some() {
        settings(&named, found);
    } else {
        found.insert(format!("setting {}", path.join(".")));
    }
}

#[test]
fn all_that_a_release_offered_is_still_there_and_all_that_is_there_is_written_down() {
    let host = Host::default();
    let mut offered = BTreeSet::new();
    flags(&host, "", &mut offered);
    results(&host, &mut offered);
    repairs(&mut offered);
    diagnosis(&mut offered);
    events(&mut offered);
    settings(&[], &mut offered);
    compare(&offered, Needs::Nothing);
}

#[test]
fn every_released_setting_still_takes_its_kind_of_value() {
    const SETTINGS: &str = r#"
        store = "near"
        stores.near.url = "folder"
        cache = { max_bytes = "50%", prefetch = "hints", prefetch_bytes_per_second = "10M" }
        serve = { io_deadline = "5m", poll = "50us" }

        [stores.far]
        url = "s3://bucket/prefix"
        endpoint = "http://127.0.0.1:1"
        region = "region"
        profile = "profile"
        mirror = "http://127.0.0.1:1"
        sse = "aws:kms"
        sse_kms_key_id = "key"
        storage_class = "STANDARD_IA"
        allow_overwrites = true
    "#;
    let host = Host::with_disk(&[1; 512]);
    fs::write(host.root.join("snapblk.toml"), SETTINGS).unwrap();
    assert!(text(&host.ok("push base")["store"]).ends_with("/folder"));
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn the_result_of_stop_keeps_its_fields() {
    let host = Host::default();
    Tree::new(&host).install(&host);
    guest::run(&host, "disk --detach", "exec sleep 999");
    let mut offered = BTreeSet::new();
    fields("stop", &host.ok("stop disk"), &mut offered);
    compare(&offered, Needs::Guest);
}

#[test]
#[cfg_attr(
    not(all(has_guest, has_firecracker, has_minio, has_mounts)),
    ignore = "it needs Firecracker, MinIO and root"
)]
fn the_result_of_suspend_keeps_its_fields() {
    with_firecracker(|new_host| {
        let host = new_host();
        host.ok("run box --from base --suspendable --memory 192M --detach");
        let mut offered = BTreeSet::new();
        fields(
            "suspend",
            &host.ok("suspend box saved --push"),
            &mut offered,
        );
        compare(&offered, Needs::Firecracker);
    });
}
