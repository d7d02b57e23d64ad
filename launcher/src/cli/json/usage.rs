//! The result of `du`.

use serde::Serialize;
use snapblk_cache::space::usage;

use super::record::Record;

#[derive(Serialize)]
pub struct Usage {
    entries: Vec<EntryUsage>,
    #[serde(flatten)]
    together: Space,
}

impl From<&usage::Usage> for Usage {
    fn from(usage: &usage::Usage) -> Self {
        let of_entry = |(entry, space): &(_, usage::Space)| EntryUsage {
            record: Record::from(entry),
            space: Space::from(*space),
        };
        Self {
            entries: usage.entries.iter().map(of_entry).collect(),
            together: Space::from(usage.together),
        }
    }
}

#[derive(Serialize)]
struct EntryUsage {
    #[serde(flatten)]
    record: Record,
    #[serde(flatten)]
    space: Space,
}

#[derive(Serialize)]
struct Space {
    total_bytes: u64,
    exclusive_bytes: u64,
    shared_bytes: u64,
}

impl From<usage::Space> for Space {
    fn from(space: usage::Space) -> Self {
        Self {
            total_bytes: space.total_bytes,
            exclusive_bytes: space.exclusive_bytes,
            shared_bytes: space.shared_bytes(),
        }
    }
}
