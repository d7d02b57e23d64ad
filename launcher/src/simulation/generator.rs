//! Draws commands and faults from a seed, among those that make sense for what the hosts have.
//!
//! A change to the order or the number of draws gives every seed another schedule.

use std::time::Duration;

use fastrand::Rng;

use super::commands::{Command, PERSISTENT_DISK, PLAIN_DISK};
use super::faults::Fault;
use super::images;
use super::promises::Promises;
use super::serving::Serving;

/// The name in the store to which every host pushes with `--as`.
pub const SHARED_NAME: &str = "line";
const HOUR_SECONDS: u64 = 60 * 60;

/// What a command may act on. All of it is drawn before the kind of command is.
struct Operands {
    disk: &'static str,
    has_disk: bool,
    /// A snapshot that was taken on the host.
    local: Option<String>,
    /// A generation in the store.
    stored: String,
    /// One of those two.
    either: String,
}

pub struct Generator {
    pub random: Rng,
    last_tag: u8,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            last_tag: 0,
        }
    }

    /// Returns true in so many cases out of `total`.
    pub fn chance(&mut self, cases: u8, total: u8) -> bool {
        self.random.u8(..total) < cases
    }

    /// The tag for a new write.
    pub fn next_tag(&mut self) -> u8 {
        self.last_tag += 1;
        self.last_tag
    }

    /// `step` is the number of the step, which makes the name of a new snapshot unique.
    pub fn command(&mut self, promises: &Promises, host: usize, step: usize) -> Command {
        let Operands {
            disk,
            has_disk,
            local,
            stored,
            either,
        } = self.operands(promises, host);
        let is_persistent = disk == PERSISTENT_DISK;

        // The width of each range is the command's share in a hundred.
        match (self.random.u8(..100), local) {
            // These need a disk, so a host that lacks it creates it instead.
            (0..52, _) if !has_disk && is_persistent => Command::CreatePersistent {
                keep: promises.keep,
            },
            (0..52, _) if !has_disk => {
                let is_empty = self.chance(1, 5);
                let from = if is_empty { None } else { Some(either) };
                Command::CreatePlain { from }
            }
            (0..30, _) => Command::Serve(self.serving(disk)),
            (30..40, _) => Command::Snapshot {
                disk,
                name: format!("s{step}"),
            },
            (40..44, _) if is_persistent => Command::Revert {
                disk,
                to: format!("{disk}@latest"),
            },
            (40..44, _) => Command::Revert { disk, to: either },
            (44..49, _) => {
                let uses_shared_name = is_persistent || self.random.bool();
                Command::Push {
                    name: disk.into(),
                    under: uses_shared_name.then(|| SHARED_NAME.into()),
                }
            }
            (49..52, _) => Command::Remove(disk.into()),

            // These need a snapshot, so a host that has none pushes what it owes instead.
            (52..60, Some(name)) => Command::Push { name, under: None },
            (60..62, Some(name)) => Command::Remove(name),
            (62..63, Some(name)) => Command::Verify(name),
            (52..69, _) => Command::PushOwed,

            (69..72, _) => Command::Pull(stored),
            (72..77, _) => Command::Export(either),
            (77..79, _) => Command::VerifyRemote(stored),
            (79..83, _) => Command::RemoveRemote(stored),
            (83..86, _) => Command::Gc,
            (share @ 86..91, _) => Command::GcRemote {
                prunes: share < 89,
                grace: Duration::from_secs(HOUR_SECONDS * self.random.u64(..2)),
            },
            _ => Command::Prune,
        }
    }

    pub fn import(&mut self, step: usize) -> Command {
        Command::Import {
            tag: self.random.choice(images::TAGS).unwrap(),
            name: format!("i{step}"),
        }
    }

    fn operands(&mut self, promises: &Promises, host: usize) -> Operands {
        let disk = if self.chance(3, 5) {
            PERSISTENT_DISK
        } else {
            PLAIN_DISK
        };
        let local = self.local_snapshot(promises, host);
        let stored = self.generation(promises);
        let prefers_local = self.random.bool();
        let either = match &local {
            Some(local) if prefers_local => local.clone(),
            _ => stored.clone(),
        };

        Operands {
            disk,
            has_disk: promises.last.find_local(host, disk).is_some(),
            local,
            stored,
            either,
        }
    }

    fn local_snapshot(&mut self, promises: &Promises, host: usize) -> Option<String> {
        let names: Vec<String> = promises.hosts[host].snapshots.keys().cloned().collect();
        self.pick(&names).cloned()
    }

    fn generation(&mut self, promises: &Promises) -> String {
        let wants_latest = self.random.bool();
        match self.pick(&promises.last.store) {
            None => format!("{SHARED_NAME}@latest"),
            Some(seen) if wants_latest => format!("{}@latest", seen.name),
            Some(seen) => seen.reference(),
        }
    }

    /// This draws one number however many items there are, so that later draws do not depend on
    /// that.
    fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        let index = self.random.usize(..).checked_rem(items.len())?;
        Some(&items[index])
    }

    pub fn serving(&mut self, disk: &'static str) -> Serving {
        let is_idle = self.chance(1, 5);
        let write = if is_idle { None } else { Some(self.next_tag()) };
        let fills = self.random.bool();
        let is_killed = self.chance(1, 6);
        Serving {
            disk,
            fills,
            copy_to: None,
            write,
            is_killed,
        }
    }

    pub fn fault(&mut self) -> Option<Fault> {
        // Most commands make few calls, but a push makes many.
        let calls = self.random.choice([8, 24, 80]).unwrap();
        let requests = calls / 4;
        match self.random.u8(..20) {
            0..3 => Some(Fault::Kill {
                call: self.random.u32(..calls),
            }),
            3 => Some(Fault::Outage {
                request: self.random.u32(..requests),
            }),
            4..6 => Some(Fault::LostReply {
                request: self.random.u32(..requests),
            }),
            6..8 => Some(Fault::Collection {
                request: self.random.u32(..requests),
            }),
            _ => None,
        }
    }
}
