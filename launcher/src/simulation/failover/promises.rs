//! What the store's generations must show, whichever host holds the lease.

use crate::simulation::commands::PERSISTENT_DISK;
use crate::simulation::contents::Contents;
use crate::simulation::observe::Seen;

struct Write {
    tag: u8,
    host: usize,
    /// The epoch that its server followed when it took the lease.
    epoch: u64,
    /// Whether another host has taken the lease before the name had this write.
    is_fenced: bool,
}

#[derive(Default)]
pub struct Promises {
    writes: Vec<Write>,
    /// Each host that has taken the lease, with the epoch that it followed.
    takers: Vec<(usize, u64)>,
    /// The name's newest generation at the last check.
    newest: Contents,
    store: Vec<Seen>,
}

impl Promises {
    pub fn next_tag(&self) -> Option<u8> {
        u8::try_from(self.writes.len() + 1).ok()
    }

    pub fn record_write(&mut self, tag: u8, host: usize, epoch: u64) {
        self.writes.push(Write {
            tag,
            host,
            epoch,
            is_fenced: false,
        });
        self.fence();
    }

    /// Call this right after a check.
    pub fn record_taker(&mut self, host: usize, epoch: u64) {
        self.takers.push((host, epoch));
        self.fence();
    }

    fn fence(&mut self) {
        for write in &mut self.writes {
            let is_later =
                |&(host, epoch): &(usize, u64)| host != write.host && epoch > write.epoch;
            write.is_fenced |= self.takers.iter().any(is_later) && !self.newest.has(write.tag);
        }
    }

    /// Returns whether the name has new contents.
    pub fn check(&mut self, store: Vec<Seen>) -> bool {
        self.store = store;
        let newest = self.newest_of(PERSISTENT_DISK);
        assert!(newest.continues(&self.newest), "the name has lost a write");
        for write in self.writes.iter().filter(|write| write.is_fenced) {
            let tag = write.tag;
            assert!(!newest.has(tag), "a stale host has published write {tag}");
        }
        let is_new = newest != self.newest;
        self.newest = newest;
        is_new
    }

    /// Call this once every host has pushed all that it has.
    pub fn check_all_is_kept(&self) {
        let versions: Vec<Contents> = self
            .store
            .iter()
            .map(|seen| self.newest_of(&seen.name))
            .collect();
        for Write { tag, .. } in &self.writes {
            let is_kept = versions.iter().any(|version| version.has(*tag));
            assert!(is_kept, "no name has write {tag}");
        }
    }

    fn newest_of(&self, name: &str) -> Contents {
        let generations = self.store.iter().filter(|seen| seen.name == name);
        match generations.max_by_key(|seen| seen.generation) {
            Some(newest) => newest.contents.clone().expect("it can be read"),
            None => Contents::default(),
        }
    }
}
