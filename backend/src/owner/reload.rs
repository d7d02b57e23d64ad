//! The reload protocol, as a state machine without I/O.
//!
//! A command such as `snapshot` records a stack with a new overlay on top, and asks for a reload:
//!
//! ```text
//! command             owner                         device
//!    │─── reload ──────▶│ reads the record            │
//!    │                  │────────── load n ──────────▶│ swaps stacks between two requests
//!    │                  │◀───────── loaded n ─────────│ syncs the overlays below the top one
//!    │◀── answer ───────│ seals those overlays        │
//!    │                  │──────── load n + 1 ────────▶│ reads them as sealed layers
//! ```
//!
//! A seal would lose any write that came after it. So an overlay is sealed in only two cases: there is
//! no device, or the device has confirmed the latest load of the very stack that the owner has now.

use std::time::{Duration, Instant};

use snapblk_cache::Result;

use crate::backoff::Backoff;
use crate::disk::driver::Loaded;

const FIRST_SEAL_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_SEAL_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Something that has happened to the owner.
#[derive(Debug)]
pub enum Event {
    /// The disk's record may have changed.
    ReloadRequested,
    /// The result of [`Action::ReadRecord`]. After an error, the owner still has the old stack.
    RecordRead(Result<()>),
    /// The owner has read the record of its own accord, just before it starts a device.
    CaughtUp,
    /// A new device needs its first load.
    DeviceStarted,
    /// The device can no longer touch the disk.
    DeviceStopped,
    /// The device has answered a load.
    Loaded(Loaded),
    /// The overlays below the top one should be sealed, although the record has not changed.
    SealRequested,
    /// Time has passed, so a seal that failed may be due again.
    Tick,
    /// The result of either kind of seal: whether there was any overlay to seal.
    Sealed(Result<bool>),
}

/// Something that the owner must do.
#[derive(Debug)]
pub enum Action {
    /// Open the stack that the record names, and report [`Event::RecordRead`].
    ReadRecord,
    /// Send the device the stack, in a load with this number.
    SendLoad(u64),
    /// Seal the overlays below the top one, which the device has synced. Report [`Event::Sealed`].
    Seal,
    /// Sync the overlays below the top one, and seal them. Report [`Event::Sealed`].
    SyncAndSeal,
    /// Answer every command that waits for a reload.
    Answer(Result<()>),
}

#[derive(Debug)]
pub struct ReloadProtocol {
    has_device: bool,
    last_load: u64,
    /// The one load whose confirmation proves that nobody writes below the top of the owner's stack.
    awaited_load: Option<u64>,
    is_stale: bool,
    seal_retry: Backoff,
}

impl ReloadProtocol {
    /// For an owner that has just read the record, and has no device.
    pub fn new() -> Self {
        Self {
            has_device: false,
            last_load: 0,
            awaited_load: None,
            is_stale: false,
            seal_retry: Backoff::new(FIRST_SEAL_RETRY_DELAY, LONGEST_SEAL_RETRY_DELAY),
        }
    }

    /// Whether the last reload failed, so that the record may name another stack than the owner's.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Whether a confirmation of this load would lead to a seal.
    pub fn awaits(&self, load_number: u64) -> bool {
        self.awaited_load == Some(load_number)
    }

    /// When the next [`Event::Tick`] is needed.
    pub fn deadline(&self) -> Option<Instant> {
        self.seal_retry.due()
    }

    /// Schedules another try of a seal that has failed.
    pub fn postpone_seal(&mut self, now: Instant) {
        self.seal_retry.schedule(now);
    }

    /// Takes an event, and returns what to do about it, in order.
    pub fn step(&mut self, event: Event, now: Instant) -> Vec<Action> {
        match event {
            Event::ReloadRequested => vec![Action::ReadRecord],
            Event::RecordRead(Ok(())) => {
                self.note_new_stack();
                vec![self.begin_seal()]
            }
            Event::RecordRead(Err(error)) => {
                // The owner's stack is unchanged, so the awaited load still describes it.
                self.is_stale = true;
                vec![Action::Answer(Err(error))]
            }
            Event::CaughtUp => {
                self.note_new_stack();
                Vec::new()
            }
            Event::DeviceStarted => {
                self.has_device = true;
                vec![self.begin_load()]
            }
            Event::DeviceStopped => {
                self.has_device = false;
                self.awaited_load = None;
                Vec::new()
            }
            Event::Loaded(loaded) => self.finish_load(loaded, now),
            Event::SealRequested => vec![self.begin_seal()],
            Event::Tick if self.seal_retry.is_due(now) => {
                self.seal_retry.cancel();
                vec![self.begin_seal()]
            }
            Event::Tick => Vec::new(),
            Event::Sealed(result) => self.finish_seal(result, now),
        }
    }

    fn note_new_stack(&mut self) {
        self.is_stale = false;
        // A device that confirms an earlier load still writes to an overlay that may now lie below the top.
        self.awaited_load = None;
    }

    fn begin_seal(&mut self) -> Action {
        if self.has_device {
            self.begin_load()
        } else {
            Action::SyncAndSeal
        }
    }

    fn begin_load(&mut self) -> Action {
        self.last_load += 1;
        self.awaited_load = Some(self.last_load);
        Action::SendLoad(self.last_load)
    }

    fn finish_load(&mut self, loaded: Loaded, now: Instant) -> Vec<Action> {
        if !self.awaits(loaded.number) {
            return Vec::new();
        }
        self.awaited_load = None;

        match loaded.result {
            Ok(()) => vec![Action::Seal],
            Err(error) => {
                self.postpone_seal(now);
                vec![Action::Answer(Err(error))]
            }
        }
    }

    fn finish_seal(&mut self, result: Result<bool>, now: Instant) -> Vec<Action> {
        let sealed_any = match result {
            Ok(sealed_any) => sealed_any,
            Err(error) => {
                self.postpone_seal(now);
                return vec![Action::Answer(Err(error))];
            }
        };
        self.seal_retry.reset();

        let mut actions = vec![Action::Answer(Ok(()))];
        if sealed_any && self.has_device {
            // The device still has those layers open as overlays.
            actions.push(self.begin_load());
        }
        actions
    }
}

#[cfg(test)]
mod tests {
    use snapblk_cache::Code;

    use super::Event::*;
    use super::*;

    /// One row of a table: the second at which an event happens, and the actions that must follow.
    type Row = (u64, Event, &'static str);

    fn failure<T>() -> Result<T> {
        Err(Code::Failed.error("no"))
    }

    fn loaded(number: u64, result: Result<()>) -> Event {
        Event::Loaded(crate::disk::driver::Loaded { number, result })
    }

    fn describe(action: &Action) -> String {
        match action {
            Action::ReadRecord => "read record".into(),
            Action::SendLoad(number) => format!("load {number}"),
            Action::Seal => "seal".into(),
            Action::SyncAndSeal => "sync and seal".into(),
            Action::Answer(Ok(())) => "succeed".into(),
            Action::Answer(Err(_)) => "fail".into(),
        }
    }

    #[track_caller]
    fn check(rows: impl IntoIterator<Item = Row>) -> ReloadProtocol {
        let start = Instant::now();
        let mut protocol = ReloadProtocol::new();
        for (row, (second, event, expected)) in rows.into_iter().enumerate() {
            let actions = protocol.step(event, start + Duration::from_secs(second));
            let actions: Vec<_> = actions.iter().map(describe).collect();
            assert_eq!(actions.join(", "), expected, "row {row}");
        }
        protocol
    }

    #[test]
    fn with_a_device_the_seal_follows_the_confirmation() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, loaded(1, Ok(())), "seal"),
            (0, Sealed(Ok(false)), "succeed"),
            (0, ReloadRequested, "read record"),
            (0, RecordRead(Ok(())), "load 2"),
            (0, loaded(2, Ok(())), "seal"),
            (0, Sealed(Ok(true)), "succeed, load 3"),
            (0, loaded(3, Ok(())), "seal"),
            (0, Sealed(Ok(false)), "succeed"),
        ]);
    }

    #[test]
    fn without_a_device_the_owner_syncs_and_seals_at_once() {
        check([
            (0, ReloadRequested, "read record"),
            (0, RecordRead(Ok(())), "sync and seal"),
            (0, Sealed(Ok(true)), "succeed"),
        ]);
    }

    #[test]
    fn the_answer_to_an_earlier_load_is_ignored() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, RecordRead(Ok(())), "load 2"),
            (0, RecordRead(Ok(())), "load 3"),
            (0, loaded(1, Ok(())), ""),
            (0, loaded(2, failure()), ""),
            (0, loaded(3, Ok(())), "seal"),
            (0, loaded(3, Ok(())), ""),
        ]);
    }

    #[test]
    fn no_confirmation_counts_for_a_stack_that_was_read_after_its_load() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, CaughtUp, ""),
            (0, loaded(1, Ok(())), ""),
        ]);
    }

    #[test]
    fn a_new_device_must_confirm_again_what_a_dead_one_was_sent() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, DeviceStopped, ""),
            (0, loaded(1, Ok(())), ""),
            (0, DeviceStarted, "load 2"),
            (0, loaded(2, Ok(())), "seal"),
        ]);
    }

    #[test]
    fn the_owner_seals_by_itself_once_the_device_has_stopped() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, SealRequested, "load 2"),
            (0, DeviceStopped, ""),
            (0, SealRequested, "sync and seal"),
            (0, Sealed(Ok(true)), "succeed"),
        ]);
    }

    #[test]
    fn a_record_that_cannot_be_read_leaves_the_old_stack_in_force() {
        let mut protocol = check([
            (0, DeviceStarted, "load 1"),
            (0, RecordRead(failure()), "fail"),
            (0, loaded(1, Ok(())), "seal"),
            (0, Sealed(Ok(false)), "succeed"),
        ]);
        assert!(protocol.is_stale());

        protocol.step(CaughtUp, Instant::now());
        assert!(!protocol.is_stale());
    }

    #[test]
    fn a_failed_load_or_seal_is_tried_again_after_a_delay_that_doubles() {
        let protocol = check([
            (0, DeviceStarted, "load 1"),
            (0, loaded(1, failure()), "fail"),
            (0, Tick, ""),
            (1, Tick, "load 2"),
            (1, Tick, ""),
            (1, loaded(2, Ok(())), "seal"),
            (1, Sealed(failure()), "fail"),
            (2, Tick, ""),
            (2, DeviceStopped, ""),
            (3, Tick, "sync and seal"),
            (3, Sealed(Ok(true)), "succeed"),
            // A success starts the delays again from one second.
            (4, SealRequested, "sync and seal"),
            (4, Sealed(failure()), "fail"),
            (5, Tick, "sync and seal"),
            (5, Sealed(Ok(true)), "succeed"),
        ]);
        assert_eq!(protocol.deadline(), None);
    }
}
