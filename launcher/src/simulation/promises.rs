//! Keeps track of what has been acknowledged, and checks that it can still be read.

use std::collections::{BTreeMap, BTreeSet};

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::RecordId;

use super::commands::{Command, PERSISTENT_DISK, PLAIN_DISK};
use super::contents::Contents;
use super::observe::{Observation, Seen};
use super::report::Report;
use super::world::HOSTS;

/// Why a step may rightly have made something unreadable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    None,
    /// A host's names were removed. It may have had the last sound copy of a generation.
    RemovedHere,
    /// Generations were removed from the store.
    RemovedRemote,
    /// The step itself destroyed copies.
    Destroyed,
}

/// What one host has been promised.
#[derive(Clone, Default)]
pub struct HostPromises {
    /// What each disk may hold. After a killed command, there can be more than one possibility.
    pub disks: BTreeMap<&'static str, BTreeSet<Contents>>,
    pub snapshots: BTreeMap<String, RecordId>,
    /// The snapshot of which the persistent disk is still only a copy, although a command that did not
    /// finish has left it owing a push. That command may not have got as far as its hold.
    still_copy_of: Option<RecordId>,
}

#[derive(Default)]
pub struct Promises {
    pub hosts: [HostPromises; HOSTS],
    /// What each snapshot holds, wherever it is read.
    contents: BTreeMap<RecordId, Contents>,
    /// What each image holds, whichever layers an import of it has shared.
    images: BTreeMap<String, Contents>,
    /// The snapshots whose push was acknowledged. The store or some host must be able to read each.
    pushed: BTreeSet<RecordId>,
    /// The contents of every generation that the persistent disk's name has ever had.
    published: BTreeSet<Contents>,
    /// How many generations of that name a push must keep, if not all.
    pub keep: Option<u64>,
    /// The world at the last check.
    pub last: Observation,
}

/// Making promises.
impl Promises {
    /// Records what a command has acknowledged. `after` is the world as the command has left it.
    pub fn record(
        &mut self,
        host: usize,
        command: &Command,
        reports: &[Report],
        after: &Observation,
    ) {
        for report in reports {
            match report {
                Report::DiskReady(Some(contents)) => self.record_disk(host, command, contents),
                Report::DiskReady(None) => self.record_unreadable_disk(host, command, after),
                Report::Wrote { tag } => self.record_write(host, command, *tag),
                Report::Took(entry) => self.record_snapshot(host, command, entry, after),
                Report::Imported { tag, entry } => self.record_import(host, tag, entry, after),
                Report::Pushed(entry) => self.record_push(host, command, entry, after),
                Report::Exported { entry, contents } => {
                    self.record_contents(entry.record.id, contents);
                }
                Report::Evicted { .. } | Report::Ended(_) => {}
            }
        }

        let has_succeeded = matches!(reports.last(), Some(Report::Ended(Ok(()))));
        if !has_succeeded {
            self.record_unfinished(host, command, after);
        }
        if !has_succeeded && !matches!(reports.first(), Some(Report::DiskReady(_))) {
            let disk = self.last.find_local(host, PERSISTENT_DISK);
            if let Some(base) = disk.and_then(|disk| disk.copy_of) {
                self.hosts[host].still_copy_of = Some(base);
            }
        }
        if let Command::Remove(name) = command {
            self.hosts[host].disks.remove(name.as_str());
            self.hosts[host].snapshots.remove(name);
        }
    }

    /// What the command's disk may hold, if it has a disk and anything is promised of that.
    fn possible_contents(
        &mut self,
        host: usize,
        command: &Command,
    ) -> Option<&mut BTreeSet<Contents>> {
        self.hosts[host].disks.get_mut(command.disk()?)
    }

    /// Checks what a disk holds once it is created, reverted or served, and promises that.
    fn record_disk(&mut self, host: usize, command: &Command, contents: &Contents) {
        let disk = command.disk().unwrap();
        match command {
            Command::Serve(_) => self.check_served_as(host, disk, contents),
            Command::CreatePlain { from: Some(source) } | Command::Revert { to: source, .. } => {
                self.check_source_has(host, source, contents);
            }
            _ => {}
        }
        if disk == PERSISTENT_DISK {
            self.hosts[host].still_copy_of = None;
        }
        let possible = BTreeSet::from([contents.clone()]);
        self.hosts[host].disks.insert(disk, possible);
    }

    fn check_served_as(&self, host: usize, disk: &str, contents: &Contents) {
        let Some(possible) = self.hosts[host].disks.get(disk) else {
            return;
        };
        assert!(
            possible.contains(contents) || self.may_catch_up(disk, possible, contents),
            "it is served as {contents:?}"
        );
    }

    /// A persistent disk's contents may be replaced only if the store has had all of them.
    fn may_catch_up(&self, disk: &str, possible: &BTreeSet<Contents>, after: &Contents) -> bool {
        let was_stored = |before| after.continues(before) || self.published.contains(before);
        disk == PERSISTENT_DISK && possible.iter().any(was_stored)
    }

    /// Checks that some snapshot with the name in `source` may have these contents.
    fn check_source_has(&self, host: usize, source: &str, contents: &Contents) {
        let name = match source.split_once('@') {
            Some((name, _generation)) => name,
            None => source,
        };
        let may_be_source = |seen: &Seen| {
            let known = self.contents.get(&seen.id);
            seen.name == name && known.is_none_or(|known| known == contents)
        };
        assert!(
            self.last.within_reach_of(host).any(may_be_source),
            "{source} is not {contents:?}"
        );
    }

    /// A disk may be put on a snapshot that nobody knows to be damaged, or may catch up with one.
    fn record_unreadable_disk(&mut self, host: usize, command: &Command, after: &Observation) {
        let disk = command.disk().unwrap();
        let promised = self.hosts[host].disks.remove(disk);
        // The same command's push may have repaired the damage since, so the last check counts too.
        let before = self.last.within_reach_of(host);
        let mut snapshots = before.chain(after.within_reach_of(host));
        let is_any_damaged = snapshots.any(|seen| !seen.is_readable());
        assert!(
            promised.is_none() || is_any_damaged,
            "{disk} cannot be read, although nothing is damaged"
        );
    }

    fn record_write(&mut self, host: usize, command: &Command, tag: u8) {
        if let Some(possible) = self.possible_contents(host, command) {
            *possible = possible
                .iter()
                .map(|before| before.with_write(tag))
                .collect();
        }
    }

    /// A snapshot is promised only if the disk that it was taken of was.
    fn record_snapshot(
        &mut self,
        host: usize,
        command: &Command,
        entry: &Entry,
        after: &Observation,
    ) {
        let id = entry.record.id;
        let seen = after.find_id(host, id).expect("the snapshot is not there");
        if let Some(possible) = self.possible_contents(host, command) {
            check_is_one_of(seen, possible);
            let snapshots = &mut self.hosts[host].snapshots;
            snapshots.insert(entry.name.to_string(), id);
        }
    }

    fn record_import(&mut self, host: usize, tag: &str, entry: &Entry, after: &Observation) {
        let id = entry.record.id;
        let seen = after.find_id(host, id).expect("the import is not there");
        assert!(seen.is_all_here, "the import depends on the store");
        let contents = seen.contents.as_ref().unwrap();
        let known = self
            .images
            .entry(tag.into())
            .or_insert_with(|| contents.clone());
        assert_eq!(known, contents, "two imports of {tag} differ");
        self.hosts[host]
            .snapshots
            .insert(entry.name.to_string(), id);
    }

    fn record_push(&mut self, host: usize, command: &Command, entry: &Entry, after: &Observation) {
        let id = entry.record.id;
        let number = entry.generation.unwrap();
        let generations = after.generations_of(entry.name.as_str());
        let Some(&stored) = generations.iter().find(|seen| seen.id == id) else {
            // The push of a disk with nothing new answers with the disk's base, which later
            // generations may have replaced.
            let has_later = generations
                .iter()
                .any(|seen| seen.generation > Some(number));
            assert!(has_later, "the store lacks {entry}, which was pushed");
            return;
        };

        // A push does not read the objects that the store has already, so it may name a damaged
        // one. The host's copy is then the one that counts.
        let copy = match after.find_id(host, id) {
            Some(local) if !stored.is_readable() => local,
            _ => stored,
        };
        if !copy.is_readable() {
            return;
        }
        if let Some(possible) = self.possible_contents(host, command) {
            check_is_one_of(copy, possible);
        }
        self.pushed.insert(id);
    }

    /// Notes what a snapshot holds, which must be what it has always held.
    fn record_contents(&mut self, id: RecordId, contents: &Contents) {
        let known = self.contents.entry(id).or_insert_with(|| contents.clone());
        assert_eq!(
            known, contents,
            "snapshot {id} holds other bytes than it did"
        );
    }

    /// A command that has failed or was killed may still have put its disk on another snapshot.
    fn record_unfinished(&mut self, host: usize, command: &Command, after: &Observation) {
        let Some(disk) = command.disk() else {
            return;
        };
        let Some(possible) = self.hosts[host].disks.get(disk) else {
            return;
        };
        let is_revert = matches!(command, Command::Revert { .. });
        let is_serve = matches!(command, Command::Serve(_));

        let seen = after.find_local(host, disk);
        let Some(contents) = seen.and_then(|seen| seen.contents.as_ref()) else {
            if is_revert || self.could_catch_up_with_damage(disk) {
                self.hosts[host].disks.remove(disk);
            }
            return;
        };
        if is_revert || (is_serve && self.may_catch_up(disk, possible, contents)) {
            let possible = self.possible_contents(host, command).unwrap();
            possible.insert(contents.clone());
        }
    }

    fn could_catch_up_with_damage(&self, disk: &str) -> bool {
        let generations = self.last.generations_of(PERSISTENT_DISK);
        disk == PERSISTENT_DISK && generations.iter().any(|seen| !seen.is_readable())
    }
}

fn check_is_one_of(snapshot: &Seen, possible: &BTreeSet<Contents>) {
    let contents = snapshot.contents.as_ref();
    let contents = contents.expect("a new snapshot cannot be read");
    assert!(
        possible.contains(contents),
        "{snapshot:?} is none of {possible:?}"
    );
}

/// Checking promises.
impl Promises {
    /// Checks every promise, and drops those that the step was allowed to break.
    pub fn check(&mut self, now: Observation, excuse: Excuse) {
        self.check_snapshots_are_unchanged(&now);
        let removed = self.check_store(&now, excuse);
        self.check_lineage(&now);
        for host in 0..HOSTS {
            self.check_snapshots_of(host, &now, &removed, excuse);
            self.check_disks_of(host, &now, &removed, excuse);
        }
        self.check_pushed(&now, &removed, excuse);
        self.last = now;
    }

    fn check_snapshots_are_unchanged(&mut self, now: &Observation) {
        for seen in now.everywhere() {
            let has_disk_name = seen.name == PERSISTENT_DISK || seen.name == PLAIN_DISK;
            let is_disk = has_disk_name && seen.generation.is_none();
            if !is_disk && let Some(contents) = &seen.contents {
                self.record_contents(seen.id, contents);
            }
        }
    }

    /// Checks that the store has kept its generations. Returns the snapshots of those that were
    /// removed on purpose in this step.
    fn check_store(&self, now: &Observation, excuse: Excuse) -> BTreeSet<RecordId> {
        let mut removed = BTreeSet::new();
        if excuse == Excuse::Destroyed {
            return removed;
        }

        for before in &self.last.store {
            let generations = now.generations_of(&before.name);
            let same = generations
                .iter()
                .find(|seen| seen.generation == before.generation && seen.id == before.id);
            if let Some(same) = same {
                assert!(
                    same.is_readable() || !before.is_readable(),
                    "{before:?} has lost an object"
                );
            } else {
                assert!(
                    excuse == Excuse::RemovedRemote || self.is_too_old(before, &generations),
                    "{before:?} has left the store"
                );
                removed.insert(before.id);
            }
        }
        removed
    }

    /// Whether a generation has so many later ones that a push need not keep it.
    fn is_too_old(&self, old: &Seen, generations: &[&Seen]) -> bool {
        let Some(keep) = self.keep else {
            return false;
        };
        let later = generations
            .iter()
            .filter(|seen| seen.generation > old.generation);
        // The name under which the disk is saved when it has diverged begins with its own.
        old.name.starts_with(PERSISTENT_DISK) && later.count() as u64 >= keep
    }

    /// Each generation of the persistent disk has at least one write, and all the writes of the
    /// generation before it.
    fn check_lineage(&mut self, now: &Observation) {
        let generations = now.generations_of(PERSISTENT_DISK);
        for seen in &generations {
            let Some(contents) = self.contents.get(&seen.id) else {
                continue;
            };
            assert!(
                !contents.is_blank(),
                "a disk that was never written has taken {seen:?}"
            );
            self.published.insert(contents.clone());

            let previous = generations
                .iter()
                .find(|other| other.generation.map(|number| number + 1) == seen.generation);
            if let Some(previous) = previous
                && let Some(before) = self.contents.get(&previous.id)
            {
                assert!(
                    contents.continues(before),
                    "{seen:?} drops writes of {before:?}"
                );
            }
        }
    }

    fn check_snapshots_of(
        &mut self,
        host: usize,
        now: &Observation,
        removed: &BTreeSet<RecordId>,
        excuse: Excuse,
    ) {
        self.hosts[host].snapshots.retain(|name, id| {
            let seen = now.find_local(host, name).filter(|seen| seen.id == *id);
            if goes_with_generation(*id, seen, removed) {
                return false;
            }
            // A removal forgets an evicted copy first, and may be killed before it reaches the store.
            let is_half_removed = excuse == Excuse::RemovedRemote && seen.is_none();
            if is_half_removed
                && now
                    .everywhere()
                    .any(|copy| copy.id == *id && copy.is_readable())
            {
                return false;
            }
            let is_readable = seen.is_some_and(Seen::is_readable);
            assert!(
                is_readable || excuse == Excuse::Destroyed,
                "host {host} has lost {name}"
            );
            is_readable
        });
    }

    fn check_disks_of(
        &mut self,
        host: usize,
        now: &Observation,
        removed: &BTreeSet<RecordId>,
        excuse: Excuse,
    ) {
        let still_copy_of = self.hosts[host].still_copy_of;
        self.hosts[host].disks.retain(|name, possible| {
            let seen = now.find_local(host, name);
            let last_seen = seen.or(self.last.find_local(host, name));
            let mut base = last_seen.and_then(|seen| seen.copy_of);
            if *name == PERSISTENT_DISK {
                base = base.or(still_copy_of);
            }
            let may_go = base.is_some_and(|base| goes_with_generation(base, seen, removed));

            let Some(contents) = seen.and_then(|seen| seen.contents.as_ref()) else {
                assert!(
                    may_go || excuse == Excuse::Destroyed,
                    "host {host} has lost {name}: {last_seen:?}"
                );
                return false;
            };
            assert!(
                possible.contains(contents),
                "host {host}'s {name} is {contents:?}: {possible:?}"
            );
            !may_go
        });
    }

    fn check_pushed(&mut self, now: &Observation, removed: &BTreeSet<RecordId>, excuse: Excuse) {
        self.pushed.retain(|&id| {
            if removed.contains(&id) {
                return false;
            }
            let mut copies = now.everywhere().filter(|seen| seen.id == id);
            let is_readable = copies.any(Seen::is_readable);
            assert!(
                is_readable || excuse != Excuse::None,
                "pushed snapshot {id} is lost"
            );
            is_readable
        });
    }
}

/// A host's copy of a snapshot may go when the snapshot's generation is removed from the store,
/// unless the host has all of it.
fn goes_with_generation(id: RecordId, copy: Option<&Seen>, removed: &BTreeSet<RecordId>) -> bool {
    let is_all_here = copy.is_some_and(|copy| copy.is_all_here);
    removed.contains(&id) && !is_all_here
}
