//! Gives a regular file's data its blocks.

use snapblk_cache::Result;
use snapblk_cache::model::block::Extent;

use super::mapping::{Mapping, Run};
use super::volume::Volume;
use crate::image::contents::Contents;
use crate::progress::Progress;

/// A file whose blocks are being allocated, from its start to its end.
pub struct FileWriter<'a> {
    pub(super) mapping: Mapping,
    pub(super) volume: &'a mut Volume,
}

impl FileWriter<'_> {
    /// Copies the file into the layer. Its blocks of zeroes become holes.
    pub fn copy(&mut self, contents: &Contents, progress: &Progress) -> Result<()> {
        contents.for_each_run(|run, bytes| {
            self.mapping.write(run.start, bytes, self.volume)?;
            progress.advance(bytes.len() as u64)
        })
    }

    /// Allocates these blocks of the file, and writes nothing.
    pub fn reserve(&mut self, mut blocks: Extent) -> Result<()> {
        while !blocks.is_empty() {
            let on_disk = self
                .mapping
                .allocate(blocks.start, blocks.blocks(), self.volume)?;
            blocks.start = blocks.start + on_disk.blocks();
        }
        Ok(())
    }

    /// Counts the reserved blocks as written, since the layer has them from an earlier import.
    pub fn note_written(&mut self) {
        for run in self.mapping.runs() {
            self.volume.note_written(run.on_disk);
        }
    }

    /// Where its blocks lie so far.
    pub fn runs(&self) -> &[Run] {
        self.mapping.runs()
    }
}
