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
//!
//! To snapshot several disks at one instant, a command first *pauses* the writes of each:
//!
//! ```text
//! command             owner                         device
//!    │─── pause ───────▶│───── load n: wait ─────────▶│ parks every write from now on
//!    │◀── paused ───────│◀───────── loaded n ─────────│
//!    │ once every disk is paused, records the stacks  │
//!    │─── reload ──────▶│── load n + 1: once swapped ▶│ swaps, and runs the parked writes
//! ```
//!
//! The rest is as above. So no disk takes a write into its new overlay until all have stopped writing
//! their old ones. The owner keeps one rule: if a write may have completed in the old overlay after
//! "paused", the command is told that it has failed.

use std::time::{Duration, Instant};

use snapblk_cache::{Code, Error, Result};

use super::control::MAX_PAUSE;
use crate::backoff::Backoff;
use crate::disk::driver::{Loaded, Writes};

const FIRST_SEAL_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_SEAL_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Something that has happened to the owner.
#[derive(Debug)]
pub enum Event {
    /// The disk's record may have changed.
    ReloadRequested,
    /// A command wants writes to wait.
    PauseRequested,
    /// That command has recorded a new stack, in which writes are to go on.
    SwapRequested,
    /// That command has gone.
    PauseAbandoned,
    /// The result of [`Action::ReadRecord`]. After an error, the owner still has the old stack.
    RecordRead(Result<()>),
    /// The owner has read the record of its own accord, just before it starts a device.
    CaughtUp,
    /// The device that is about to start is a worker of the first release.
    DeviceCannotPause,
    /// A new device needs its first load.
    DeviceStarted,
    /// The device can no longer touch the disk.
    DeviceStopped,
    /// The device has answered a load.
    Loaded(Loaded),
    /// The overlays below the top one should be sealed, although the record has not changed.
    SealRequested,
    /// Time has passed, so a seal that failed may be due again, or a pause may have lasted too long.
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
    SendLoad(u64, Writes),
    /// Seal the overlays below the top one, which the device has synced. Report [`Event::Sealed`].
    Seal,
    /// Sync the overlays below the top one, and seal them. Report [`Event::Sealed`].
    SyncAndSeal,
    /// Answer every command that waits for a reload.
    Answer(Result<()>),
    /// Tell the command which has asked for a pause that writes now wait.
    ConfirmPause,
    /// Tell that command that they go on, and end its connection.
    FailPause(Error),
}

/// How far a pause of the guest's writes has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    Off,
    /// The device has yet to say that writes wait.
    Requested {
        until: Instant,
    },
    /// The command has been told that they do.
    Confirmed {
        until: Instant,
    },
    /// The device has been sent the new stack. It may still have the old one, if it has refused that.
    Swapping,
}

impl Pause {
    /// When the command has had its time, if it has yet to ask for the swap.
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Requested { until } | Self::Confirmed { until } => Some(until),
            Self::Off | Self::Swapping => None,
        }
    }

    /// What every load must say meanwhile, so that a new device learns of it too.
    fn writes(self) -> Writes {
        match self {
            Self::Off => Writes::Proceed,
            Self::Requested { .. } | Self::Confirmed { .. } => Writes::Wait,
            Self::Swapping => Writes::ProceedOnceSwapped,
        }
    }
}

#[derive(Debug)]
pub struct ReloadProtocol {
    has_device: bool,
    device_can_pause: bool,
    pause: Pause,
    last_load: u64,
    /// The one load whose answer counts. Unless it pauses writes, its confirmation proves that nobody
    /// writes below the top of the owner's stack.
    awaited_load: Option<u64>,
    is_stale: bool,
    seal_retry: Backoff,
}

impl ReloadProtocol {
    /// For an owner that has just read the record, and has no device.
    pub fn new() -> Self {
        Self {
            has_device: false,
            device_can_pause: true,
            pause: Pause::Off,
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
        self.awaited_load == Some(load_number) && self.pause.writes() != Writes::Wait
    }

    pub fn has_device(&self) -> bool {
        self.has_device
    }

    /// Whether the device, if there is one, would obey a pause.
    pub fn can_pause(&self) -> bool {
        self.device_can_pause
    }

    /// When the next [`Event::Tick`] is needed.
    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [self.seal_retry.due(), self.pause.deadline()];
        deadlines.into_iter().flatten().min()
    }

    #[cfg(test)]
    pub fn has_seal_to_retry(&self) -> bool {
        self.seal_retry.due().is_some()
    }

    /// Schedules another try of a seal that has failed.
    pub fn postpone_seal(&mut self, now: Instant) {
        self.seal_retry.schedule(now);
    }

    /// Takes an event, and returns what to do about it, in order.
    pub fn step(&mut self, event: Event, now: Instant) -> Vec<Action> {
        match event {
            Event::ReloadRequested => vec![Action::ReadRecord],
            Event::PauseRequested => self.begin_pause(now),
            Event::SwapRequested => self.begin_swap(),
            Event::PauseAbandoned => self.end_pause(),
            Event::RecordRead(Ok(())) => {
                self.note_new_stack();
                vec![self.begin_seal()]
            }
            Event::RecordRead(Err(error)) => {
                // The owner's stack is unchanged, so the awaited load still describes it.
                self.is_stale = true;
                self.fail_reload(error)
            }
            Event::CaughtUp => {
                self.note_new_stack();
                Vec::new()
            }
            Event::DeviceCannotPause => {
                self.device_can_pause = false;
                self.fail_pause(cannot_pause())
            }
            Event::DeviceStarted => {
                self.has_device = true;
                vec![self.begin_load()]
            }
            Event::DeviceStopped => self.forget_device(),
            Event::Loaded(loaded) => self.finish_load(loaded, now),
            Event::SealRequested => vec![self.begin_seal()],
            Event::Tick if self.pause.deadline().is_some_and(|until| until <= now) => {
                self.fail_pause(pause_too_long())
            }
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

    fn forget_device(&mut self) -> Vec<Action> {
        self.has_device = false;
        self.device_can_pause = true;
        self.awaited_load = None;
        if self.pause == Pause::Swapping {
            // The next device starts on the new stack.
            self.pause = Pause::Off;
        }
        self.confirm_pause()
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
        Action::SendLoad(self.last_load, self.pause.writes())
    }

    fn finish_load(&mut self, loaded: Loaded, now: Instant) -> Vec<Action> {
        if self.awaited_load != Some(loaded.number) {
            return Vec::new();
        }
        self.awaited_load = None;

        let writes_wait = self.pause.writes() == Writes::Wait;
        match loaded.result {
            // The device has neither swapped nor synced. Any seal follows the load that ends the pause.
            Ok(()) if writes_wait => self.confirm_pause(),
            Err(error) if writes_wait => self.fail_pause(error),
            Ok(()) => {
                self.pause = Pause::Off;
                vec![Action::Seal]
            }
            Err(error) => {
                self.postpone_seal(now);
                self.fail_reload(error)
            }
        }
    }

    fn fail_reload(&mut self, error: Error) -> Vec<Action> {
        let mut actions = vec![Action::Answer(Err(error))];
        if self.pause == Pause::Swapping {
            actions.extend(self.end_pause());
        }
        actions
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

/// The pause of writes.
impl ReloadProtocol {
    fn begin_pause(&mut self, now: Instant) -> Vec<Action> {
        if !self.device_can_pause {
            return vec![Action::FailPause(cannot_pause())];
        }

        self.pause = Pause::Requested {
            until: now + MAX_PAUSE,
        };
        if self.has_device {
            vec![self.begin_load()]
        } else {
            self.confirm_pause()
        }
    }

    /// Call this when no device can write.
    fn confirm_pause(&mut self) -> Vec<Action> {
        let Pause::Requested { until } = self.pause else {
            return Vec::new();
        };
        self.pause = Pause::Confirmed { until };
        vec![Action::ConfirmPause]
    }

    fn begin_swap(&mut self) -> Vec<Action> {
        if !matches!(self.pause, Pause::Confirmed { .. }) {
            let error = Code::Failed.error("the swap was asked for before writes were paused");
            let mut actions = vec![Action::Answer(Err(error))];
            actions.extend(self.end_pause());
            return actions;
        }

        self.pause = if self.has_device {
            Pause::Swapping
        } else {
            Pause::Off
        };
        vec![Action::ReadRecord]
    }

    /// Ends a pause whose command has yet to ask for the swap, if there is one.
    fn fail_pause(&mut self, error: Error) -> Vec<Action> {
        if self.pause.writes() != Writes::Wait {
            return Vec::new();
        }
        let mut actions = vec![Action::FailPause(error)];
        actions.extend(self.end_pause());
        actions
    }

    /// Lets writes go on. This reads no record, since a command that hangs may hold the catalog's lock.
    fn end_pause(&mut self) -> Vec<Action> {
        self.pause = Pause::Off;
        if self.has_device {
            vec![self.begin_load()]
        } else {
            Vec::new()
        }
    }
}

fn cannot_pause() -> Error {
    Code::Busy.error("its worker is of the first release, and cannot pause writes; replace it")
}

fn pause_too_long() -> Error {
    Code::Busy.error(format!(
        "its writes were let go on after {MAX_PAUSE:?}, before every disk was ready; try again when \
         the host is less busy"
    ))
}

#[cfg(test)]
mod tests {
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
            Action::SendLoad(number, Writes::Proceed) => format!("load {number}"),
            Action::SendLoad(number, Writes::Wait) => format!("pause {number}"),
            Action::SendLoad(number, Writes::ProceedOnceSwapped) => format!("swap {number}"),
            Action::ConfirmPause => "paused".into(),
            Action::FailPause(_) => "fail pause".into(),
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

    /// Checks rows that follow the confirmation of a pause, whose load is number 2.
    #[track_caller]
    fn check_once_paused(rows: impl IntoIterator<Item = Row>) -> ReloadProtocol {
        let pause = [
            (0, DeviceStarted, "load 1"),
            (0, PauseRequested, "pause 2"),
            (0, loaded(1, Ok(())), ""),
            (0, loaded(2, Ok(())), "paused"),
        ];
        check(pause.into_iter().chain(rows))
    }

    #[test]
    fn a_pause_ends_with_the_swap_however_long_the_sync_after_that_takes() {
        let protocol = check_once_paused([
            (9, Tick, ""),
            (9, SwapRequested, "read record"),
            (9, RecordRead(Ok(())), "swap 3"),
            (60, Tick, ""),
            (60, loaded(3, Ok(())), "seal"),
            (60, Sealed(Ok(true)), "succeed, load 4"),
        ]);
        assert_eq!(protocol.deadline(), None);
    }

    #[test]
    fn writes_go_on_if_the_command_dies_or_hangs() {
        check_once_paused([(0, PauseAbandoned, "load 3")]);
        assert!(check_once_paused([]).deadline().is_some());
        check_once_paused([
            (10, Tick, "fail pause, load 3"),
            (10, SwapRequested, "fail, load 4"),
        ]);
    }

    #[test]
    fn writes_go_on_after_a_failed_swap_but_only_once_the_command_has_failed() {
        check_once_paused([
            (0, SwapRequested, "read record"),
            (0, RecordRead(failure()), "fail, load 3"),
        ]);
        check_once_paused([
            (0, SwapRequested, "read record"),
            (0, RecordRead(Ok(())), "swap 3"),
            (0, SealRequested, "swap 4"),
            (0, loaded(3, failure()), ""),
            (0, loaded(4, failure()), "fail, load 5"),
        ]);
    }

    #[test]
    fn a_device_that_is_replaced_during_a_pause_starts_paused() {
        check_once_paused([
            (0, DeviceStopped, ""),
            (0, DeviceStarted, "pause 3"),
            (0, loaded(3, Ok(())), ""),
            (0, SwapRequested, "read record"),
            (0, RecordRead(Ok(())), "swap 4"),
            (0, DeviceStopped, ""),
            (0, DeviceStarted, "load 5"),
            (0, loaded(5, Ok(())), "seal"),
        ]);
    }

    #[test]
    fn without_a_device_a_pause_is_in_force_at_once() {
        check([
            (0, DeviceStarted, "load 1"),
            (0, PauseRequested, "pause 2"),
            (0, DeviceStopped, "paused"),
            (0, PauseAbandoned, ""),
            (0, PauseRequested, "paused"),
            (0, SwapRequested, "read record"),
            (0, RecordRead(Ok(())), "sync and seal"),
            (0, Sealed(Ok(true)), "succeed"),
            (0, DeviceStarted, "load 3"),
        ]);
    }

    #[test]
    fn no_reload_ends_a_pause_and_no_seal_follows_one() {
        check_once_paused([
            (0, ReloadRequested, "read record"),
            (0, RecordRead(Ok(())), "pause 3"),
            (0, loaded(3, Ok(())), ""),
            (0, PauseAbandoned, "load 4"),
            (0, loaded(4, Ok(())), "seal"),
        ]);
    }

    #[test]
    fn a_device_that_cannot_pause_fails_the_command() {
        check_once_paused([
            (0, DeviceStopped, ""),
            (0, DeviceCannotPause, "fail pause"),
            (0, DeviceStarted, "load 3"),
            (0, PauseRequested, "fail pause"),
            (0, DeviceStopped, ""),
            (0, DeviceStarted, "load 4"),
            (0, PauseRequested, "pause 5"),
        ]);
    }
}
