//! The limits that an operator can put on a disk.

use serde::{Deserialize, Serialize};

/// A disk's limits. Each is `None` if there is no such limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Requests of every kind, counted together.
    pub requests_per_second: Option<u64>,
    /// Bytes that are read and written, counted together.
    pub bytes_per_second: Option<u64>,
    /// The space that the overlay's data may take.
    pub max_overlay_bytes: Option<u64>,
    /// The data that the overlay and the disk's own layers may have together, wherever those are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<u64>,
}

impl Limits {
    /// These limits after `changes`, in which `None` leaves a limit as it is, and zero takes it away.
    #[must_use]
    pub fn changed_by(self, changes: Self) -> Self {
        let changed = |old, change: Option<u64>| change.or(old).filter(|&limit| limit > 0);
        Self {
            requests_per_second: changed(self.requests_per_second, changes.requests_per_second),
            bytes_per_second: changed(self.bytes_per_second, changes.bytes_per_second),
            max_overlay_bytes: changed(self.max_overlay_bytes, changes.max_overlay_bytes),
            max_bytes: changed(self.max_bytes, changes.max_bytes),
        }
    }

    /// The limits for a worker, which caps only the overlay. The disk's other own layers have `fixed_bytes`.
    ///
    /// `max_bytes` stays set only if it is the lower cap, so that the worker can say which one a write has met.
    #[must_use]
    pub fn for_overlay(self, fixed_bytes: u64) -> Self {
        let Some(max_bytes) = self.max_bytes else {
            return self;
        };
        let room_bytes = max_bytes.saturating_sub(fixed_bytes);
        if self.max_overlay_bytes.is_some_and(|cap| cap < room_bytes) {
            return Self {
                max_bytes: None,
                ..self
            };
        }
        Self {
            max_overlay_bytes: Some(room_bytes),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caps(max_overlay_bytes: Option<u64>, max_bytes: Option<u64>) -> Limits {
        Limits {
            max_overlay_bytes,
            max_bytes,
            ..Limits::default()
        }
    }

    #[test]
    fn an_overlay_gets_the_lower_of_its_own_cap_and_what_the_other_layers_leave() {
        let table = [
            (caps(Some(3), None), 9, caps(Some(3), None)),
            (caps(None, Some(10)), 4, caps(Some(6), Some(10))),
            (caps(None, Some(10)), 11, caps(Some(0), Some(10))),
            (caps(Some(3), Some(10)), 4, caps(Some(3), None)),
            (caps(Some(3), Some(10)), 8, caps(Some(2), Some(10))),
        ];
        for (limits, fixed_bytes, expected) in table {
            assert_eq!(limits.for_overlay(fixed_bytes), expected);
        }
    }
}
