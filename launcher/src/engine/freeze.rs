//! Has guests hold their filesystems still while their disks are sealed.
//!
//! The engine knows nothing of VMs, so its caller supplies the way to reach a guest.

use serde::{Deserialize, Serialize};
use snapblk_cache::Result;
use snapblk_cache::model::id::RecordId;

use super::host::Host;

/// Asks the guest that has a disk to freeze, and does not wait. Returns `None` if there is no guest to ask.
pub type Freezer = fn(&Host, RecordId) -> Result<Option<Box<dyn FreezingGuest>>>;

/// A guest that has been asked to freeze. It thaws when this is dropped, or when our process dies.
pub trait FreezingGuest {
    fn wait_until_frozen(&mut self) -> Result<()>;

    /// Fails unless the guest has stayed frozen until now.
    fn thaw(&mut self) -> Result<()>;
}

/// What came of asking a guest to freeze.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Freeze {
    /// Why the disk was sealed without it. A snapshot is worth more than its freeze.
    pub skipped: Option<String>,
}

/// The guests of some disks, as far as they could be frozen.
pub struct FrozenGuests {
    /// One for each disk.
    guests: Vec<Guest>,
}

enum Guest {
    Absent,
    Asked(Box<dyn FreezingGuest>),
    Failed(String),
}

impl FrozenGuests {
    /// The caller holds the disks' edit locks, so no guest is suspended while it is frozen.
    pub fn freeze(host: &Host, freezer: Option<Freezer>, disks: &[RecordId]) -> Self {
        // All are asked before any is waited for, so that their timeouts do not add up.
        let mut guests = Vec::new();
        for &disk in disks {
            guests.push(match freezer.map(|ask| ask(host, disk)) {
                None | Some(Ok(None)) => Guest::Absent,
                Some(Ok(Some(guest))) => Guest::Asked(guest),
                Some(Err(error)) => Guest::Failed(error.message),
            });
        }
        for guest in &mut guests {
            if let Guest::Asked(asked) = guest
                && let Err(error) = asked.wait_until_frozen()
            {
                *guest = Guest::Failed(error.message);
            }
        }
        Self { guests }
    }

    /// Returns the outcome for each disk, which is `None` if no guest was asked.
    pub fn thaw(self) -> Vec<Option<Freeze>> {
        self.guests.into_iter().map(Guest::thaw).collect()
    }
}

impl Guest {
    fn thaw(self) -> Option<Freeze> {
        let skipped = match self {
            Self::Absent => return None,
            Self::Asked(mut guest) => guest.thaw().err().map(|error| error.message),
            Self::Failed(why) => Some(why),
        };
        Some(Freeze { skipped })
    }
}
