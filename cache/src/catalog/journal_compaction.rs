//! Drops the journal's lines that later ones have replaced, while other commands go on appending to it.
//!
//! Every transaction needs the journal's lock. So that is held only to find the journal's end, and then to copy what has
//! been appended since.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use super::journal_file::{self, Journal};
use crate::Result;
use crate::host::lock::{self, Lock};
use crate::host::medium;
use crate::host::root::Root;

/// How a compaction has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The journal is compact, or another process is seeing to that.
    Done,
    /// Only the catalog has what the damaged lines said.
    FoundDamage,
}

/// Compacts the journal if that is worth it, or will be after `coming_bytes` more.
pub(super) fn compact_if_long(root: &Root, coming_bytes: u64) -> Result<Outcome> {
    if open_if_long(root, coming_bytes)?.is_none() {
        return Ok(Outcome::Done);
    }
    let path = root.journal().with_extension("compacted");
    let new = medium::open_or_create(&path)?;
    if !lock::try_exclusive(&new)? || !lock::is_still_at(&new, &path)? {
        return Ok(Outcome::Done);
    }
    let outcome = compact_into(root, &new, &path, coming_bytes);
    if lock::is_still_at(&new, &path)? {
        fs::remove_file(&path)?;
    }
    outcome
}

fn open_if_long(root: &Root, coming_bytes: u64) -> Result<Option<Journal>> {
    let journal = Journal::open(root)?;
    Ok(journal.filter(|journal| journal.is_worth_compacting(coming_bytes)))
}

fn compact_into(root: &Root, new: &File, new_path: &Path, coming_bytes: u64) -> Result<Outcome> {
    let first_lock = Lock::wait(&root.journal_lock())?;
    let Some(old) = open_if_long(root, coming_bytes)? else {
        return Ok(Outcome::Done);
    };
    drop(first_lock);

    let contents = journal_file::parse(Some(old.file().take(old.length())))?;
    if contents.damaged_lines > 0 {
        return Ok(Outcome::FoundDamage);
    }
    let facts_bytes = journal_file::write_whole(new, contents.facts, old.sequence())?;

    let _lock = Lock::wait(&root.journal_lock())?;
    let Some(current) = Journal::open(root)? else {
        return Ok(Outcome::Done);
    };
    if !lock::is_still_at(old.file(), &root.journal())? {
        // It has been rewritten from the catalog meanwhile.
        return Ok(Outcome::Done);
    }
    current.copy_tail(old.length(), new, facts_bytes)?;
    medium::sync(new)?;
    fs::rename(new_path, root.journal())?;
    medium::sync_folder(root.path())?;
    Ok(Outcome::Done)
}
