//! Makes the new layers of one suspended VM, and deletes them again if no record takes them.

use snapblk_cache::Result;
use snapblk_cache::catalog::{PartContents, Platform};
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::merge::WANTED_LAYERS;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::MAX_LAYERS;
use snapblk_snapshotter::jobs::BackgroundJob;

use super::input::InputFile;
use crate::engine::host::Host;
use crate::engine::restore::Base;
use crate::engine::{background, layers, merge, transfer};

/// A VM that is being stored. When this is dropped, its layers are deleted unless a record has
/// them.
pub struct Capture<'a> {
    host: &'a Host,
    /// The memory's stack, with the layer for the new pages on top.
    memory: PartContents,
    /// Whether that layer must get every page, since no earlier memory lies below it.
    pub needs_every_page: bool,
    /// Every layer that this capture has made, oldest first.
    new_layers: Vec<Layer>,
    /// Keeps the earlier memory until a record has it, if the disk's own record may not.
    base: Option<Base>,
}

/// All of a VM but its disk. It is durable, and waits to be put in a record.
pub struct Captured<'a> {
    pub memory: PartContents,
    pub vm_state: PartContents,
    pub platform: Platform,
    /// The length of the pages that were stored.
    pub memory_bytes: u64,
    _capture: Capture<'a>,
}

impl<'a> Capture<'a> {
    /// Makes an empty layer for the VM's pages, on top of the earlier memory `base` if there is
    /// one.
    pub fn begin(host: &'a Host, size_bytes: u64, base: Option<&PartContents>) -> Result<Self> {
        let layers = match base {
            Some(base) => base.layers.clone(),
            None => Vec::new(),
        };
        let mut capture = Self {
            host,
            memory: PartContents::new(size_bytes, layers),
            needs_every_page: base.is_none(),
            new_layers: Vec::new(),
            base: None,
        };

        if capture.memory.layers.len() >= WANTED_LAYERS
            && let Err(error) = capture.merge_one_run()
        {
            tracing::info!("the memory's layers were not merged: {error}");
        }
        // If merges keep failing, the stack starts afresh before it reaches the limit.
        if capture.memory.layers.len() >= MAX_LAYERS - 1 {
            capture.memory.layers.clear();
            capture.needs_every_page = true;
        }

        let top = capture.add_layer()?;
        capture.memory.layers.push(top);
        Ok(capture)
    }

    /// Keeps the snapshot that has the earlier memory from eviction, for as long as this lasts.
    pub(super) fn rely_on(&mut self, base: Base) {
        self.base = Some(base);
    }

    /// The layer that was made last. Between `begin` and `finish`, that is the one for the pages.
    pub fn top(&self) -> &Layer {
        self.new_layers.last().expect("a layer has been added")
    }

    pub fn size_bytes(&self) -> u64 {
        self.memory.size_bytes
    }

    /// Whether no layer lies below the one for the pages.
    pub fn is_bottom(&self) -> bool {
        self.memory.layers.len() == 1
    }

    /// Stores the VM's state file. The caller has written `pages` to [`Self::top`], and sealed it.
    pub fn finish(
        mut self,
        pages: &Extents,
        state: &InputFile,
        platform: Platform,
    ) -> Result<Captured<'a>> {
        let state_layer = self.add_layer()?;
        let empty_stack = Stack::open(self.host.root(), &[])?;
        state.store_changes(&empty_stack, self.top())?;

        Ok(Captured {
            memory: self.memory.clone(),
            vm_state: PartContents::new(state.size_bytes, vec![state_layer]),
            platform,
            memory_bytes: pages.bytes(Content::Data),
            _capture: self,
        })
    }

    fn merge_one_run(&mut self) -> Result<()> {
        // The bottom layer is left out, since it is large, and other VMs share it.
        let Some(run) = merge::choose_run(self.host, &self.memory.layers[1..]) else {
            return Ok(());
        };
        let stack = transfer::open(self.host, &run)?;
        let merged = self.add_layer()?;
        let is_whole_stack = false;
        snapblk_cache::layer::merge::merge(&stack, self.top(), is_whole_stack, |_| Ok(()))?;

        let layers = &mut self.memory.layers;
        let start = layers.iter().position(|&id| id == run[0]);
        let start = start.expect("the run was chosen from these layers");
        layers.splice(start..start + run.len(), [merged]);
        Ok(())
    }

    fn add_layer(&mut self) -> Result<LayerId> {
        let layer = Layer::create(self.host.root())?;
        let id = layer.id();
        self.new_layers.push(layer);
        Ok(id)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let ids: Vec<LayerId> = self.new_layers.iter().map(Layer::id).collect();
        // An open layer is locked, and could not be deleted.
        self.new_layers.clear();
        layers::delete_unused(self.host, &ids);

        for id in ids {
            if self.host.catalog.is_referenced(id).unwrap_or(false) {
                background::add(self.host, BackgroundJob::Hash(id));
            }
        }
    }
}
