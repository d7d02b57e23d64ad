//! `recover`: makes the catalog agree with the layers again, and deletes nothing.

mod disks;
mod orphans;

use std::fs;

use snapblk_cache::catalog::{Catalog, Entry, Kind, Rebuilt};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::medium;
use snapblk_cache::layer::{self, State};
use snapblk_cache::model::id::{LayerId, RecordId};
use snapblk_cache::model::name::Name;
use snapblk_cache::space::safety::Safety;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::{self, Adopted};

use crate::engine::host::{Host, Site};
use crate::engine::snapshotter;

#[derive(Debug, Default)]
pub struct Recovered {
    /// Whether the catalog had to be made anew.
    pub rebuilt: bool,
    /// The folder that then has the old one.
    pub old_catalog: Option<String>,
    /// How many the catalog has in the end.
    pub disks: usize,
    pub snapshots: usize,
    /// The records that the catalog lacked, and the journal or the store had.
    pub restored: Vec<Entry>,
    /// New records, each of one layer that nothing else explains.
    pub salvaged: Vec<Entry>,
    /// Where the layers that cannot be used have been moved.
    pub set_aside: Vec<String>,
    /// The records that may not hold what they held.
    pub uncertain: Vec<Doubt>,
    /// What else could not be saved.
    pub warnings: Vec<String>,
    pub adopted: Option<Adopted>,
    pub dry_run: bool,
}

#[derive(Debug)]
pub struct Doubt {
    pub name: Name,
    pub id: RecordId,
    pub reason: String,
}

/// One run. In a dry run, each step only adds to the report.
struct Recovery {
    host: Host,
    report: Recovered,
}

pub fn recover(site: &Site, dry_run: bool, adopt_store: bool) -> Result<Recovered> {
    let recover = || {
        let _alone = Lock::wait(&site.root().run().join("recover"))?;
        let mut recovery = Recovery::start(site, dry_run)?;
        recovery.restore_from_journal()?;
        recovery.check_disks()?;
        if adopt_store {
            recovery.adopt_store()?;
        }
        recovery.restore_from_store()?;
        recovery.salvage()?;
        recovery.finish()
    };
    recover().context(|| format!("cannot recover {}", site.root().path().display()))
}

impl Recovery {
    fn start(site: &Site, dry_run: bool) -> Result<Self> {
        let Rebuilt {
            catalog,
            fault,
            had_journal,
            damaged_lines,
            old_files,
        } = Catalog::open_or_rebuild(site.root(), dry_run)?;
        let mut warnings = Vec::new();
        if !had_journal {
            warnings.push(
                "the root has no journal, since the first release kept none; so its names, the \
                 order of its layers and which disks were persistent are lost, except where the store has them"
                    .into(),
            );
        }
        if damaged_lines > 0 {
            warnings.push(format!(
                "{damaged_lines} of the journal's lines are damaged, so a record may be missing or out of date"
            ));
        }
        let old_catalog = old_files.map(|folder| folder.display().to_string());
        let report = Recovered {
            rebuilt: fault.is_some(),
            old_catalog,
            warnings,
            dry_run,
            ..Default::default()
        };
        Ok(Self {
            host: site.with(catalog),
            report,
        })
    }

    /// Whether the snapshotter would see the catalog that this run has.
    fn can_use_store(&self) -> bool {
        !(self.report.dry_run && self.report.rebuilt)
    }

    fn adopt_store(&mut self) -> Result<()> {
        if self.can_use_store() {
            let job = jobs::Adopt {
                dry_run: self.report.dry_run,
            };
            self.report.adopted = Some(snapshotter::run(&self.host, job)?);
        } else {
            self.report
                .warnings
                .push("the store can be examined only once the catalog has been rebuilt".into());
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Recovered> {
        let entries = self.host.catalog.list("")?;
        for entry in &entries {
            if let Some(layer) = self.lost_layer(entry)? {
                self.doubt(
                    entry,
                    format!("its layer {layer} is missing, and no store is known to have it"),
                );
            }
        }
        let count = |kind| {
            entries
                .iter()
                .filter(|entry| entry.record.kind == kind)
                .count()
        };
        (self.report.disks, self.report.snapshots) = (count(Kind::Disk), count(Kind::Snapshot));
        if !self.report.dry_run {
            self.host.catalog.check_journal()?;
        }
        Ok(self.report)
    }

    /// A layer below any overlay that is neither here nor in a store.
    fn lost_layer(&self, entry: &Entry) -> Result<Option<LayerId>> {
        let overlay = entry
            .record
            .layers
            .last()
            .filter(|_| entry.record.kind == Kind::Disk);
        for id in entry
            .record
            .all_layers()
            .into_iter()
            .filter(|id| Some(id) != overlay)
        {
            if layer::state(self.host.root(), id) != State::Incomplete {
                continue;
            }
            let origins = Safety::of(&self.host.catalog, id)?.origins;
            if origins.len() <= self.host.catalog.damaged_origins(id)?.len() {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn doubt(&mut self, entry: &Entry, reason: impl Into<String>) {
        self.report.uncertain.push(Doubt {
            name: entry.name.clone(),
            id: entry.record.id,
            reason: reason.into(),
        });
    }

    /// Moves a layer's folder to where nothing ever deletes it.
    fn set_aside(&mut self, id: LayerId) -> Result<()> {
        let root = self.host.root();
        let place = root
            .lost_and_found()
            .join(format!("layer-{id}-{}", LayerId::random()));
        if !self.report.dry_run {
            fs::create_dir_all(root.lost_and_found())?;
            fs::rename(root.layer(id), &place).context(|| format!("cannot move layer {id}"))?;
            for folder in [root.lost_and_found(), root.path().into(), root.layers()] {
                medium::sync_folder(&folder)?;
            }
        }
        self.report.set_aside.push(place.display().to_string());
        Ok(())
    }
}
