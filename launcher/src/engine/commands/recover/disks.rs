//! Disks whose records disagree with their overlays.

use snapblk_backend::owner::control::{self, Access};
use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Record};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::layer::{self, Layer, State};
use snapblk_cache::model::persistence::{Event, Standing};

use super::Recovery;
use crate::engine::stack;

impl Recovery {
    pub(super) fn check_disks(&mut self) -> Result<()> {
        for disk in self.host.catalog.disks()? {
            let _editing = Lock::edit(self.host.root(), disk.record.id)?;
            let Some(record) = self.host.catalog.record(disk.record.id)? else {
                continue;
            };
            let disk = Entry { record, ..disk };
            match control::reach(self.host.root(), disk.record.id)? {
                Access::Served(_) => self.check_served(&disk),
                Access::Stopped(_writer_lock) => self.check_stopped(&disk)?,
            }
        }
        Ok(())
    }

    fn check_served(&mut self, disk: &Entry) {
        if self.host.catalog.check_overlay(&disk.record).is_err() {
            self.doubt(
                disk,
                "its server writes another overlay than its record has; stop that, and recover again",
            );
        } else if !self
            .host
            .root()
            .run_file(disk.record.id, RunFile::ServedMark)
            .exists()
        {
            self.doubt(
                disk,
                "its server is of the first release, and keeps no journal; restart that",
            );
        }
    }

    fn check_stopped(&mut self, disk: &Entry) -> Result<()> {
        let mut record = disk.record.clone();
        let Some(&top) = record.layers.last() else {
            return Ok(());
        };
        match layer::state(self.host.root(), top) {
            State::Open => return self.check_clean_is_unwritten(&record),
            State::Sealed => self.doubt(
                disk,
                "it is as of a snapshot whose record was lost; any later writes are among the layers under \
                 \"recovered/\"",
            ),
            State::Incomplete => {
                if self.host.root().layer(top).exists() {
                    self.set_aside(top)?;
                }
                record.layers.pop();
                self.doubt(
                    disk,
                    "its overlay is missing, so it is as of its last known snapshot; look under \"recovered/\" for \
                     later writes",
                );
            }
        }
        if self.report.dry_run {
            return Ok(());
        }
        stack::with_new_overlay(&self.host, &mut record, |edit, record| {
            edit.update(record)?;
            edit.apply(record.id, Event::MayChange)
        })
    }

    /// A disk that counts as clean is never pushed, and may expire.
    fn check_clean_is_unwritten(&self, disk: &Record) -> Result<()> {
        let catalog = &self.host.catalog;
        if self.report.dry_run
            || catalog
                .persistence(disk.id)?
                .is_none_or(|known| known.state == Standing::Owed)
        {
            return Ok(());
        }
        let overlay = Layer::open(catalog.root(), disk.overlay())?;
        if overlay
            .extents()
            .is_ok_and(|extents| extents.all().is_empty())
        {
            return Ok(());
        }
        catalog.edit(|edit| edit.apply(disk.id, Event::MayChange))
    }
}
