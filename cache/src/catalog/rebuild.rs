//! Replaces a catalog that is lost, damaged or out of date with one that is made from the journal.

use std::fs::{self, File};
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

/// A catalog that can be trusted, and what had to be done to get it.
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
    /// Opens the catalog if it is sound, and otherwise rebuilds it.
    ///
    /// Unlike [`Self::open`], this accepts a catalog that disagrees with the layers, so that the
    /// caller can repair that.
    pub fn open_or_rebuild(root: &Root, dry_run: bool) -> Result<Rebuilt> {
        match Self::open_sound(root) {
            Ok(catalog) => Ok(Rebuilt {
                catalog,
                fault: None,
                had_journal: true,
                damaged_lines: 0,
                old_files: None,
            }),
            Err(error) if error.code == Code::Corrupt => {
                Self::rebuild(root, error.message, dry_run)
            }
            Err(error) => Err(error),
        }
    }

    fn open_sound(root: &Root) -> Result<Self> {
        let catalog = Self::connect(root)?;
        catalog.check_not_behind()?;
        catalog.check_pages()?;
        Ok(catalog)
    }

    fn rebuild(root: &Root, fault: String, dry_run: bool) -> Result<Rebuilt> {
        // A process that still has the old catalog open must not add to the journal meanwhile.
        let journal_lock = Lock::wait(&root.journal_lock())?;
        let journal = journal_file::read(root)?;
        let mut rebuilt = Rebuilt {
            catalog: Self::from_journal(root, &journal)?,
            fault: Some(fault),
            had_journal: journal.sequence.is_some(),
            damaged_lines: journal.damaged_lines,
            old_files: None,
        };
        if dry_run {
            return Ok(rebuilt);
        }

        let may_have_lost_records = !rebuilt.had_journal || rebuilt.damaged_lines > 0;
        if may_have_lost_records {
            // A lost record may have had any layer, even one that is still marked as unrecorded.
            for id in layer::all(root)? {
                layer::mark_recorded(root, id);
            }
        }
        let old_files = rebuilt
            .catalog
            .install()
            .context(|| "cannot replace the catalog")?;
        rebuilt.old_files = Some(old_files);

        // The sync takes the lock itself, to rewrite the journal.
        drop(journal_lock);
        rebuilt.catalog = Self::open_sound(root)?;
        rebuilt.catalog.sync()?;
        Ok(rebuilt)
    }

    /// Makes a catalog in memory that has the journal's facts.
    fn from_journal(root: &Root, journal: &journal_file::Contents) -> Result<Self> {
        let db = Connection::open_in_memory()?;
        migrate::create(&db)?;
        migrate::migrate(&db)?;
        let catalog = Self::in_memory(root, db);

        let edit = Edit::new(&catalog);
        for fact in journal.facts.values() {
            edit.restore(fact)?;
        }

        // The numbers continue from the journal's, so that a copy of the old catalog would be seen
        // to be behind. One number is skipped, because a gap makes the next update rewrite the
        // whole journal.
        let sequence = journal.sequence.unwrap_or(0) + 2;
        edit.run("INSERT INTO changes VALUES (?, '[]')", [sequence])?;
        Ok(catalog)
    }

    /// Makes this the root's catalog, and returns the folder that the old one has been moved to.
    ///
    /// If this is killed, the root has either the old catalog or none, and so is still seen to need
    /// rebuilding.
    fn install(&self) -> Result<PathBuf> {
        let path = self.root.catalog();
        let pending = path.with_extension("pending");
        self.save_as(&pending)?;

        let old_files = set_old_files_aside(&self.root)?;
        // The old log must be gone for good first, or SQLite would apply it to the new database.
        medium::sync_folder(self.root.path())?;

        fs::rename(&pending, &path)?;
        medium::sync_folder(self.root.path())?;
        Ok(old_files)
    }

    /// Writes the database to a new, synced file.
    fn save_as(&self, path: &Path) -> Result<()> {
        for stale in database_files(path) {
            if_present(fs::remove_file(stale))?;
        }
        // The path is passed as bytes, since it need not be UTF-8.
        let path_bytes = path.as_os_str().as_encoded_bytes();
        self.db()?
            .execute("VACUUM INTO CAST(? AS TEXT)", [path_bytes])?;
        Connection::open(path)?.execute_batch("PRAGMA journal_mode = WAL")?;
        medium::sync(&File::open(path)?)?;
        Ok(())
    }
}

/// Moves the catalog's files to a new folder in `lost+found`, and copies the journal there too.
fn set_old_files_aside(root: &Root) -> Result<PathBuf> {
    let folder_name = format!("catalog-{:032x}", random_bits());
    let folder = root.lost_and_found().join(folder_name);
    fs::create_dir_all(&folder)?;

    for old in database_files(&root.catalog()) {
        let name = old.file_name().unwrap_or_default();
        if_present(fs::rename(&old, folder.join(name)))?;
    }
    if_present(fs::copy(root.journal(), folder.join("journal")))?;
    Ok(folder)
}

/// A database's file, and the two that SQLite keeps beside it.
fn database_files(database: &Path) -> [PathBuf; 3] {
    ["", "-wal", "-shm"].map(|suffix| {
        let mut path = database.as_os_str().to_owned();
        path.push(suffix);
        path.into()
    })
}
