//! A VM's memory and state as parts of a snapshot, with files in place of a VMM.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::Value;
use snapblk_tests::host::{Host, files_in, list, number};
use snapblk_tests::process::wait_until;
use snapblk_tests::{BLOCK, MIB, assert_same, noise};

use crate::exit::{CORRUPT, NOT_FOUND, UNSUPPORTED, USAGE};
use crate::lazy::resident;

const STATE_BYTES: usize = 5001;

/// Half noise, half zeroes.
fn memory() -> Vec<u8> {
    [noise(2, 8 * MIB), vec![0; 8 * MIB]].concat()
}

pub fn attach(host: &Host, disk_and_name: &str, memory: &[u8]) -> Value {
    fs::write(host.path("memory"), memory).unwrap();
    fs::write(host.path("state"), &memory[..STATE_BYTES]).unwrap();
    host.ok(&format!(
        "snapshot {disk_and_name} --memory memory --vm-state state"
    ))
}

#[track_caller]
pub fn assert_has(host: &Host, name: &str, memory: &[u8]) {
    for (part, expected) in [("vm_state", &memory[..STATE_BYTES]), ("memory", memory)] {
        host.ok(&format!("export {name} part --part {part}"));
        assert_same(&fs::read(host.path("part")).unwrap(), expected);
    }
}

#[test]
fn only_changed_pages_are_stored_and_zeroes_never_and_every_part_comes_back_on_another_host() {
    let (image, first) = (noise(1, MIB), memory());
    let (host, mut second) = (Host::with_disk(&image), first.clone());
    assert_eq!(
        attach(&host, "disk first --push", &first)["memory_bytes"],
        8 * MIB
    );
    second[..MIB].fill(0);
    second[12 * MIB + 1] = 1;
    let taken = attach(&host, "disk second --push", &second);
    assert_eq!(
        (&taken["memory_bytes"], &taken["push"]["uploaded_layers"]),
        (&BLOCK.into(), &2.into())
    );
    assert!(number(&taken["push"]["uploaded_bytes"]) < BLOCK);
    assert!(host.ok("snapshot disk alone")["vm"].is_null());
    host.fails(
        "export alone part --part memory",
        NOT_FOUND,
        "has no suspended VM",
    );

    // Neither gc takes a layer that only a VM has, and eviction takes only copies.
    attach(
        &host,
        "disk unpushed",
        &[&first[..12 * MIB], &second[12 * MIB..]].concat(),
    );
    host.ok("rm disk first");
    host.ok("rm first --remote");
    for upkeep in [
        "gc",
        "gc --remote --grace 0s",
        "gc --remote --grace 0s",
        "cache prune --max-bytes 0",
    ] {
        host.ok(upkeep);
    }
    assert_has(
        &host,
        "unpushed",
        &[&first[..12 * MIB], &second[12 * MIB..]].concat(),
    );
    let other = host.neighbour();
    assert_eq!(list(&other.ok("verify second --remote")["stack"]).len(), 4);
    assert_has(&other, "second", &second);
    assert_same(&other.export("second"), &image);
    assert_eq!(
        list(&other.ok("flatten second flat")["vm"]["memory"]["layers"]).len(),
        1
    );
    other.ok("rm second");
    assert_has(&other, "flat", &second);
    other.ok("rm flat");
    wait_until("every layer to go", || {
        other.ok("gc").is_object() && files_in(other.root.join("layers")).is_empty()
    });
}

/// Writes a diff as Firecracker does, in which each of these pages is filled with a byte. `memory`
/// gets the same changes.
fn write_diff(host: &Host, memory: &mut [u8], pages: &[(usize, u8)]) {
    let diff = File::create(host.path("diff")).unwrap();
    diff.set_len(memory.len() as u64).unwrap();
    for &(page, fill) in pages {
        memory[page * BLOCK..][..BLOCK].fill(fill);
        diff.write_all_at(&[fill; BLOCK], (page * BLOCK) as u64)
            .unwrap();
    }
    fs::write(host.path("state"), &memory[..STATE_BYTES]).unwrap();
}

fn diff_command(disk_and_name: &str, base: &str) -> String {
    format!("snapshot {disk_and_name} --memory-diff diff --memory-base {base} --vm-state state")
}

#[test]
fn a_diff_changes_the_pages_that_it_has_even_to_zeroes_and_its_holes_change_nothing() {
    let host = Host::with_disk(&noise(1, MIB));
    let mut memory = memory();
    attach(&host, "disk first --push", &memory);

    let last_page = memory.len() / BLOCK - 1;
    write_diff(
        &host,
        &mut memory,
        &[(0, 1), (5, 0), (6, 2), (last_page, 3)],
    );
    let taken = host.ok(&diff_command("disk second --push", "first"));
    assert_eq!(taken["memory_bytes"], 3 * BLOCK);
    assert_has(&host, "second", &memory);

    // The base need not be on this host, and plain snapshots in between do not count.
    let other = host.neighbour();
    other.ok("create fork --from second");
    other.ok("snapshot fork plain");
    write_diff(&other, &mut memory, &[(7, 4)]);
    other.ok(&diff_command("fork third --push", "second"));
    write_diff(&other, &mut memory, &[]);
    other.ok(&diff_command("fork fourth --push", "third"));
    assert_has(&host, "fourth", &memory);
}

#[test]
fn a_diff_is_refused_on_any_but_the_last_memory_and_if_it_has_lost_its_holes() {
    let host = Host::with_disk(&noise(1, MIB));
    let mut memory = memory();
    attach(&host, "disk first", &memory);
    memory[0] ^= 1;
    attach(&host, "disk second", &memory);
    write_diff(&host, &mut memory, &[(3, 1)]);

    let refused = |base: &str, cause: &str| {
        host.fails(&diff_command("disk new", base), USAGE, cause);
    };
    refused("first", "last memory");
    host.ok("revert disk first");
    refused("second", "last memory");
    host.fails(
        &diff_command("disk new", "base"),
        NOT_FOUND,
        "no suspended VM",
    );

    let dense_copy = fs::read(host.path("diff")).unwrap();
    fs::write(host.path("diff"), &dense_copy).unwrap();
    refused("first", "no holes");
    fs::write(host.path("diff"), &dense_copy[..MIB]).unwrap();
    refused("first", "but the memory of");

    for (flags, cause) in [
        ("--memory-diff diff --vm-state state", "--memory-base"),
        ("--memory-diff diff --memory-base first", "--vm-state"),
        (
            "--memory memory --memory-base first --vm-state state",
            "cannot be used with",
        ),
        (
            "--memory memory --memory-diff diff --vm-state state",
            "cannot be used with",
        ),
        ("--vm-state state", "--memory"),
    ] {
        host.fails(&format!("snapshot disk new {flags}"), USAGE, cause);
    }
    assert!(host.names("new").is_empty());
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_diff_is_refused_on_a_filesystem_that_has_no_holes() {
    let host = Host::with_disk(&noise(1, MIB));
    attach(&host, "disk first", &noise(2, MIB));
    let _mount = host.mount("base diff --read-only");
    host.fails(
        &diff_command("disk new", "first"),
        UNSUPPORTED,
        "its filesystem",
    );
}

#[test]
fn any_number_of_suspends_keep_a_short_stack() {
    let (host, mut memory) = (Host::with_disk(&noise(1, MIB)), noise(2, 64 * BLOCK));
    for round in 0..40 {
        memory[round * BLOCK..][..BLOCK].fill(u8::from(round % 2 == 0));
        let taken = attach(&host, &format!("disk s{round}"), &memory);
        assert!(list(&taken["vm"]["memory"]["layers"]).len() <= 32);
    }
    assert_has(&host, "s39", &memory);
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn memory_is_fetched_as_it_is_read_and_the_next_host_is_told_what_that_was() {
    let (source, memory, mut page) = (
        Host::with_disk(&noise(1, 4 * MIB)),
        noise(2, 32 * MIB),
        [0; BLOCK],
    );
    attach(&source, "disk vm --push", &memory);
    let host = source.neighbour();
    let (mount, file) = (
        host.mount("vm file --read-only --part memory --prefetch none"),
        File::open(host.path("file")),
    );
    for offset in (1..11).map(|step| step * 3 * MIB) {
        file.as_ref()
            .unwrap()
            .read_exact_at(&mut page, offset as u64)
            .unwrap();
        assert_same(&page, &memory[offset..][..BLOCK]);
    }
    drop(file);
    mount.stop();
    let needed = 10 * (256 << 10) + 2 * BLOCK;
    assert_eq!(resident(&host, "vm"), needed);
    wait_until("the hints to be shared", || {
        files_in(source.root.join("store/hints")).len() == 1
    });
    source.ok("gc --remote --grace 0s");

    let next = source.neighbour();
    let mount = next.mount("vm file --read-only --part memory --prefetch hints");
    wait_until("the hinted frames", || resident(&next, "vm") == needed);
    mount.stop();
}

#[test]
#[cfg_attr(not(has_mounts), ignore = "mounting takes root")]
fn a_persistent_disk_carries_its_vm_from_host_to_host_until_it_is_written() {
    let (first, memory) = (Host::default(), memory());
    first.ok("create box --size 1M --persist");
    let mount = first.mount("box file");
    let write = |host: &Host| {
        File::options()
            .write(true)
            .open(host.path("file"))
            .unwrap()
            .write_all_at(&[1], 0)
            .unwrap()
    };
    write(&first);
    attach(&first, "box paused", &memory);
    mount.stop();

    let second = first.neighbour();
    second.ok("create box --persist");
    second.mount("box file").stop();
    assert_eq!(second.names("--remote"), ["box@1"]);
    // Memory alone makes a generation.
    let later = [&memory[BLOCK..], &memory[..BLOCK]].concat();
    attach(&second, "box again", &later);
    assert_eq!(second.ok("push box")["generation"], 2);

    let (mount, shown) = (
        first.mount("box file"),
        first.mount("box pages --read-only --part memory"),
    );
    assert_same(&fs::read(first.path("pages")).unwrap(), &later);
    write(&first);
    shown.stop();
    let is_refused = || {
        first.fails(
            "mount box pages --read-only --part memory --until-unused",
            NOT_FOUND,
            "no suspended VM",
        )
    };
    is_refused();
    // A kill leaves the VM in the record, on blocks that it never saw.
    drop(mount);
    is_refused();
    assert!(first.ok("push box")["vm"].is_null());

    first.ok("create fork --from paused");
    let mount = first.mount("fork file");
    assert!(first.ok("inspect fork")["vm"].is_object());
    write(&first);
    drop(mount);
    let mount = first.mount("fork file");
    assert!(first.ok("inspect fork")["vm"].is_null());
    mount.stop();
    first.ok("revert fork paused");
    let server = first.serve("fork");
    let _vmm = server.connect();
    wait_until("a boot to drop the VM", || {
        first.ok("inspect fork")["vm"].is_null()
    });
}

#[test]
fn files_and_manifests_that_hold_no_vm_are_refused() {
    let host = Host::with_disk(&noise(1, MIB));
    fs::write(host.path("empty"), "").unwrap();
    attach(&host, "disk vm --push", &noise(2, 2 * BLOCK));
    host.fails("snapshot disk s --memory memory", USAGE, "--vm-state");
    host.fails(
        "snapshot disk s --memory state --vm-state memory",
        USAGE,
        "whole pages",
    );
    host.fails(
        "snapshot disk s --memory root --vm-state state",
        USAGE,
        "not a regular file",
    );
    host.fails(
        "snapshot disk s --memory memory --vm-state nope",
        NOT_FOUND,
        "nope",
    );
    host.fails(
        "snapshot disk s --memory memory --vm-state empty",
        USAGE,
        "1 byte to 16 MiB",
    );
    host.fails(
        "export vm part --part memory --format vhs",
        USAGE,
        "holds a disk",
    );
    assert_eq!(host.names(""), ["base", "disk", "vm"]);
    assert_eq!(host.ok("gc --dry-run")["deleted_layers"], 0);

    let path = files_in(host.root.join("store/names")).remove(0);
    let sound: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let disks_layers = sound["parts"]["disk"]["layers"].clone();
    for (pointer, value) in [
        ("/vm", Value::Null),
        ("/parts/memory", Value::Null),
        ("/parts/vm_state/size_bytes", (1u64 << 40).into()),
        ("/parts/memory/size_bytes", BLOCK.into()),
        ("/parts/memory/layers", disks_layers),
    ] {
        let mut manifest = sound.clone();
        *manifest.pointer_mut(pointer).unwrap() = value;
        fs::write(&path, manifest.to_string()).unwrap();
        host.neighbour().fails("pull vm", CORRUPT, "manifest");
    }
}
