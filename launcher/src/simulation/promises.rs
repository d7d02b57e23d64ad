//! What has been acknowledged, and so must still be readable.

use std::collections::{BTreeMap, BTreeSet};

use snapblk_cache::catalog::Entry;
use snapblk_cache::model::id::RecordId;

use super::commands::{BOX, Command, DISK, Report};
use super::observe::{Contents, Observation, Seen};
use super::world::HOSTS;

/// What a step may rightly have made unreadable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    None,
    /// A host's names were removed, so it may have lost the last copy of a generation that the store had damaged.
    RemovedHere,
    /// Generations were removed from the store.
    RemovedRemote,
    /// The step itself destroyed copies.
    Destroyed,
}

/// What one host has been promised.
#[derive(Clone, Default)]
pub struct OfHost {
    /// What each disk may hold. After a killed command, that can be more than one thing.
    pub disks: BTreeMap<&'static str, BTreeSet<Contents>>,
    pub snapshots: BTreeMap<String, RecordId>,
}

#[derive(Default)]
pub struct Promises {
    pub hosts: [OfHost; HOSTS],
    /// What each snapshot holds, wherever it is read.
    contents: BTreeMap<RecordId, Contents>,
    /// The snapshots whose push was acknowledged, which the store or some host must still be able to read.
    pushed: BTreeSet<RecordId>,
    /// All that the persistent disk's name has ever held.
    published: BTreeSet<Contents>,
    /// How many generations of it a push may leave.
    pub keep: Option<u64>,
    pub last: Observation,
}

impl Promises {
    /// Takes in what a command has said. `after` is the world as it has left it.
    pub fn hear(
        &mut self,
        host: usize,
        command: &Command,
        reports: &[Report],
        after: &Observation,
    ) {
        for report in reports {
            match report {
                Report::Holds(contents) => self.disk_holds(host, command, contents.as_ref(), after),
                Report::Wrote(tag) => {
                    if let Some(possible) = self.possible(host, command) {
                        *possible = possible
                            .iter()
                            .map(|before| before.with_write(*tag))
                            .collect();
                    }
                }
                Report::Took(entry) => {
                    let seen = find(&after.hosts[host], entry.record.id)
                        .expect("the snapshot is not there");
                    if self.was_taken_of_disk(host, command, seen) {
                        self.hosts[host]
                            .snapshots
                            .insert(entry.name.to_string(), entry.record.id);
                    }
                }
                Report::Pushed(entry) => self.was_pushed(host, command, entry, after),
                Report::Exported(entry, contents) => self.snapshot_holds(entry.record.id, contents),
                Report::Evicted(_) | Report::Ended(_) => {}
            }
        }
        if !matches!(reports.last(), Some(Report::Ended(Ok(())))) {
            self.was_cut_short(host, command, after);
        }
        if let Command::Remove(name) = command {
            self.hosts[host].disks.remove(name.as_str());
            self.hosts[host].snapshots.remove(name);
        }
    }

    fn possible(&mut self, host: usize, command: &Command) -> Option<&mut BTreeSet<Contents>> {
        self.hosts[host].disks.get_mut(command.disk()?)
    }

    fn disk_holds(
        &mut self,
        host: usize,
        command: &Command,
        contents: Option<&Contents>,
        after: &Observation,
    ) {
        let disk = command.disk().unwrap();
        let before = self.hosts[host].disks.remove(disk);
        let Some(contents) = contents else {
            // A disk may be put on a snapshot that nobody knows to be damaged, and may catch up with one.
            let is_damaged = |seen: &Seen| seen.contents.is_none();
            assert!(
                before.is_none() || after.store.iter().chain(&after.hosts[host]).any(is_damaged)
            );
            return;
        };
        match command {
            Command::Live(_) => {
                let is_right = |before: &Contents| {
                    before == contents || self.may_catch_up(disk, before, contents)
                };
                assert!(
                    before.is_none_or(|before| before.iter().any(is_right)),
                    "it is served as {contents:?}"
                );
            }
            Command::CreateDisk { from: Some(source) } | Command::Revert { to: source, .. } => {
                let (name, _) = source.split_once('@').unwrap_or((source, ""));
                let mut sources = self
                    .last
                    .store
                    .iter()
                    .chain(&self.last.hosts[host])
                    .filter(|it| it.name == name);
                let is_it = |seen: &Seen| {
                    self.contents
                        .get(&seen.id)
                        .is_none_or(|known| known == contents)
                };
                assert!(sources.any(is_it), "{source} is not {contents:?}");
            }
            _ => {}
        }
        self.hosts[host]
            .disks
            .insert(disk, [contents.clone()].into());
    }

    /// A persistent disk may be replaced only if the store has had all that it held.
    fn may_catch_up(&self, disk: &str, before: &Contents, after: &Contents) -> bool {
        disk == BOX && (after.continues(before) || self.published.contains(before))
    }

    /// A command that has failed or was killed may still have put its disk on another snapshot.
    fn was_cut_short(&mut self, host: usize, command: &Command, after: &Observation) {
        let Some(disk) = command.disk() else { return };
        let Some(before) = self.hosts[host].disks.get(disk) else {
            return;
        };
        let now = local(&after.hosts[host], disk).and_then(|seen| seen.contents.clone());
        let may_have_changed = |now: &Contents| match command {
            Command::Revert { .. } => true,
            Command::Live(_) => before
                .iter()
                .any(|before| self.may_catch_up(disk, before, now)),
            _ => false,
        };
        match now {
            Some(now) if may_have_changed(&now) => {
                _ = self.possible(host, command).unwrap().insert(now)
            }
            None if matches!(command, Command::Revert { .. }) || self.has_damaged_box(disk) => {
                self.hosts[host].disks.remove(disk);
            }
            _ => {}
        }
    }

    fn has_damaged_box(&self, disk: &str) -> bool {
        disk == BOX
            && self
                .last
                .store
                .iter()
                .any(|seen| seen.name == BOX && seen.contents.is_none())
    }

    /// Says whether the disk's contents were promised, and if so checks that the snapshot has them.
    fn was_taken_of_disk(&mut self, host: usize, command: &Command, snapshot: &Seen) -> bool {
        let Some(possible) = self.possible(host, command) else {
            return false;
        };
        let contents = snapshot
            .contents
            .as_ref()
            .expect("a new snapshot cannot be read");
        assert!(
            possible.contains(contents),
            "{snapshot:?} is none of {possible:?}"
        );
        true
    }

    fn was_pushed(&mut self, host: usize, command: &Command, entry: &Entry, after: &Observation) {
        let id = entry.record.id;
        let place = (entry.name.to_string(), entry.generation.unwrap());
        let is_followed = |seen: &Seen| seen.name == place.0 && seen.generation > Some(place.1);
        let Some(stored) = after
            .store
            .iter()
            .find(|seen| seen.id == id && seen.name == place.0)
        else {
            // A disk with nothing new answers with its base, which later generations may have replaced.
            return assert!(
                after.store.iter().any(is_followed),
                "the store lacks {entry}, which was pushed"
            );
        };
        // A push does not read the objects that the store has already, so it may name one that is damaged.
        let seen = find(&after.hosts[host], id)
            .filter(|_| stored.contents.is_none())
            .unwrap_or(stored);
        if seen.contents.is_some() {
            self.was_taken_of_disk(host, command, seen);
            self.pushed.insert(id);
        }
    }

    fn snapshot_holds(&mut self, id: RecordId, contents: &Contents) {
        let known = self.contents.entry(id).or_insert_with(|| contents.clone());
        assert_eq!(
            known, contents,
            "snapshot {id} holds other bytes than it did"
        );
    }

    /// Checks every promise, and lets go of those that the step excuses.
    pub fn check(&mut self, now: Observation, excuse: Excuse) {
        for seen in now.store.iter().chain(now.hosts.iter().flatten()) {
            let is_disk = seen.generation.is_none() && [BOX, DISK].contains(&seen.name.as_str());
            if let Some(contents) = seen.contents.as_ref().filter(|_| !is_disk) {
                self.snapshot_holds(seen.id, contents);
            }
        }
        let removed = self.check_listed(&now, excuse);
        self.check_lineage(&now);
        self.check_hosts(&now, &removed, excuse);
        self.pushed.retain(|&id| {
            let mut copies = now.store.iter().chain(now.hosts.iter().flatten());
            let is_readable = copies.any(|seen| seen.id == id && seen.contents.is_some());
            assert!(
                is_readable || removed.contains(&id) || excuse != Excuse::None,
                "pushed snapshot {id} is lost"
            );
            is_readable && !removed.contains(&id)
        });
        self.last = now;
    }

    /// Returns the snapshots of the generations that have left the store in this step.
    fn check_listed(&self, now: &Observation, excuse: Excuse) -> BTreeSet<RecordId> {
        let mut removed = BTreeSet::new();
        for before in &self.last.store {
            let of_name = || now.store.iter().filter(|seen| seen.name == before.name);
            if of_name().any(|seen| seen.generation == before.generation && seen.id == before.id) {
                let is_readable =
                    |seen: &Seen| seen.generation == before.generation && seen.contents.is_some();
                let is_whole = before.contents.is_none() || of_name().any(is_readable);
                assert!(
                    is_whole || excuse == Excuse::Destroyed,
                    "{before:?} has lost an object"
                );
                continue;
            }
            let newer = of_name()
                .filter(|seen| seen.generation > before.generation)
                .count() as u64;
            let is_replaced =
                before.name.starts_with(BOX) && self.keep.is_some_and(|keep| newer >= keep);
            let is_excused =
                is_replaced || matches!(excuse, Excuse::RemovedRemote | Excuse::Destroyed);
            assert!(is_excused, "{before:?} has left the store");
            if excuse != Excuse::Destroyed {
                removed.insert(before.id);
            }
        }
        removed
    }

    /// Each generation of the persistent disk has all the writes of the one before it, and at least one.
    fn check_lineage(&mut self, now: &Observation) {
        let generations = Vec::from_iter(now.store.iter().filter(|seen| seen.name == BOX));
        for seen in &generations {
            let Some(contents) = self.contents.get(&seen.id) else {
                continue;
            };
            assert!(
                !contents.is_blank(),
                "a disk that was never written has taken {seen:?}"
            );
            self.published.insert(contents.clone());
            let is_before =
                |other: &&&Seen| other.generation.map(|number| number + 1) == seen.generation;
            if let Some(before) = generations
                .iter()
                .find(is_before)
                .and_then(|it| self.contents.get(&it.id))
            {
                assert!(
                    contents.continues(before),
                    "{seen:?} drops writes of {before:?}"
                );
            }
        }
    }

    /// What was only a copy of a generation goes with that, unless the host has all of it.
    fn check_hosts(&mut self, now: &Observation, removed: &BTreeSet<RecordId>, excuse: Excuse) {
        for (number, (promised, seen)) in self.hosts.iter_mut().zip(&now.hosts).enumerate() {
            let before = &self.last.hosts.get(number).map_or(&[][..], Vec::as_slice);
            let is_gone_with = |id: Option<RecordId>, seen: Option<&Seen>| {
                id.is_some_and(|id| removed.contains(&id))
                    && !seen.is_some_and(|seen| seen.is_all_here)
            };
            promised.snapshots.retain(|name, id| {
                let seen = local(seen, name).filter(|seen| seen.id == *id);
                let is_readable = seen.is_some_and(|seen| seen.contents.is_some());
                let is_gone = is_gone_with(Some(*id), seen);
                assert!(
                    is_readable || is_gone || excuse == Excuse::Destroyed,
                    "host {number} has lost {name}"
                );
                is_readable && !is_gone
            });
            promised.disks.retain(|name, possible| {
                let seen = local(seen, name);
                let base = seen.or(local(before, name)).and_then(|seen| seen.copy_of);
                let is_gone = is_gone_with(base, seen);
                match seen.and_then(|seen| seen.contents.as_ref()) {
                    Some(now) => {
                        assert!(
                            possible.contains(now),
                            "host {number}'s {name} is {now:?}: {possible:?}"
                        )
                    }
                    None if is_gone || excuse == Excuse::Destroyed => return false,
                    None => panic!("host {number} has lost {name}"),
                }
                !is_gone
            });
        }
    }
}

fn find(seen: &[Seen], id: RecordId) -> Option<&Seen> {
    seen.iter().find(|seen| seen.id == id)
}

pub fn local<'a>(seen: &'a [Seen], name: &str) -> Option<&'a Seen> {
    seen.iter()
        .find(|seen| seen.name == name && seen.generation.is_none())
}
