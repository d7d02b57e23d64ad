//! Replaces a catalog that is lost, damaged or out of date with one that is made from the journal.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use super::connection::Catalog;
use super::transaction::Edit;
use super::{journal_file, migrate};
use crate::host::lock::Lock;
use crate::host::medium;
use crate::host::root::Root;
use crate::model::error::if_present;
use crate::model::id::random_bits;
use crate::{Code, Context, Result, layer};

/// A catalog that can be believed, and how it was come by.
#[derive(Debug)]
pub struct Rebuilt {
    /// The catalog. After a dry run that would have replaced it, it is only in memory.
    pub catalog: Catalog,
    /// What was wrong with the old one, if it had to be replaced.
    pub fault: Option<String>,
    /// Whether the root had a journal to rebuild it from.
    pub had_journal: bool,
    /// The lines of that journal which could not be read.
    pub damaged_lines: usize,
    /// Where the old one's files now are.
    pub old_files: Option<PathBuf>,
}

impl Catalog {
    /// Opens the catalog if it is sound, and otherwise rebuilds it. Unlike [`Self::open`], it accepts one that
    /// disagrees with the layers, for the caller to put right.
    pub fn open_or_rebuild(root: &Root, dry_run: bool) -> Result<Rebuilt> {
        let fault = match Self::open_sound(root) {
            Ok(catalog) => {
                return Ok(Rebuilt {
                    catalog,
                    fault: None,
                    had_journal: true,
                    damaged_lines: 0,
                    old_files: None,
                });
            }
            Err(error) if error.code == Code::Corrupt => error.message,
            Err(error) => return Err(error),
        };
        // No process that still has the old catalog open may add to the journal meanwhile.
        let turn = Lock::wait(&root.journal_lock())?;
        let journal = journal_file::read(root)?;
        let had_journal = journal.sequence.is_some();
        let mut catalog = Self::of_journal(root, &journal)?;
        let mut old_files = None;
        if !dry_run {
            if !had_journal || journal.damaged_lines > 0 {
                // The records that are lost may have had any layer, whatever its folder says.
                layer::all(root)?
                    .into_iter()
                    .for_each(|id| layer::mark_recorded(root, id));
            }
            old_files = Some(catalog.install().context(|| "cannot replace the catalog")?);
            drop(turn);
            catalog = Self::open_sound(root)?;
            catalog.sync()?;
        }
        Ok(Rebuilt {
            catalog,
            fault: Some(fault),
            had_journal,
            damaged_lines: journal.damaged_lines,
            old_files,
        })
    }

    fn open_sound(root: &Root) -> Result<Self> {
        let catalog = Self::connect(root)?;
        catalog.check_not_behind()?;
        catalog.check_pages()?;
        Ok(catalog)
    }

    fn of_journal(root: &Root, journal: &journal_file::Contents) -> Result<Self> {
        let db = Connection::open_in_memory()?;
        migrate::create(&db)?;
        migrate::migrate(&db)?;
        let catalog = Self::over(root, db, None);
        let edit = Edit::new(&catalog);
        journal
            .facts
            .values()
            .try_for_each(|fact| edit.restore(fact))?;
        // The numbers go on, so that a copy of the old catalog would be seen to be behind. The gap has the journal
        // written afresh.
        edit.run(
            "INSERT INTO changes VALUES (?, '[]')",
            [journal.sequence.unwrap_or(0) + 2],
        )?;
        Ok(catalog)
    }

    /// Makes this the root's catalog, and returns the folder that the old one has been moved to.
    ///
    /// If this is killed, the root has the old catalog or none, and so is still seen to need rebuilding.
    fn install(&self) -> Result<PathBuf> {
        let path = self.root.catalog();
        let pending = path.with_extension("pending");
        for stale in with_log(&pending) {
            if_present(fs::remove_file(stale))?;
        }
        self.db()?.execute(
            "VACUUM INTO CAST(? AS TEXT)",
            [pending.as_os_str().as_encoded_bytes()],
        )?;
        Connection::open(&pending)?.execute_batch("PRAGMA journal_mode = WAL")?;
        medium::sync(&fs::File::open(&pending)?)?;

        let folder = self
            .root
            .lost_and_found()
            .join(format!("catalog-{:032x}", random_bits()));
        fs::create_dir_all(&folder)?;
        for old in with_log(&path) {
            if_present(fs::rename(
                &old,
                folder.join(old.file_name().unwrap_or_default()),
            ))?;
        }
        if_present(fs::copy(self.root.journal(), folder.join("journal")))?;
        // The old log must be gone for good first, or SQLite would apply it to the new database.
        medium::sync_folder(self.root.path())?;
        fs::rename(&pending, &path)?;
        medium::sync_folder(self.root.path())?;
        Ok(folder)
    }
}

/// A database's file, and the two that SQLite keeps beside it.
fn with_log(database: &Path) -> [PathBuf; 3] {
    ["", "-wal", "-shm"].map(|ending| {
        let mut path = database.as_os_str().to_owned();
        path.push(ending);
        path.into()
    })
}
