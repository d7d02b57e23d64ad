//! When a lease may be used, and when it may be taken over, as state machines without I/O.
//!
//! A name's lease is a chain of create-only objects, numbered by *epoch*. The highest one says who holds the lease, or
//! that nobody does. So of all who try to follow one epoch, exactly one succeeds.
//!
//! A holder is a *member* of its host's *heartbeat*, which writes numbered *beats* that list its members. A member that
//! misses one beat is never listed again.
//!
//! Two rules keep two holders apart, and neither compares two clocks:
//!
//! - A [`Watch`] lets a host take over only after a look that began a whole length after the first had ended, and that
//!   shows no renewal.
//! - A [`Tenure`] lasts for less than a length, from before the write that began or renewed it. A beat renews it only if
//!   that was written before the tenure ran out, and so would show in the watcher's last look.
//!
//! A holder whose tenure has run out must therefore write the next epoch, as any other taker must.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::id::{HeartbeatId, HolderId, RecordId};
use crate::{Code, Result};

const MIN_LENGTH: Duration = Duration::from_secs(1);
const MAX_LENGTH: Duration = Duration::from_secs(60 * 60);

/// A time on one host's own clock, which counts from its boot and goes on while it is suspended.
pub type Uptime = Duration;

/// How long a lease outlasts its last renewal. It is stored in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Length(u64);

impl Length {
    /// Refuses a time that is too short to renew in, or too long to wait for.
    pub fn new(time: Duration) -> Result<Self> {
        match u64::try_from(time.as_millis()) {
            Ok(milliseconds) if (MIN_LENGTH..=MAX_LENGTH).contains(&time) => Ok(Self(milliseconds)),
            _ => Err(Code::Usage.error("a lease lasts from 1s to 1h")),
        }
    }

    /// The length in milliseconds.
    pub fn milliseconds(self) -> u64 {
        self.0
    }

    /// How long another host must see no renewal.
    pub fn whole(self) -> Duration {
        Duration::from_millis(self.0)
    }

    /// How long its holder may begin writes. The rest covers clocks whose rates differ, and lets writes end.
    fn usable(self) -> Duration {
        self.whole() * 9 / 10
    }

    /// How often it is renewed. Two renewals in a row can fail without holding up a write.
    pub fn renewal_period(self) -> Duration {
        self.whole() / 4
    }
}

impl TryFrom<u64> for Length {
    type Error = crate::Error;

    fn try_from(milliseconds: u64) -> Result<Self> {
        Self::new(Duration::from_millis(milliseconds))
    }
}

/// One server's place in a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The heartbeat.
    pub heartbeat: HeartbeatId,
    /// The number by which its beats list the server.
    pub number: u64,
}

/// The process that holds a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// Its own ID.
    pub id: HolderId,
    /// The name of its host, for people.
    pub host: String,
    /// The path of its root, for people.
    pub root: String,
    /// Tells that root from every other, even from a copy of it, and from itself before a reboot.
    pub place: String,
    /// The persistent disk that it serves or pushes. There is none for the push of anything else, and for a taker that
    /// has yet to fence the name.
    pub disk: Option<RecordId>,
    /// The length of this lease.
    #[serde(rename = "length_ms")]
    pub length: Length,
    /// What renews it. A command that needs the lease only for a moment has no heartbeat.
    pub member: Option<Member>,
}

impl Holder {
    /// Whether both are for the very same disk. Its locks then keep them apart.
    pub fn has_same_disk(&self, other: &Self) -> bool {
        self.disk.is_some() && self.disk == other.disk && self.place == other.place
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Both come from a store.
        write!(f, "host {:?} (root {:?})", self.host, self.root)
    }
}

/// What one look at a lease has shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    /// The highest epoch, or 0 if nobody has ever held the lease.
    pub epoch: u64,
    /// Its holder, unless it has been released.
    pub holder: Option<Holder>,
    /// The newest beat of that holder's heartbeat, if the store has any.
    pub beat: Option<SeenBeat>,
}

/// A beat, as far as it concerns one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeenBeat {
    /// Its number.
    pub number: u64,
    /// Whether the lease's holder is among its members.
    pub lists_holder: bool,
}

/// What a watcher may conclude.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Nobody holds the lease, or its holder can no longer be writing.
    Free,
    /// Its holder is alive.
    Renewed,
    /// A look that begins at this time will tell.
    WaitUntil(Uptime),
}

/// One host's wait for a lease that another may hold.
#[derive(Clone, Debug)]
pub struct Watch {
    first: Sighting,
    /// When the look that showed it had ended.
    since: Uptime,
}

impl Watch {
    /// Starts from a look that has ended by `now`.
    pub fn new(first: Sighting, now: Uptime) -> Self {
        Self { first, since: now }
    }

    /// Takes a look that began at `began`, and has ended by `now`.
    pub fn judge(&mut self, seen: &Sighting, began: Uptime, now: Uptime) -> Verdict {
        let Some(holder) = &seen.holder else {
            return Verdict::Free;
        };
        if self.shows_renewal(seen, holder) {
            return Verdict::Renewed;
        }
        if self.may_hide_renewal(seen) {
            *self = Self::new(seen.clone(), now);
        }

        let end = self.since + holder.length.whole();
        if began >= end {
            Verdict::Free
        } else {
            Verdict::WaitUntil(end)
        }
    }

    fn shows_renewal(&self, seen: &Sighting, holder: &Holder) -> bool {
        if seen.epoch != self.first.epoch {
            // A mere command will soon release it.
            return holder.member.is_some();
        }
        let first_number = self.first.beat.map(|beat| beat.number);
        seen.beat
            .is_some_and(|beat| beat.lists_holder && Some(beat.number) > first_number)
    }

    /// Whether the lease may have been renewed between the two looks, although neither shows that.
    fn may_hide_renewal(&self, seen: &Sighting) -> bool {
        let had_left = self.first.beat.is_some_and(|beat| !beat.lists_holder);
        seen.epoch != self.first.epoch || (seen.beat != self.first.beat && !had_left)
    }
}

/// A beat that the store has taken, as one of its members saw it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Renewal {
    /// The member.
    pub member: Member,
    /// A time before the beat was sent.
    pub began: Uptime,
    /// A time after it was written.
    pub ended: Uptime,
    /// Whether a host has left word that it has taken this member's lease without waiting.
    pub is_contested: bool,
}

/// The time in which a holder may begin writes.
#[derive(Clone, Copy, Debug)]
pub struct Tenure {
    length: Length,
    member: Option<Member>,
    deadline: Uptime,
}

impl Tenure {
    /// For a holder that has written an epoch. `began` is a time before it sent that.
    pub fn new(holder: &Holder, began: Uptime) -> Self {
        Self {
            length: holder.length,
            member: holder.member,
            deadline: began + holder.length.usable(),
        }
    }

    /// The time from which on no write may begin.
    pub fn deadline(self) -> Uptime {
        self.deadline
    }

    /// Moves the deadline. Returns false if the holder must write a new epoch instead.
    #[must_use]
    pub fn renew(&mut self, renewal: Renewal) -> bool {
        let is_in_time = renewal.ended < self.deadline;
        if !is_in_time || renewal.is_contested || Some(renewal.member) != self.member {
            return false;
        }
        self.deadline = self.deadline.max(renewal.began + self.length.usable());
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Uptime {
        Duration::from_secs(seconds)
    }

    fn member(number: u64) -> Member {
        Member {
            heartbeat: HeartbeatId::from_bytes([1; 16]),
            number,
        }
    }

    fn holder(member: Option<Member>) -> Holder {
        Holder {
            id: HolderId::from_bytes([2; 16]),
            host: "host".into(),
            root: "/root".into(),
            place: "place".into(),
            disk: None,
            length: Length::new(at(10)).unwrap(),
            member,
        }
    }

    fn seen(epoch: u64, beat: Option<(u64, bool)>) -> Sighting {
        Sighting {
            epoch,
            holder: Some(holder(Some(member(1)))),
            beat: beat.map(|(number, lists_holder)| SeenBeat {
                number,
                lists_holder,
            }),
        }
    }

    #[test]
    fn a_watcher_takes_over_only_after_a_whole_length_in_which_no_renewal_can_hide() {
        use Verdict::{Free, Renewed, WaitUntil};
        let listed = |number| seen(1, Some((number, true)));
        let left = |number| seen(1, Some((number, false)));
        let of_command = Sighting {
            holder: Some(holder(None)),
            ..seen(2, None)
        };
        // The first look ends at 100. The second begins at the given time, and takes five seconds.
        let table = [
            (listed(5), 101, Sighting::default(), Free),
            (listed(5), 109, listed(5), WaitUntil(at(110))),
            (listed(5), 110, listed(5), Free),
            (listed(5), 110, listed(6), Renewed),
            (listed(5), 110, seen(2, None), Renewed),
            (listed(5), 110, of_command, WaitUntil(at(125))),
            (listed(5), 110, left(7), WaitUntil(at(125))),
            (listed(5), 110, seen(1, None), WaitUntil(at(125))),
            (left(5), 110, left(9), Free),
            (seen(1, None), 110, seen(1, None), Free),
            (seen(1, None), 110, listed(1), Renewed),
        ];
        for (first, began, second, expected) in table {
            let mut watch = Watch::new(first.clone(), at(100));
            let verdict = watch.judge(&second, at(began), at(began + 5));
            assert_eq!(verdict, expected, "{first:?}, then {second:?}");
        }
    }

    #[test]
    fn only_a_beat_of_its_own_member_that_ends_in_time_renews_a_tenure() {
        let renewal = |number, ended, is_contested| Renewal {
            member: member(number),
            began: at(103),
            ended: at(ended),
            is_contested,
        };
        let table = [
            (renewal(1, 108, false), 112),
            (renewal(1, 109, false), 109),
            (renewal(2, 104, false), 109),
            (renewal(1, 104, true), 109),
        ];
        for (renewal, deadline) in table {
            let mut tenure = Tenure::new(&holder(Some(member(1))), at(100));
            assert_eq!(tenure.renew(renewal), deadline > 109);
            assert_eq!(tenure.deadline(), at(deadline));
        }
    }

    #[test]
    fn a_length_from_a_store_is_within_the_bounds_too() {
        assert_eq!(serde_json::from_str::<Length>("1500").unwrap().0, 1500);
        for text in ["0", "999", "3600001", "18446744073709551615"] {
            assert!(serde_json::from_str::<Length>(text).is_err(), "{text}");
        }
    }
}
