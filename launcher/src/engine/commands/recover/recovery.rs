//! The state that the steps of `recover` share.

use std::fs;

use snapblk_cache::catalog::Catalog;
use snapblk_cache::host::medium;
use snapblk_cache::model::id::LayerId;
use snapblk_cache::{Context, Result};

use super::report::Recovered;
use crate::engine::host::{Host, HostConfig};

/// One run of `recover`. In a dry run, each step only adds to the report.
pub struct Recovery {
    pub host: Host,
    pub report: Recovered,
}

impl Recovery {
    /// Opens the catalog, and rebuilds it from the journal if it is lost or damaged.
    pub fn start(host_config: &HostConfig, dry_run: bool) -> Result<Self> {
        let opened = Catalog::open_or_rebuild(host_config.root(), dry_run)?;
        let mut report = Recovered {
            rebuilt: opened.fault.is_some(),
            old_catalog: opened.old_files.map(|folder| folder.display().to_string()),
            dry_run,
            ..Recovered::default()
        };

        if !opened.had_journal {
            report.warn(
                "the root has no journal, so its names, the order of its layers and which disks \
                 were persistent are lost, except where the store has them",
            );
        }
        if opened.damaged_lines > 0 {
            report.warn(format!(
                "{} of the journal's lines are damaged, so a record may be missing or out of date",
                opened.damaged_lines
            ));
        }

        Ok(Self {
            host: host_config.with_catalog(opened.catalog),
            report,
        })
    }

    /// The snapshotter opens the root's catalog itself, so it cannot see one that a dry run has
    /// rebuilt.
    pub fn can_use_store(&self) -> bool {
        !(self.report.dry_run && self.report.rebuilt)
    }

    /// Moves a layer's folder to where nothing ever deletes it.
    pub fn set_aside(&mut self, id: LayerId) -> Result<()> {
        let root = self.host.root();
        // The random suffix keeps it apart from any earlier folder of the same layer.
        let name = format!("layer-{id}-{}", LayerId::random());
        let target = root.lost_and_found().join(name);

        if !self.report.dry_run {
            fs::create_dir_all(root.lost_and_found())?;
            fs::rename(root.layer(id), &target).context(|| format!("cannot move layer {id}"))?;
            for folder in [root.lost_and_found(), root.path().into(), root.layers()] {
                medium::sync_folder(&folder)?;
            }
        }
        self.report.set_aside.push(target.display().to_string());
        Ok(())
    }
}
