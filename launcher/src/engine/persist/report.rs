//! Records the events of a push: that it is overdue, and how it has ended.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use snapblk_cache::catalog::Entry;
use snapblk_cache::host::events;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::event::{Event, EventCode};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Result};

/// A push is overdue once it has run for its period, but no sooner and no later than these.
const MIN_OVERDUE_TIME: Duration = Duration::from_secs(5);
const MAX_OVERDUE_TIME: Duration = Duration::from_secs(20);

/// Runs a push that nobody watches, and says so if it takes long or fails. `period` is how often the disk is pushed.
pub fn watch<T>(
    root: &Root,
    disk: &Name,
    period: Option<Duration>,
    push: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let limit = period.unwrap_or(MAX_OVERDUE_TIME);
    let limit = limit.clamp(MIN_OVERDUE_TIME, MAX_OVERDUE_TIME);

    let result = std::thread::scope(|scope| {
        // Nothing is ever sent. The receiver wakes when the sender is dropped, after the push.
        let (_pushing, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                let message = format!("the push of \"{disk}\" has not ended after {limit:?}");
                tracing::warn!("{message}");
                events::record(root, EventCode::PushOverdue.about(disk, message));
            }
        });
        push()
    });
    note_failure(root, Some(disk), result)
}

/// Passes the result of a push on. A divergence is an event of its own.
pub fn note_failure<T>(root: &Root, disk: Option<&Name>, result: Result<T>) -> Result<T> {
    if let Err(error) = &result
        && error.code != Code::Diverged
    {
        let event = Event {
            disk: disk.cloned(),
            ..EventCode::PushFailed.of_host(&error.message)
        };
        events::record(root, event);
    }
    result
}

/// `disk` is `None` if what was pushed is a snapshot.
pub fn note_pushed(root: &Root, disk: Option<&Name>, pushed: &Entry) {
    let event = Event {
        disk: disk.cloned(),
        ..EventCode::Pushed.of_host(format!("pushed {pushed}"))
    };
    events::record(root, event.with_snapshot(&pushed.name, pushed.generation));
}

pub fn note_diverged(root: &Root, disk: &Name, saved: &Entry, message: &str) {
    let event = EventCode::Diverged.about(disk, message);
    events::record(root, event.with_snapshot(&saved.name, saved.generation));
}
