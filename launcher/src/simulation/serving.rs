//! Stands in for `serve`: prepares a disk, writes to it, and then stops or is killed.
//!
//! This runs what `serve` does before and after its keeper. The keeper and the worker have a
//! simulation of their own, in the backend.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use snapblk_backend::Options;
use snapblk_cache::catalog::Record;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::overlay::Overlay;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};
use snapblk_cache::model::extents::Content;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::space::renewal;
use snapblk_cache::{Code, Result};

use super::contents::Contents;
use super::damage;
use super::observe::Observer;
use super::process::{self, Sender};
use super::report::Report;
use crate::engine::host::Host;
use crate::engine::serve::{self, ServeOptions};
use crate::engine::{persist, transfer};

/// What happens to a disk between the start of its server and the end.
#[derive(Clone, Debug)]
pub struct Serving {
    pub disk: &'static str,
    /// Whether all of its blocks arrive meanwhile.
    pub fills: bool,
    /// Another root, which is replaced with a copy of this one while the disk is served.
    pub copy_to: Option<PathBuf>,
    /// The tag of the guest's write, if it makes one.
    pub write: Option<u8>,
    pub is_killed: bool,
}

impl Serving {
    pub fn run(&self, host: &Host, mut observer: Observer, sender: &mut Sender) -> Result<()> {
        let reference = Reference::Name(self.disk.parse()?);
        let serve_options = options();
        let disk = serve::resume(host, &reference, &serve_options)?;
        let (disk, policy) = serve::prepare(host, disk, &serve_options, true)?;
        let contents = observer.read(&host.catalog, &disk.record);
        sender.send(&Report::DiskReady(contents));

        if let Some(copy) = &self.copy_to {
            damage::copy_root(host.root().path(), copy);
        }
        if let Some(tag) = self.write {
            write(host, &disk.record, tag, || {
                sender.send(&Report::Wrote { tag })
            })?;
        }
        if self.fills {
            // A guest that never needs the missing blocks does not notice a failure.
            let _ = transfer::open(host, disk.record.fixed_layers());
        }
        if self.is_killed {
            process::die();
        }

        renewal::after_serving(host.root(), disk.record.id)?;
        if let Some(policy) = policy
            && let Some(pushed) = persist::push_changes(host, &disk, policy)?
        {
            sender.send(&Report::Pushed(pushed.entry));
        }
        Ok(())
    }
}

pub fn options() -> ServeOptions {
    ServeOptions {
        options: Options::default(),
        worker_command: Vec::new(),
        prefetch: None,
        policy: Policy::default(),
        is_caught_up: false,
        take_over: false,
    }
}

pub fn write(host: &Host, disk: &Record, tag: u8, acknowledge: impl FnOnce()) -> Result<()> {
    let Some(&top) = disk.layers.last() else {
        return Err(Code::Failed.error("it has no overlay"));
    };
    let files = Layer::open(host.root(), top)?.open_overlay()?;
    let mut overlay = Overlay::attach(files)?;

    for block in Contents::blocks_of_write(tag).map(Block) {
        let data = overlay.data();
        data.write_all_at(&[tag; BLOCK_BYTES], block.offset())?;
        overlay.set(Extent::new(block, 1), Content::Data)?;
    }
    // The write is acknowledged before the flush, since no kill may lose one that has completed.
    acknowledge();
    overlay.flush()?;
    Ok(())
}
