//! The commands that a host runs, each through the operation that the command line calls.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapblk_backend::Options;
use snapblk_cache::catalog::{Entry, Part};
use snapblk_cache::host::config::Budget;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::space::renewal;
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::jobs::{Annotations, Format, Selection};

use super::observe::{Contents, Observer};
use super::process::{self, Reporter};
use super::world::{self, Paths};
use crate::engine::commands::create::{self, Recipe};
use crate::engine::commands::endpoint::Endpoint;
use crate::engine::commands::{
    cache, export, gc, list, pull, push, recover, remove, revert, snapshot, verify,
};
use crate::engine::host::{Host, Site};
use crate::engine::serve::{self, Service};
use crate::engine::{persist, transfer};

/// The persistent disk, which every host may have.
pub const BOX: &str = "box";
/// The other disk of each host.
pub const DISK: &str = "disk";
/// Each tag has a block of its own.
const DISK_BYTES: u64 = 64 * BLOCK_BYTES as u64;

#[derive(Clone, Debug)]
pub enum Command {
    CreateBox { keep: Option<u64> },
    CreateDisk { from: Option<String> },
    Live(Life),
    Snapshot { disk: &'static str, name: String },
    Revert { disk: &'static str, to: String },
    Push { name: String, under: Option<String> },
    PushOwed,
    Pull(String),
    Export(String),
    Verify { name: String, remote: bool },
    Remove(String),
    RemoveRemote(String),
    Gc,
    GcRemote { grace: Duration },
    Prune,
    Recover { adopt_store: bool },
    ListRemote,
}

/// What happens to a disk between the start of its server and the end.
#[derive(Clone, Debug)]
pub struct Life {
    pub disk: &'static str,
    /// Whether all of its layers arrive meanwhile.
    pub fills: bool,
    /// The root that is made a copy of this one, while the disk is served.
    pub copy_to: Option<PathBuf>,
    /// The tag of a write. Once it has completed, no kill may lose it.
    pub write: Option<u8>,
    pub is_killed: bool,
}

/// What a command has acknowledged, in order. Without a last `Ended`, it was killed.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A disk was created, reverted or served, and then held this, if that could be read.
    Holds(Option<Contents>),
    Wrote(u8),
    Took(Entry),
    Pushed(Entry),
    Exported(Entry, Contents),
    Evicted(usize),
    Ended(Result<()>),
}

impl Command {
    /// The disk that it may change or push.
    pub fn disk(&self) -> Option<&'static str> {
        match self {
            Self::CreateBox { .. } | Self::PushOwed => Some(BOX),
            Self::CreateDisk { .. } => Some(DISK),
            Self::Live(Life { disk, .. })
            | Self::Snapshot { disk, .. }
            | Self::Revert { disk, .. } => Some(disk),
            Self::Push { name, .. } => [BOX, DISK].into_iter().find(|disk| disk == name),
            _ => None,
        }
    }

    pub fn run(&self, root: &Path, paths: &Paths, reporter: &mut Reporter) {
        let site = Site::new(Some(root), paths.mount_point.to_str(), None).unwrap();
        let result = match self {
            Self::Recover { adopt_store } => {
                recover::recover(&site, false, *adopt_store).map(|recovered| {
                    assert!(
                        recovered.salvaged.is_empty() && recovered.restored.is_empty(),
                        "{recovered:?}"
                    );
                })
            }
            _ => site
                .open()
                .and_then(|host| self.run_on(&host, paths, reporter)),
        };
        if let Err(Error {
            saved: Some(saved), ..
        }) = &result
        {
            reporter.say(&Report::Pushed(
                serde_json::from_value(*saved.clone()).unwrap(),
            ));
        }
        reporter.say(&Report::Ended(result));
    }

    fn run_on(&self, host: &Host, paths: &Paths, reporter: &mut Reporter) -> Result<()> {
        match self {
            Self::CreateBox { keep } => {
                let policy = Policy {
                    keep: *keep,
                    ..Policy::default()
                };
                let recipe = Recipe {
                    size_bytes: Some(DISK_BYTES),
                    persist: Some(policy),
                    ..Recipe::default()
                };
                let disk = create::create(host, &BOX.parse()?, &recipe)?;
                report_contents(host, &disk, paths, reporter);
            }
            Self::CreateDisk { from } => {
                let recipe = Recipe {
                    from: from.as_deref().map(str::parse).transpose()?,
                    size_bytes: Some(DISK_BYTES),
                    ..Recipe::default()
                };
                let disk = create::create(host, &DISK.parse()?, &recipe)?;
                report_contents(host, &disk, paths, reporter);
            }
            Self::Live(life) => life.run(host, paths.observer(), reporter)?,
            Self::Snapshot { disk, name } => {
                let disk = disk.parse()?;
                let name = name.parse()?;
                let annotations = Annotations::default();
                let taken = snapshot::snapshot(host, &disk, &name, &annotations, None, false)?;
                reporter.say(&Report::Took(taken.entry));
            }
            Self::Revert { disk, to } => {
                let disk = revert::revert(host, &disk.parse()?, &to.parse()?)?;
                report_contents(host, &disk, paths, reporter);
            }
            Self::Push { name, under } => {
                let under = under.as_deref().map(str::parse).transpose()?;
                let pushed = push::push(host, &name.parse()?, under)?;
                reporter.say(&Report::Pushed(pushed.entry));
            }
            Self::PushOwed => {
                for pushed in push::push_owed(host)?.pushes {
                    reporter.say(&Report::Pushed(pushed.entry));
                }
            }
            Self::Pull(name) => {
                pull::pull(host, &name.parse()?)?;
            }
            Self::Export(name) => {
                let file = Endpoint::named(&paths.export);
                let exported = export::export(host, &name.parse()?, Part::Disk, file, Format::Raw)?;
                let contents = Contents::of_image(&fs::read(&paths.export)?);
                reporter.say(&Report::Exported(exported.entry, contents));
            }
            Self::Verify { name, remote } => {
                if *remote {
                    verify::verify_remote(host, &name.parse()?)?;
                } else {
                    verify::verify(host, &name.parse()?)?;
                }
            }
            Self::Remove(name) => {
                remove::remove(host, selection(name)?, remove::Options::default())?;
            }
            Self::RemoveRemote(name) => {
                remove::remove_remote(host, selection(name)?, false)?;
            }
            Self::Gc => {
                gc::gc(host, false)?;
            }
            Self::GcRemote { grace } => {
                gc::gc_remote(host, *grace, Vec::new(), false)?;
            }
            Self::Prune => {
                let pruned = cache::prune(host, Some(Budget::Bytes(0)), false)?;
                reporter.say(&Report::Evicted(pruned.evicted.evicted_layers));
            }
            Self::ListRemote => {
                list::list_remote(host, &list::Filter::default())?;
            }
            Self::Recover { .. } => unreachable!("it opens the catalog itself"),
        }
        Ok(())
    }
}

fn report_contents(host: &Host, disk: &Entry, paths: &Paths, reporter: &mut Reporter) {
    let contents = paths.observer().read(&host.catalog, &disk.record);
    reporter.say(&Report::Holds(contents));
}

fn selection(name: &str) -> Result<Selection> {
    Ok(Selection::References(vec![name.parse()?]))
}

impl Life {
    /// What `serve` does around its keeper. The backend's own simulation has the keeper and the worker.
    fn run(&self, host: &Host, mut observer: Observer, reporter: &mut Reporter) -> Result<()> {
        let (options, policy) = (Options::default(), Policy::default());
        let service = Service {
            options,
            prefetch: None,
            policy,
            is_caught_up: false,
        };
        let (disk, policy) =
            serve::prepare(host, &Reference::Name(self.disk.parse()?), &service, true)?;
        reporter.say(&Report::Holds(observer.read(&host.catalog, &disk.record)));
        if let Some(copy) = &self.copy_to {
            world::copy_root(host.root().path(), copy);
        }
        let top = *disk
            .record
            .layers
            .last()
            .ok_or_else(|| Code::Failed.error("it has no overlay"))?;
        if let Some(tag) = self.write {
            let mut overlay = Overlay::attach(Layer::open(host.root(), top)?.open_overlay()?)?;
            for block in Contents::blocks_of_write(tag).map(Block) {
                overlay
                    .data()
                    .write_all_at(&[tag; BLOCK_BYTES], block.offset())?;
                overlay.set(Extent::new(block, 1), Content::Data)?;
            }
            reporter.say(&Report::Wrote(tag));
            overlay.flush()?;
        }
        if self.fills {
            // A guest that never needs the missing blocks does not notice a failure.
            let _ = transfer::fetch_missing(host, &disk.record.layers);
        }
        if self.is_killed {
            process::die();
        }
        renewal::after_serving(host.root(), disk.record.id)?;
        if let Some(policy) = policy
            && let Some(pushed) = persist::push_changes(host, &disk, policy)?
        {
            reporter.say(&Report::Pushed(pushed.entry));
        }
        Ok(())
    }
}
