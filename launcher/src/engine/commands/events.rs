//! `events`: reads the history of this host's events.

use std::time::Duration;

use snapblk_cache::host::events::{Reader, Recorded};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::event::EventCode;
use snapblk_cache::model::name::Name;
use snapblk_cache::{Context, Result};

/// How often a reader that follows the history looks for more.
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Which events to read.
#[derive(Debug)]
pub struct Query {
    /// Only those of the disks that have had this name, if not all.
    pub disk: Option<Name>,
    /// Only those after this cursor, if not all.
    pub since: Option<u64>,
    /// Whether to wait for more.
    pub follows: bool,
}

impl Query {
    fn selects(&self, recorded: &Recorded) -> bool {
        let event = &recorded.event;
        self.disk.is_none() || event.disk == self.disk || event.code == EventCode::Missed
    }
}

/// Visits the events in order, for as long as `visit` returns true. This needs no catalog.
pub fn events(root: &Root, query: &Query, mut visit: impl FnMut(&Recorded) -> bool) -> Result<()> {
    let mut reader = Reader::new(root, query.since);
    loop {
        let next = reader
            .next_event()
            .context(|| format!("cannot read {}", root.events().display()))?;
        match next {
            Some(recorded) => {
                if query.selects(&recorded) && !visit(&recorded) {
                    return Ok(());
                }
            }
            None if query.follows => std::thread::sleep(POLL_PERIOD),
            None => return Ok(()),
        }
    }
}
