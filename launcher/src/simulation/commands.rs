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
use snapblk_snapshotter::jobs::{Annotations, Pushed, Selection};

use super::observe::{Contents, Observer};
use super::process::{self, Reporter};
use super::world::{self, Paths};
use crate::engine;
use crate::engine::commands::create::Recipe;
use crate::engine::commands::remove::Caution;
use crate::engine::host::{Host, Site};
use crate::engine::images::Source;
use crate::engine::serve::Service;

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
                engine::commands::recover::recover(&site, false, *adopt_store).map(|recovered| {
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
        let holds = |disk: Entry| Report::Holds(paths.observer().read(&host.catalog, &disk.record));
        match self {
            Self::CreateBox { keep } => {
                let persist = Some(Policy {
                    keep: *keep,
                    ..Policy::default()
                });
                let recipe = Recipe {
                    size_bytes: Some(DISK_BYTES),
                    persist,
                    ..Recipe::default()
                };
                reporter.say(&holds(engine::commands::create::create(
                    host,
                    &BOX.parse()?,
                    &recipe,
                )?));
            }
            Self::CreateDisk { from } => {
                let from = from.as_deref().map(str::parse::<Source>).transpose()?;
                let recipe = Recipe {
                    from,
                    size_bytes: Some(DISK_BYTES),
                    ..Recipe::default()
                };
                reporter.say(&holds(engine::commands::create::create(
                    host,
                    &DISK.parse()?,
                    &recipe,
                )?));
            }
            Self::Live(life) => life.run(host, paths.observer(), reporter)?,
            Self::Snapshot { disk, name } => {
                let annotations = Annotations::default();
                let taken = engine::commands::snapshot::snapshot(
                    host,
                    &disk.parse()?,
                    &name.parse()?,
                    &annotations,
                    None,
                    false,
                )?;
                reporter.say(&Report::Took(taken.entry));
            }
            Self::Revert { disk, to } => reporter.say(&holds(engine::commands::revert::revert(
                host,
                &disk.parse()?,
                &to.parse()?,
            )?)),
            Self::Push { name, under } => {
                let under = under.as_deref().map(str::parse).transpose()?;
                reporter.say(&Report::Pushed(
                    engine::transfer::push(host, &name.parse()?, under)?.entry,
                ));
            }
            Self::PushOwed => say_pushed(reporter, engine::transfer::push_owed(host)?.pushes),
            Self::Pull(name) => drop(engine::transfer::pull(host, &name.parse()?)?),
            Self::Export(name) => {
                let file = paths.export.clone().into();
                let exported =
                    engine::transfer::export(host, &name.parse()?, Part::Disk, file, None)?;
                reporter.say(&Report::Exported(
                    exported.entry,
                    Contents::of_image(&fs::read(&paths.export)?),
                ));
            }
            Self::Verify { name, remote } => {
                drop(engine::transfer::verify(host, &name.parse()?, *remote)?)
            }
            Self::Remove(name) => drop(engine::commands::remove::from_host(
                host,
                selection(name)?,
                Caution::default(),
            )?),
            Self::RemoveRemote(name) => drop(engine::commands::remove::from_store(
                host,
                selection(name)?,
                false,
            )?),
            Self::Gc => drop(engine::commands::gc::gc(host, false)?),
            Self::GcRemote { grace } => drop(engine::commands::gc::gc_remote(
                host,
                *grace,
                Vec::new(),
                false,
            )?),
            Self::Prune => {
                let pruned = engine::commands::cache::prune(host, Some(Budget::Bytes(0)), false)?;
                reporter.say(&Report::Evicted(pruned.evicted.evicted_layers));
            }
            Self::ListRemote => drop(engine::commands::list::list(
                host,
                &engine::commands::list::Filter::default(),
                true,
            )?),
            Self::Recover { .. } => unreachable!("it opens the catalog itself"),
        }
        Ok(())
    }
}

fn selection(name: &str) -> Result<Selection> {
    Ok(Selection::References(vec![name.parse()?]))
}

fn say_pushed(reporter: &mut Reporter, pushes: impl IntoIterator<Item = Pushed>) {
    pushes
        .into_iter()
        .for_each(|pushed| reporter.say(&Report::Pushed(pushed.entry)));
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
        let (disk, persist) =
            engine::serve::prepare(host, &Reference::Name(self.disk.parse()?), &service, true)?;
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
            let _ = engine::transfer::mend(host, &disk.record.layers);
        }
        if self.is_killed {
            process::die();
        }
        renewal::after_serving(host.root(), disk.record.id)?;
        if let Some(policy) = persist {
            say_pushed(
                reporter,
                engine::persist::push_changes(host, &disk, policy)?,
            );
        }
        Ok(())
    }
}
