//! The commands that a host runs, each through the function that the command line calls.

use std::fs;
use std::path::Path;
use std::time::Duration;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::host::config::Budget;
use snapblk_cache::model::block::BLOCK_BYTES;
use snapblk_cache::model::persistence::Policy;
use snapblk_snapshotter::jobs::{Annotations, Collect, Format, Import, Selection};

use super::contents::Contents;
use super::images;
use super::observe::Observer;
use super::paths::Paths;
use super::process::Sender;
use super::report::Report;
use super::serving::Serving;
use crate::engine::commands::create::{self, Recipe};
use crate::engine::commands::endpoint::Endpoint;
use crate::engine::commands::{
    cache, export, gc, import, list, pull, push, recover, remove, revert, snapshot, verify,
};
use crate::engine::host::{Host, HostConfig};

/// The name of the persistent disk, which every host may have.
pub const PERSISTENT_DISK: &str = "box";
/// The name of each host's other disk.
pub const PLAIN_DISK: &str = "disk";
/// This leaves a block of its own for each write of a schedule.
const DISK_BYTES: u64 = 64 * BLOCK_BYTES as u64;

#[derive(Clone, Debug)]
pub enum Command {
    CreatePersistent { keep: Option<u64> },
    CreatePlain { from: Option<String> },
    Import { tag: &'static str, name: String },
    Serve(Serving),
    Snapshot { disk: &'static str, name: String },
    Revert { disk: &'static str, to: String },
    Push { name: String, under: Option<String> },
    PushOwed,
    Pull(String),
    Export(String),
    Verify(String),
    VerifyRemote(String),
    Remove(String),
    RemoveRemote(String),
    Gc,
    GcRemote { grace: Duration, prunes: bool },
    Prune,
    Recover { adopt_store: bool },
    ListRemote,
}

impl Command {
    /// The disk that the command may change or push.
    pub fn disk(&self) -> Option<&'static str> {
        match self {
            Self::CreatePersistent { .. } | Self::PushOwed => Some(PERSISTENT_DISK),
            Self::CreatePlain { .. } => Some(PLAIN_DISK),
            Self::Serve(serving) => Some(serving.disk),
            Self::Snapshot { disk, .. } | Self::Revert { disk, .. } => Some(disk),
            Self::Push { name, .. } if name == PERSISTENT_DISK => Some(PERSISTENT_DISK),
            Self::Push { name, .. } if name == PLAIN_DISK => Some(PLAIN_DISK),
            _ => None,
        }
    }

    /// Runs the command on a root, and sends a [`Report`] of each thing that it acknowledges.
    pub fn run(&self, root: &Path, paths: &Paths, sender: &mut Sender) {
        let host_config = HostConfig::new(Some(root), paths.mount_point.to_str(), None).unwrap();
        let result = self.run_at(&host_config, paths, sender);

        // The push of a disk that has diverged fails, but acknowledges the version that it saved.
        if let Err(error) = &result
            && let Some(saved) = &error.saved
        {
            let entry = serde_json::from_value(*saved.clone()).unwrap();
            sender.send(&Report::Pushed(entry));
        }
        sender.send(&Report::Ended(result));
    }

    fn run_at(&self, host_config: &HostConfig, paths: &Paths, sender: &mut Sender) -> Result<()> {
        let Self::Recover { adopt_store } = self else {
            return self.run_on(&host_config.open()?, paths, sender);
        };

        let recovered = recover::recover(host_config, false, *adopt_store)?;
        // No schedule damages the journal, so that alone must explain every layer.
        assert!(
            recovered.salvaged.is_empty() && recovered.restored.is_empty(),
            "{recovered:?}"
        );
        Ok(())
    }

    fn run_on(&self, host: &Host, paths: &Paths, sender: &mut Sender) -> Result<()> {
        match self {
            Self::CreatePersistent { keep } => {
                let policy = Policy {
                    keep: *keep,
                    ..Policy::default()
                };
                let recipe = Recipe {
                    size_bytes: Some(DISK_BYTES),
                    persist: Some(policy),
                    ..Recipe::default()
                };
                let disk = create::create(host, &PERSISTENT_DISK.parse()?, &recipe)?.entry;
                report_contents(host, &disk, paths, sender);
            }
            Self::CreatePlain { from } => {
                let recipe = Recipe {
                    from: from.as_deref().map(str::parse).transpose()?,
                    size_bytes: from.is_none().then_some(DISK_BYTES),
                    ..Recipe::default()
                };
                let disk = create::create(host, &PLAIN_DISK.parse()?, &recipe)?.entry;
                report_contents(host, &disk, paths, sender);
            }
            Self::Import { tag, name } => {
                let request = Import {
                    source: format!("oci:{}:{tag}", paths.layout.display()).into(),
                    name: name.parse()?,
                    size_bytes: Some(images::SIZE_BYTES),
                    format: None,
                    is_private: false,
                    credentials: None,
                    annotations: Annotations::default(),
                };
                let entry = import::import(host, request, None)?.copied.entry;
                sender.send(&Report::Imported {
                    tag: tag.to_string(),
                    entry,
                });
            }
            Self::Serve(serving) => serving.run(host, Observer::new(paths), sender)?,
            Self::Snapshot { disk, name } => {
                let disk = disk.parse()?;
                let name = name.parse()?;
                let annotations = Annotations::default();
                let options = snapshot::Options::default();
                let taken =
                    snapshot::snapshot(host, &disk, &name, &[], &annotations, None, options)?;
                sender.send(&Report::Took(taken.entry));
            }
            Self::Revert { disk, to } => {
                let disk = revert::revert(host, &disk.parse()?, &to.parse()?)?;
                report_contents(host, &disk, paths, sender);
            }
            Self::Push { name, under } => {
                let under = under.as_deref().map(str::parse).transpose()?;
                let pushed =
                    push::push(host, &name.parse()?, under, push::Options::default())?.pushed;
                sender.send(&Report::Pushed(pushed.entry));
            }
            Self::PushOwed => {
                for pushed in push::push_owed(host)?.pushes {
                    sender.send(&Report::Pushed(pushed.entry));
                }
            }
            Self::Pull(name) => {
                pull::pull(host, &name.parse()?)?;
            }
            Self::Export(name) => {
                let file = Endpoint::named(&paths.export);
                let exported = export::export(host, &name.parse()?, Part::Disk, file, Format::Raw)?;
                let contents = Contents::of_image(&fs::File::open(&paths.export)?)?;
                sender.send(&Report::Exported {
                    entry: exported.entry,
                    contents,
                });
            }
            Self::Verify(name) => {
                verify::verify(host, &name.parse()?)?;
            }
            Self::VerifyRemote(name) => {
                verify::verify_remote(host, &name.parse()?)?;
            }
            Self::Remove(name) => {
                remove::remove(host, selection(name)?, remove::Options::default())?;
            }
            Self::RemoveRemote(name) => {
                remove::remove_remote(host, selection(name)?, false, |_| Ok(()))?;
            }
            Self::Gc => {
                gc::gc(host, false)?;
            }
            Self::GcRemote { grace, prunes } => {
                let request = Collect {
                    grace: *grace,
                    prune_tombstones: *prunes,
                    ..Collect::default()
                };
                gc::gc_remote(host, request, |_| Ok(()))?;
            }
            Self::Prune => {
                let pruned = cache::prune(host, Some(Budget::Bytes(0)), false)?;
                sender.send(&Report::Evicted {
                    layers: pruned.evicted.evicted_layers,
                    frames: pruned.evicted.evicted_frames,
                });
            }
            Self::ListRemote => {
                list::list_remote(host, &list::Filter::default(), |_| Ok(()))?;
            }
            Self::Recover { .. } => unreachable!("it opens the catalog itself"),
        }
        Ok(())
    }
}

fn report_contents(host: &Host, disk: &Entry, paths: &Paths, sender: &mut Sender) {
    let contents = Observer::new(paths).read(&host.catalog, &disk.record);
    sender.send(&Report::DiskReady(contents));
}

fn selection(name: &str) -> Result<Selection> {
    Ok(Selection::References(vec![name.parse()?]))
}
