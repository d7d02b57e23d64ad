//! Where a persistent disk stands with its store, as a state machine without I/O.
//!
//! A disk has a *base*: the contents that it was made with, caught up to, or last pushed as. It owes a push for as
//! long as it may hold anything else. Only a disk that is *at rest*, stopped and holding nothing but what was just
//! compared, can stop owing one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::id::RecordId;
use crate::model::name::Name;

/// A disk that follows the generations of its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Persistence {
    /// The store's URL.
    pub store: String,
    /// The last number that the name is known to have used there, or 0. The disk's next push takes the next.
    pub generation: u64,
    /// The generation's snapshot that is the disk's base. A disk that was made afresh has none.
    pub snapshot: Option<RecordId>,
    /// The fingerprint of the disk's record while it holds only its base. A disk without a base has none.
    pub fingerprint: Option<String>,
    /// Whether it owes a push.
    pub state: Standing,
    /// The name under which it has been pushed since it left its base, if another host has taken its own.
    pub saved_as: Option<Name>,
    /// What its pushes do.
    #[serde(flatten)]
    pub policy: Policy,
}

/// Whether a persistent disk owes a push.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It holds only its base, and nobody serves it.
    Clean,
    /// It is served, or may have writes that were not pushed.
    Owed,
    /// The store has all of it under another name, since another host wrote the disk's own.
    Diverged,
}

/// A generation of the disk's own name, as its base.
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
    /// It is about to be served, resized or given a VM.
    MayChange,
    /// It was found to hold only its base, so nothing was pushed.
    FoundUnchanged { is_at_rest: bool },
    /// It has been pushed as a generation of its own name.
    Pushed {
        base: BaseGeneration,
        is_at_rest: bool,
    },
    /// It has been pushed under another name, since its own has moved on.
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
}

impl Persistence {
    /// That of a new disk, which owes nothing until it is written. If it was not resumed from a `snapshot`, its
    /// base is whatever it was made of.
    pub fn new(
        store: String,
        policy: Policy,
        generation: u64,
        snapshot: Option<RecordId>,
        fingerprint: String,
    ) -> Self {
        let fingerprint = Some(fingerprint);
        Self {
            store,
            generation,
            snapshot,
            fingerprint,
            state: Standing::Clean,
            saved_as: None,
            policy,
        }
    }

    /// Where the disk stands after an event.
    #[must_use]
    pub fn after(self, event: Event) -> Self {
        match event {
            Event::MayChange | Event::CopyLost => self.owing(),
            Event::FoundUnchanged { is_at_rest } => self.settled(Standing::Clean, is_at_rest),
            // A number that the disk has already passed would let its next push take a removed one.
            Event::Pushed { base, is_at_rest } => {
                let generation = base.generation.max(self.generation);
                self.based_on(BaseGeneration { generation, ..base })
                    .settled(Standing::Clean, is_at_rest)
            }
            // It keeps the base that it left, so that it is never taken for a stale copy and caught up.
            Event::Saved { name, is_at_rest } => Self {
                saved_as: Some(name),
                ..self
            }
            .settled(Standing::Diverged, is_at_rest),
            Event::CaughtUp { base, is_at_rest } if base.generation >= self.generation => {
                self.based_on(base).settled(Standing::Clean, is_at_rest)
            }
            // Going back is a change like any other, and the next start must not undo it.
            Event::CaughtUp { .. } | Event::Reverted => self.without_base().owing(),
            // What a disk was made of afresh is still its base, whichever store it has.
            Event::StoreReplaced if self.snapshot.is_none() && self.state != Standing::Diverged => {
                Self {
                    generation: 0,
                    ..self
                }
            }
            Event::StoreReplaced => Self {
                generation: 0,
                saved_as: None,
                ..self.without_base()
            }
            .owing(),
        }
    }

    /// Whether a disk whose record has this fingerprint, and whose overlay is empty, holds only its base.
    pub fn is_base(&self, fingerprint: &str) -> bool {
        self.fingerprint.as_deref() == Some(fingerprint)
    }

    fn based_on(
        self,
        BaseGeneration {
            generation,
            snapshot,
            fingerprint,
        }: BaseGeneration,
    ) -> Self {
        Self {
            generation,
            snapshot: Some(snapshot),
            fingerprint: Some(fingerprint),
            saved_as: None,
            ..self
        }
    }

    fn without_base(self) -> Self {
        Self {
            snapshot: None,
            fingerprint: None,
            ..self
        }
    }

    fn owing(self) -> Self {
        Self {
            state: Standing::Owed,
            ..self
        }
    }

    fn settled(self, state: Standing, is_at_rest: bool) -> Self {
        if is_at_rest {
            Self { state, ..self }
        } else {
            self.owing()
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
}

impl Policy {
    /// This policy, with `other` for what it leaves open.
    pub fn or(self, other: Self) -> Self {
        Self {
            keep: self.keep.or(other.keep),
            every_ms: self.every_ms.or(other.every_ms),
            ttl_ms: self.ttl_ms.or(other.ttl_ms),
        }
    }

    /// How often to push while a VM runs.
    pub fn period(self) -> Option<Duration> {
        self.every_ms.map(Duration::from_millis)
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{Clean, Diverged, Owed};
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
    fn on(state: Standing, generation: u64, based_on: u64) -> Persistence {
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

    fn fresh(state: Standing, generation: u64) -> Persistence {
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
