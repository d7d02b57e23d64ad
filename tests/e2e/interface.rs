//! A program that was written against a release keeps working: no command, flag, JSON field or metric ever goes.

use std::collections::BTreeSet;

use serde_json::Value;
use snapblk_tests::host::Host;
use snapblk_tests::process::tool;
use snapblk_tests::{BLOCK, MIB, noise};

use crate::containers::images;
use crate::memory;

/// The commands from `command` down, each with its flags.
fn flags(host: &Host, command: &str, found: &mut BTreeSet<String>) {
    let help = tool(&mut host.command(&format!("{command} --help")));
    let section = |title: &'static str| {
        help.lines()
            .skip_while(move |line| *line != title)
            .skip(1)
            .take_while(|line| !line.starts_with(char::is_alphabetic))
    };
    let titles =
        if command.is_empty() { &["Options:", "Options of every command:"][..] } else { &["Options:"] };
    for line in titles.iter().flat_map(|title| section(title)).filter(|line| !line.starts_with("       ")) {
        let own =
            line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(|word| word.starts_with('-'));
        found.extend(
            own.filter(|flag| !["-h", "--help"].contains(flag)).map(|flag| format!("flag{command} {flag}")),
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
    const RECORD: &str = "name generation id kind size_bytes created parent layers vm labels expires image";
    let kind = match value {
        Value::Object(map) => {
            let is_record = RECORD.split(' ').all(|field| map.contains_key(field));
            found.extend(is_record.then(|| format!("json {object} record")));
            for (field, value) in map {
                let owner =
                    if is_record && RECORD.split(' ').any(|own| own == field) { "record" } else { object };
                fields(&format!("{owner}.{field}"), value, found);
            }
            return;
        }
        Value::Array(items) => {
            return items.iter().for_each(|item| fields(&format!("{object}[]"), item, found));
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
                at == 0 || at == 1 && line.starts_with("cache") || ["--remote", "--owed"].contains(&word)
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
        &["--config.env=A=b", "--config.workingdir=/", "--config.entrypoint=a", "--config.cmd=b"],
    );
    run(
        "import oci:layout:greeter image --size 16M; create box --from base --persist --keep 2 --persist-every 1h --ttl 1h",
    );
    let server = host.serve("disk");
    let mut client = server.connect();
    client.write(0, &noise(3, BLOCK));
    client.flush();
    // Each is counted by the time that the next is answered.
    client.read(0, BLOCK);
    client.read(0, BLOCK);
    run("stats; inspect disk");
    let metrics = tool(&mut host.command("stats --prometheus"));
    drop(client);
    server.stop();
    run(
        "snapshot disk next --push --label key=value --memory memory --vm-state state; push --owed; push box; push base",
    );
    run(
        "ls; ls --remote; inspect next; inspect box; diff base next; verify next; verify next --remote; export next file",
    );
    run(
        "flatten next flat; revert disk base; resize disk 2M; create disk --size 1M; pull next; cache pin next; cache ls",
    );
    run(
        "limit disk --requests-per-second 1 --bytes-per-second 1M --max-overlay-bytes 1G; cache unpin next; rm flat",
    );
    run("cache prune --max-bytes 0; create thin --from next --ttl 1ms; gc --remote; gc; rm base --remote");
    found
        .extend(metrics.lines().filter_map(|line| Some(format!("metric {}", line.strip_prefix("# TYPE ")?))));
}

#[test]
fn all_that_a_release_offered_is_still_there_and_all_that_is_there_is_written_down() {
    let (host, mut offered) = (Host::default(), BTreeSet::new());
    flags(&host, "", &mut offered);
    results(&host, &mut offered);
    let released: BTreeSet<String> =
        include_str!("../golden/interface.txt").lines().map(String::from).collect();
    let lines = |all: &BTreeSet<String>, but| Vec::from_iter(all.difference(but).cloned()).join("\n");
    let (gone, new) = (lines(&released, &offered), lines(&offered, &released));
    assert!(gone.is_empty(), "these were released, and are gone:\n{gone}");
    assert!(new.is_empty(), "add these to tests/golden/interface.txt:\n{new}");
}
