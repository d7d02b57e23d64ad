//! Storing a VM's memory and state as layers.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use snapblk_cache::catalog::{Layered, Platform, Record};
use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::layer::merge::WANTED_LAYERS;
use snapblk_cache::layer::stack::Stack;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, ZERO_BLOCK};
use snapblk_cache::model::error::if_present;
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::{MAX_DISK_BYTES, MAX_LAYERS, MAX_VM_STATE_BYTES};
use snapblk_cache::{Code, Context, Result};
use snapblk_snapshotter::jobs::BackgroundJob;

use super::{merge, snapshotter, stack, transfer};
use crate::engine::host::Host;

const STEP_BLOCKS: u32 = 256;

/// New layers for one VM. Those that no record names when this is dropped are deleted.
pub struct Capture<'a> {
    host: &'a Host,
    /// With the new layer on top.
    memory: Layered,
    /// Whether the new layer must get every page, since nothing is known of what lies below.
    pub is_whole: bool,
    fresh: Vec<Layer>,
}

/// All of a VM but its disk, durable and waiting for its record.
pub struct Captured<'a> {
    pub memory: Layered,
    pub vm_state: Layered,
    pub platform: Platform,
    /// The length of the pages that were stored.
    pub memory_bytes: u64,
    _capture: Capture<'a>,
}

impl<'a> Capture<'a> {
    /// Makes an empty layer on top of `base`, or of nothing.
    pub fn begin(host: &'a Host, size_bytes: u64, base: Option<&Layered>) -> Result<Self> {
        let memory = Layered {
            size_bytes,
            layers: base.map_or(Vec::new(), |base| base.layers.clone()),
        };
        let mut capture = Self {
            host,
            memory,
            is_whole: base.is_none(),
            fresh: Vec::new(),
        };
        if capture.memory.layers.len() >= WANTED_LAYERS
            && let Err(error) = capture.shorten()
        {
            tracing::info!("the memory's layers were not merged: {error}");
        }
        if capture.memory.layers.len() >= MAX_LAYERS - 1 {
            (capture.memory.layers, capture.is_whole) = (Vec::new(), true);
        }
        let top = capture.add_layer()?;
        capture.memory.layers.push(top);
        Ok(capture)
    }

    /// The new layer.
    pub fn top(&self) -> &Layer {
        self.fresh.last().expect("it was made first of all")
    }

    pub fn is_bottom(&self) -> bool {
        self.memory.layers.len() == 1
    }

    /// Adds the state. The new layer has been sealed, with these pages.
    pub fn finish(
        mut self,
        pages: &Extents,
        state: &Path,
        platform: Platform,
    ) -> Result<Captured<'a>> {
        let (file, size_bytes) = open_sized(
            state,
            1,
            MAX_VM_STATE_BYTES,
            "a state file has 1 byte to 16 MiB",
        )?;
        let vm_state = Layered {
            size_bytes,
            layers: vec![self.add_layer()?],
        };
        store_changes(
            &file,
            size_bytes,
            &Stack::open(self.host.root(), &[])?,
            self.top(),
        )?;
        let (memory, memory_bytes) = (self.memory.clone(), pages.bytes(Content::Data));
        Ok(Captured {
            memory,
            vm_state,
            platform,
            memory_bytes,
            _capture: self,
        })
    }

    fn shorten(&mut self) -> Result<()> {
        let Some(run) = merge::choose(self.host, &self.memory.layers) else {
            return Ok(());
        };
        let (layers, merged) = (transfer::open(self.host, &run)?, self.add_layer()?);
        snapblk_cache::layer::merge::merge(&layers, self.top(), false, |_| Ok(()))?;
        let at = self
            .memory
            .layers
            .iter()
            .position(|&id| id == run[0])
            .expect("the run was chosen from them");
        self.memory.layers.splice(at..at + run.len(), [merged]);
        Ok(())
    }

    fn add_layer(&mut self) -> Result<LayerId> {
        self.fresh.push(Layer::create(self.host.root())?);
        Ok(self.top().id())
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let ids = Vec::from_iter(self.fresh.drain(..).map(|layer| layer.id()));
        stack::tidy(self.host, &ids);
        let kept = ids
            .into_iter()
            .filter(|&id| self.host.catalog.is_referenced(id).unwrap_or(false));
        kept.for_each(|id| snapshotter::run_in_background(self.host, BackgroundJob::Hash(id)));
    }
}

/// Stores the files that someone's own VMM has written. Of the memory, it keeps the pages that differ from what the
/// disk's VM, or else its parent's, had last.
pub fn from_files<'a>(
    host: &'a Host,
    disk: &Record,
    memory: &Path,
    state: &Path,
) -> Result<Captured<'a>> {
    let (file, size_bytes) = open_sized(
        memory,
        BLOCK_BYTES as u64,
        MAX_DISK_BYTES,
        "memory has whole pages, up to 8 TiB",
    )?;
    let parent = disk
        .parent
        .map(|id| host.catalog.record(id))
        .transpose()?
        .flatten();
    let base = disk
        .vm
        .clone()
        .or(parent.and_then(|parent| parent.vm))
        .map(|vm| vm.memory);
    let base = base.filter(|base| base.size_bytes == size_bytes);
    // Without the store, a base that this host has only in part is no reason to fail.
    let kept = base.and_then(|base| {
        transfer::open(host, &base.layers)
            .ok()
            .map(|stack| (base, stack))
    });
    let capture = Capture::begin(host, size_bytes, kept.as_ref().map(|kept| &kept.0))?;
    let below = match kept.filter(|_| !capture.is_whole) {
        Some((_, stack)) => stack,
        None => Stack::open(host.root(), &[])?,
    };
    let pages = store_changes(&file, size_bytes, &below, capture.top())
        .context(|| format!("cannot store {}", memory.display()))?;
    let platform = Platform {
        disk_size_bytes: disk.size_bytes,
        ..super::platform::of_this_host()?
    };
    capture.finish(&pages, state, platform)
}

/// Opens a file whose length must be a multiple of `unit` that is not zero, and at most `most`.
fn open_sized(path: &Path, unit: u64, most: u64, rule: &str) -> Result<(File, u64)> {
    let open = || match if_present(std::fs::metadata(path))?
        .ok_or_else(|| Code::NotFound.error("no such file"))?
    {
        found if !found.is_file() => Err(Code::Usage.error("it is not a regular file")),
        found if (1..=most).contains(&found.len()) && found.len().is_multiple_of(unit) => {
            Ok((File::open(path)?, found.len()))
        }
        found => Err(Code::Usage.error(format!("it has {} bytes, and {rule}", found.len()))),
    };
    open().context(|| format!("cannot use {}", path.display()))
}

/// Makes `layer` hold the blocks in which `file` differs from `below`, and seals it.
fn store_changes(file: &File, size_bytes: u64, below: &Stack, layer: &Layer) -> Result<Extents> {
    let whole = Extent {
        start: Block(0),
        end: Block::at_or_after(size_bytes),
    };
    let (data, mut extents, mut new, mut old) = (
        layer.create_data(whole.end)?,
        Extents::default(),
        Vec::new(),
        Vec::new(),
    );
    for piece in whole.pieces(STEP_BLOCKS) {
        let inside = snapblk_cache::model::block::index(size_bytes - piece.start.offset())
            .min(piece.bytes());
        new.resize(inside, 0);
        file.read_exact_at(&mut new, piece.start.offset())?;
        [&mut new, &mut old]
            .into_iter()
            .for_each(|bytes| bytes.resize(piece.bytes(), 0));
        below.read(piece, &mut old)?;
        let pairs = new.chunks(BLOCK_BYTES).zip(old.chunks(BLOCK_BYTES));
        let changes = Vec::from_iter(pairs.map(|(new, old)| {
            (new != old).then(|| {
                if new == ZERO_BLOCK {
                    Content::Zero
                } else {
                    Content::Data
                }
            })
        }));
        let mut start = piece.start;
        for alike in changes.chunk_by(|a, b| a == b) {
            let run = Extent::new(
                start,
                snapblk_cache::model::block::whole_blocks(alike.len() * BLOCK_BYTES),
            );
            if alike[0] == Some(Content::Data) {
                medium::write(
                    &data,
                    &new[piece.until(start).bytes()..][..run.bytes()],
                    start.offset(),
                )?;
            }
            alike[0].inspect(|&content| extents.push(run, content));
            start = run.end;
        }
    }
    layer.seal_new(&data, &extents).map(|()| extents)
}
