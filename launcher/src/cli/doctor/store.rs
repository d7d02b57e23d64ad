//! Checks that the store can be reached, and that it behaves as snapblk needs it to.

use snapblk_snapshotter::jobs::{self, Probed};

use super::check::{Check, Finding};
use crate::engine::host::Host;
use crate::engine::snapshotter;

pub fn checks(host: &Host) -> Vec<Check> {
    let probed = match snapshotter::run(host, jobs::Probe) {
        Ok(probed) => probed,
        Err(error) => {
            let remedy = "fix this, or choose another store with --store";
            return vec![Finding::failed(error, remedy).named("store")];
        }
    };

    let mut checks = vec![Finding::ok(&host.store).named("store")];
    match probed {
        Probed::ReadOnly(why) => checks.push(read_only(&why).named("conditional_writes")),
        Probed::Writable {
            honours_conditions,
            may_overwrite,
            sorts_lists,
            faults,
            upload_fault,
        } => {
            let finding = conditional_writes(honours_conditions, may_overwrite);
            checks.push(finding.named("conditional_writes"));
            checks.push(list_order(sorts_lists).named("list_order"));
            checks.push(requests(&faults, upload_fault).named("requests"));
        }
    }
    checks
}

fn read_only(why: &str) -> Finding {
    Finding::warning(
        why,
        "give this host write access to the store; until then it can restore snapshots but not \
         push them, and only the --grace time of \"snapblk gc --remote\" protects its restores",
    )
}

fn conditional_writes(honours_conditions: bool, may_overwrite: bool) -> Finding {
    if honours_conditions {
        return Finding::ok(
            "the store refuses to create an object twice, so pushes cannot collide",
        );
    }
    if may_overwrite {
        return Finding::warning(
            "the store ignores If-None-Match, so one push can overwrite another",
            "never let two hosts push the same name",
        );
    }
    Finding::failed(
        "the store ignores If-None-Match, so snapblk refuses to push to it",
        "use a store that supports conditional writes; if no two hosts ever push the same name, \
         you can set allow_overwrites in snapblk.toml instead",
    )
}

fn requests(faults: &[String], upload_fault: Option<String>) -> Finding {
    let remedy = "check the store's policy, and what \"Stores\" in the manual says of its kind";
    if !faults.is_empty() {
        return Finding::failed(faults.join("; "), remedy);
    }
    match upload_fault {
        Some(fault) => Finding::warning(format!("{fault}; so this host cannot push"), remedy),
        None => Finding::ok("the store reads, lists, overwrites, deletes and takes large uploads"),
    }
}

fn list_order(sorts_lists: bool) -> Finding {
    if sorts_lists {
        return Finding::ok("the store lists its keys in sorted order");
    }
    Finding::warning(
        "the store lists its keys in no order, so snapblk may have to list all generations of a \
         name to find the newest",
        "use a bucket that sorts its lists; never use this one with the first release of snapblk",
    )
}
