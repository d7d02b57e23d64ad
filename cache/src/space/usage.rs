//! Adds up the space that names use, alone and together. A root and a store count in the same way.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::catalog::Entry;

/// The space that one name uses, or several together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// All that they need. What several of them need counts once.
    pub total_bytes: u64,
    /// The part that nothing else needs, and that removing them would free.
    pub exclusive_bytes: u64,
}

impl Space {
    /// The part that something else needs too.
    pub fn shared_bytes(self) -> u64 {
        self.total_bytes - self.exclusive_bytes
    }

    fn add(&mut self, bytes: u64, is_exclusive: bool) {
        self.total_bytes = self.total_bytes.saturating_add(bytes);
        if is_exclusive {
            self.exclusive_bytes = self.exclusive_bytes.saturating_add(bytes);
        }
    }
}

/// The space of the selected names.
#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    /// Each of them, in the order in which they were counted.
    pub entries: Vec<(Entry, Space)>,
    /// All of them together.
    pub together: Space,
}

/// Counts who needs each *piece*, which is a layer in a root and an object in a store.
pub struct Tally<K> {
    pieces: HashMap<K, Piece>,
    selected: Vec<(Entry, Vec<K>)>,
}

#[derive(Default)]
struct Piece {
    bytes: u64,
    selected_users: usize,
    has_other_users: bool,
}

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self {
            pieces: HashMap::new(),
            selected: Vec::new(),
        }
    }
}

impl<K: Clone + Eq + Hash> Tally<K> {
    /// Counts a selected name, with the length of each of its pieces.
    pub fn add_selected(&mut self, entry: Entry, pieces: impl IntoIterator<Item = (K, u64)>) {
        let mut keys = Vec::new();
        for (key, bytes) in pieces {
            let piece = self.pieces.entry(key.clone()).or_default();
            piece.bytes = bytes;
            piece.selected_users += 1;
            keys.push(key);
        }
        self.selected.push((entry, keys));
    }

    /// Counts anything else that needs these pieces.
    pub fn add_other(&mut self, pieces: impl IntoIterator<Item = K>) {
        for key in pieces {
            self.pieces.entry(key).or_default().has_other_users = true;
        }
    }

    /// The result, once everything has been counted.
    pub fn finish(self) -> Usage {
        let mut together = Space::default();
        for piece in self.pieces.values() {
            together.add(piece.bytes, !piece.has_other_users);
        }

        let mut entries = Vec::new();
        for (entry, keys) in self.selected {
            let mut space = Space::default();
            for piece in keys.iter().map(|key| &self.pieces[key]) {
                space.add(
                    piece.bytes,
                    piece.selected_users == 1 && !piece.has_other_users,
                );
            }
            entries.push((entry, space));
        }
        Usage { entries, together }
    }
}
