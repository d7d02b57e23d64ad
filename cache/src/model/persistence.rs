//! Whether a persistent disk owes its store a push, as a state machine without I/O.
//!
//! - A disk's *base* is the contents that it was made with, caught up to, or last pushed as.
//! - A disk *owes* a push for as long as it may hold anything but its base.
//! - A disk is *at rest* if it is stopped, and holds nothing but what was just compared or pushed.
//!   Only a disk at rest can stop owing a push.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::disk_limits::Limits;
use crate::model::id::RecordId;
use crate::model::lease::Length;
use crate::model::name::Name;

/// The state of a persistent disk, which is a disk that follows the generations of its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Persistence {
    /// The store's URL.
    pub store: String,
    /// The last generation that the name is known to have used in the store, or 0. The disk's next
    /// push takes the number after it.
    pub generation: u64,
    /// The pushed snapshot that is the disk's base. A disk that was made afresh has none.
    pub snapshot: Option<RecordId>,
    /// The fingerprint that the disk's record has while the disk holds only its base. A disk
    /// without a base has none.
    pub fingerprint: Option<String>,
    /// Whether it owes a push.
    pub state: PushState,
    /// If another host has pushed to the disk's name, the other name under which the disk's
    /// changes have been pushed.
    pub saved_as: Option<Name>,
    /// The limits that it last pushed, or found in its store.
    #[serde(default)]
    pub stored_limits: Limits,
    /// The length of its name's lease, if that is known to have one.
    #[serde(default, rename = "lease_ms", skip_serializing_if = "Option::is_none")]
    pub lease: Option<Length>,
    /// Whether it has been served since it was last at rest, by a release that leaves the marker of a resume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_served: bool,
    /// Whether its last resume could not leave a marker. One in the store may then be older than that resume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_marker: bool,
    /// When it is pushed, and what is kept.
    #[serde(flatten)]
    pub policy: Policy,
}

/// Whether a persistent disk owes a push.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PushState {
    /// It holds only its base, and nobody serves it.
    Clean,
    /// It is served, or may have writes that were not pushed.
    Owed,
    /// Another host has pushed to the disk's name, and the store has all of this disk under
    /// another name.
    Diverged,
}

/// A generation of the disk's own name that becomes the disk's base.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseGeneration {
    /// The last number that the name is known to have used.
    pub generation: u64,
    /// The generation's snapshot.
    pub snapshot: RecordId,
    /// The fingerprint of a disk that holds only this.
    pub fingerprint: String,
}

/// What can happen to a persistent disk.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the module's comment defines the fields")]
pub enum Event {
    /// It has tried to leave the marker of a resume.
    Announced { is_marked: bool },
    /// It is about to be served for writing.
    Served,
    /// It is about to be changed in any other way, or read by a server.
    MayChange,
    /// It was found to hold only its base, so nothing was pushed.
    FoundUnchanged { is_at_rest: bool },
    /// It has been pushed as a generation of its own name.
    Pushed {
        base: BaseGeneration,
        is_at_rest: bool,
    },
    /// It has been pushed under another name, because another host has pushed to its own.
    Saved { name: Name, is_at_rest: bool },
    /// It has been put on the newest generation of its own name.
    CaughtUp {
        base: BaseGeneration,
        is_at_rest: bool,
    },
    /// It has been put on any other snapshot.
    Reverted,
    /// Its store has lost or damaged part of it.
    CopyLost,
    /// Its store has been replaced by one that lacks the generations it knew of.
    StoreReplaced,
    /// The newest generation of its name has these limits.
    LimitsStored(Limits),
    /// Its name has a lease of this length.
    Leased(Length),
    /// The numbers up to this one are fences, or otherwise hide no generation from the disk.
    Fenced(u64),
}

impl Persistence {
    /// The state of a new disk, which owes nothing until it is written. If it was not resumed from
    /// a `snapshot`, its base is whatever it was made of.
    pub fn new(
        store: String,
        policy: Policy,
        generation: u64,
        snapshot: Option<RecordId>,
        fingerprint: String,
    ) -> Self {
        Self {
            store,
            generation,
            snapshot,
            fingerprint: Some(fingerprint),
            state: PushState::Clean,
            saved_as: None,
            stored_limits: Limits::default(),
            lease: None,
            was_served: false,
            lacks_marker: false,
            policy,
        }
    }

    /// The disk's state after an event.
    #[must_use]
    pub fn after(mut self, event: Event) -> Self {
        match event {
            Event::Announced { is_marked } => self.lacks_marker = !is_marked,
            Event::Served => {
                self.state = PushState::Owed;
                self.was_served = true;
            }
            Event::MayChange | Event::CopyLost => self.state = PushState::Owed,
            Event::FoundUnchanged { is_at_rest } => self.stop_owing(PushState::Clean, is_at_rest),
            Event::Pushed {
                mut base,
                is_at_rest,
            } => {
                // The number never goes back, or the next push could take a removed generation's.
                base.generation = base.generation.max(self.generation);
                self.set_base(base);
                self.stop_owing(PushState::Clean, is_at_rest);
            }
            Event::Saved { name, is_at_rest } => {
                // The disk keeps its old base, so that it is never mistaken for a stale copy and
                // caught up.
                self.saved_as = Some(name);
                self.stop_owing(PushState::Diverged, is_at_rest);
            }
            Event::CaughtUp { base, is_at_rest } if base.generation >= self.generation => {
                self.set_base(base);
                self.stop_owing(PushState::Clean, is_at_rest);
            }
            // Going back is a change like any other, and the next start must not undo it.
            Event::CaughtUp { .. } | Event::Reverted => self.lose_base(),
            Event::LimitsStored(limits) => self.stored_limits = limits,
            Event::Leased(length) => self.lease = Some(length),
            Event::Fenced(number) => self.generation = self.generation.max(number),
            Event::StoreReplaced => {
                self.generation = 0;
                // A disk that was made afresh keeps its base, since that was never in the store.
                let relied_on_store = self.snapshot.is_some() || self.saved_as.is_some();
                if relied_on_store {
                    self.saved_as = None;
                    self.lose_base();
                }
            }
        }
        self
    }

    /// Whether the disk holds only its base, given that its record has this fingerprint and its
    /// overlay is empty.
    pub fn is_base(&self, fingerprint: &str) -> bool {
        self.fingerprint.as_deref() == Some(fingerprint)
    }

    /// Whether another disk's marker in the store means that the name was resumed after this disk's server had ended.
    pub fn trusts_marker(&self) -> bool {
        self.was_served && !self.lacks_marker
    }

    /// The state that users see. A disk that has diverged shows that, even while it also owes a push.
    pub fn shown_state(&self) -> PushState {
        match self.saved_as {
            Some(_) => PushState::Diverged,
            None => self.state,
        }
    }

    fn set_base(&mut self, base: BaseGeneration) {
        self.generation = base.generation;
        self.snapshot = Some(base.snapshot);
        self.fingerprint = Some(base.fingerprint);
        self.saved_as = None;
    }

    /// A disk without a base owes a push, whatever it holds.
    fn lose_base(&mut self) {
        self.snapshot = None;
        self.fingerprint = None;
        self.state = PushState::Owed;
    }

    /// Moves a disk at rest to `state`. Any other disk may have changed again, and owes a push.
    fn stop_owing(&mut self, state: PushState, is_at_rest: bool) {
        if is_at_rest {
            self.state = state;
            self.was_served = false;
        } else {
            self.state = PushState::Owed;
        }
    }
}

/// When a persistent disk is pushed, and what is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// How many generations to keep, if not all.
    pub keep: Option<u64>,
    /// How often to push while a VM runs, in milliseconds.
    pub every_ms: Option<u64>,
    /// How long each generation lives, in milliseconds.
    pub ttl_ms: Option<u64>,
    /// Whether each push leaves out the blocks that ext4 has freed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trim: bool,
}

impl Policy {
    /// This policy, with the values of `other` for the fields that it leaves unset.
    pub fn or(self, other: Self) -> Self {
        Self {
            keep: self.keep.or(other.keep),
            every_ms: self.every_ms.or(other.every_ms),
            ttl_ms: self.ttl_ms.or(other.ttl_ms),
            trim: self.trim || other.trim,
        }
    }

    /// How often to push while a VM runs.
    pub fn period(self) -> Option<Duration> {
        self.every_ms.map(Duration::from_millis)
    }

    /// Whether the pushes follow each other so closely that each must be cheap.
    pub fn is_continuous(self) -> bool {
        self.period()
            .is_some_and(|period| period < Duration::from_secs(60))
    }
}

#[cfg(test)]
mod tests {
    use super::PushState::{Clean, Diverged, Owed};
    use super::*;

    fn base(generation: u64) -> BaseGeneration {
        let snapshot = format!("{generation:032x}").parse().unwrap();
        BaseGeneration {
            generation,
            snapshot,
            fingerprint: format!("of {generation}"),
        }
    }

    /// A disk in this state, which knows of this number, on the base of the other one.
    fn on(state: PushState, generation: u64, based_on: u64) -> Persistence {
        let BaseGeneration {
            snapshot,
            fingerprint,
            ..
        } = base(based_on);
        let new = Persistence::new(
            "store".into(),
            Policy::default(),
            generation,
            Some(snapshot),
            fingerprint,
        );
        Persistence { state, ..new }
    }

    fn fresh(state: PushState, generation: u64) -> Persistence {
        Persistence {
            snapshot: None,
            ..on(state, generation, 0)
        }
    }

    fn baseless(generation: u64) -> Persistence {
        Persistence {
            fingerprint: None,
            ..fresh(Owed, generation)
        }
    }

    fn saved(disk: Persistence) -> Persistence {
        Persistence {
            saved_as: Some("saved".parse().unwrap()),
            ..disk
        }
    }

    #[test]
    fn each_event_leads_from_each_state_to_the_one_in_the_table() {
        let unchanged = |is_at_rest| Event::FoundUnchanged { is_at_rest };
        let pushed = |generation, is_at_rest| Event::Pushed {
            base: base(generation),
            is_at_rest,
        };
        let caught_up = |generation, is_at_rest| Event::CaughtUp {
            base: base(generation),
            is_at_rest,
        };
        let was_saved = |is_at_rest| Event::Saved {
            name: "saved".parse().unwrap(),
            is_at_rest,
        };
        let diverged = || saved(on(Diverged, 3, 3));
        let served = |disk| Persistence {
            was_served: true,
            ..disk
        };
        let table = [
            (fresh(Clean, 0), Event::MayChange, fresh(Owed, 0)),
            (on(Clean, 3, 3), Event::MayChange, on(Owed, 3, 3)),
            (on(Owed, 3, 3), Event::MayChange, on(Owed, 3, 3)),
            (diverged(), Event::MayChange, saved(on(Owed, 3, 3))),
            (fresh(Owed, 0), unchanged(true), fresh(Clean, 0)),
            (on(Owed, 3, 3), unchanged(true), on(Clean, 3, 3)),
            (on(Clean, 3, 3), unchanged(false), on(Owed, 3, 3)),
            (fresh(Owed, 0), pushed(1, true), on(Clean, 1, 1)),
            (fresh(Clean, 8), pushed(9, true), on(Clean, 9, 9)),
            (on(Owed, 3, 3), pushed(4, false), on(Owed, 4, 4)),
            (baseless(3), pushed(4, true), on(Clean, 4, 4)),
            (baseless(5), pushed(3, true), on(Clean, 5, 3)),
            (diverged(), pushed(5, true), on(Clean, 5, 5)),
            (on(Owed, 3, 3), was_saved(true), diverged()),
            (on(Owed, 3, 3), was_saved(false), saved(on(Owed, 3, 3))),
            (fresh(Clean, 0), caught_up(2, true), on(Clean, 2, 2)),
            (on(Clean, 3, 3), caught_up(3, true), on(Clean, 3, 3)),
            (on(Owed, 3, 3), caught_up(7, false), on(Owed, 7, 7)),
            (diverged(), caught_up(4, true), on(Clean, 4, 4)),
            (on(Clean, 3, 3), caught_up(2, true), baseless(3)),
            (fresh(Clean, 0), Event::Reverted, baseless(0)),
            (on(Clean, 3, 3), Event::Reverted, baseless(3)),
            (diverged(), Event::Reverted, saved(baseless(3))),
            (on(Clean, 3, 3), Event::CopyLost, on(Owed, 3, 3)),
            (diverged(), Event::CopyLost, saved(on(Owed, 3, 3))),
            (fresh(Clean, 8), Event::StoreReplaced, fresh(Clean, 0)),
            (fresh(Owed, 8), Event::StoreReplaced, fresh(Owed, 0)),
            (saved(fresh(Diverged, 0)), Event::StoreReplaced, baseless(0)),
            (on(Clean, 3, 3), Event::StoreReplaced, baseless(0)),
            (on(Owed, 3, 3), Event::StoreReplaced, baseless(0)),
            (diverged(), Event::StoreReplaced, baseless(0)),
            (saved(fresh(Owed, 0)), Event::StoreReplaced, baseless(0)),
            (on(Owed, 3, 3), Event::Fenced(4), on(Owed, 4, 3)),
            (on(Clean, 5, 3), Event::Fenced(4), on(Clean, 5, 3)),
            (on(Clean, 3, 3), Event::Served, served(on(Owed, 3, 3))),
            (
                served(on(Owed, 3, 3)),
                pushed(4, false),
                served(on(Owed, 4, 4)),
            ),
            (served(on(Owed, 3, 3)), pushed(4, true), on(Clean, 4, 4)),
        ];
        for (before, event, after) in table {
            assert_eq!(
                before.clone().after(event.clone()),
                after,
                "{before:?} after {event:?}"
            );
        }
    }
}
