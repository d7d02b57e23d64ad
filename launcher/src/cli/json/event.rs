//! One line of the output of `events`.

use serde::Serialize;
use snapblk_cache::host::events::Recorded;
use snapblk_cache::model::event::EventCode;
use snapblk_cache::model::name::Name;

#[derive(Serialize)]
pub struct HostEvent {
    time: String,
    disk: Option<Name>,
    code: EventCode,
    /// It is text, so that nobody does arithmetic on it.
    cursor: String,
    message: String,
    snapshot: Option<Name>,
    generation: Option<u64>,
}

impl From<&Recorded> for HostEvent {
    fn from(recorded: &Recorded) -> Self {
        let event = &recorded.event;
        Self {
            time: recorded.time.clone(),
            disk: event.disk.clone(),
            code: event.code,
            cursor: recorded.cursor.to_string(),
            message: event.message.clone(),
            snapshot: event.snapshot.clone(),
            generation: event.generation,
        }
    }
}
