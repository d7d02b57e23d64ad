//! A file for a VMM to write its guest's changed pages to, which become a layer.
//!
//! Firecracker marks the pages that have not changed only by seeking past them. In a real file, a hole is no
//! proof of that, nor data of the opposite: filesystems round both. Here each write is seen as it was made.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags};
use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, nonzero_runs, whole_blocks};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::{Context, Result};

use super::file::{Contents, OneFile, Request};
use super::point::Point;

struct Pages {
    data: File,
    size_bytes: u64,
    /// Whether a page of zeroes must be recorded, to hide a layer below.
    keeps_zeroes: bool,
    caught: Mutex<Extents>,
}

/// The file, which has no name. It is gone when this is dropped and the VMM has closed it.
pub struct Catcher {
    pages: Arc<Pages>,
    /// Only a path: a process that dies with its own FUSE file open would wait for itself to close it.
    handle: OwnedFd,
}

impl Catcher {
    /// Catches pages in a new layer. The file is mounted on the free path `scratch` for a moment.
    pub fn new(layer: &Layer, size_bytes: u64, is_bottom: bool, scratch: &Path) -> Result<Self> {
        let data = layer.create_data(Block::at_or_after(size_bytes))?;
        let pages = Arc::new(Pages {
            data,
            size_bytes,
            keeps_zeroes: !is_bottom,
            caught: Mutex::default(),
        });
        let mut point = Point::claim(scratch)?;
        point.mount(
            OneFile::new(Arc::clone(&pages), None, false),
            false,
            false,
            || {},
        )?;
        Ok(Self {
            pages,
            handle: rustix::fs::open(point.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
        })
    }

    /// The path by which another process of this user opens it.
    pub fn path(&self) -> String {
        snapblk_cache::host::process::path_for_others(&self.handle)
    }

    /// Makes the layer durable, and returns what it holds.
    pub fn seal(self, layer: &Layer) -> Result<Extents> {
        let caught = std::mem::take(&mut *self.pages.caught.lock().expect("no write panics"));
        layer
            .seal_new(&self.pages.data, &caught)
            .map(|()| caught)
            .context(|| "cannot store the memory")
    }
}

impl Pages {
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (caught, start) = (
            &mut *self.caught.lock().expect("no write panics"),
            Block::containing(offset),
        );
        if start.offset() != offset
            || !bytes.len().is_multiple_of(BLOCK_BYTES)
            || start < caught.end()
        {
            return Err(io::Error::other(
                "memory is written in whole pages, from start to end",
            ));
        }
        let (whole, mut zeroes_from) = (Extent::new(start, whole_blocks(bytes.len())), start);
        for run in nonzero_runs(start, bytes)
            .into_iter()
            .chain([whole.from(whole.end)])
        {
            medium::write(
                &self.data,
                &bytes[whole.until(run.start).bytes()..][..run.bytes()],
                run.start.offset(),
            )?;
            let zeroes = self.keeps_zeroes.then_some((
                Extent {
                    start: zeroes_from,
                    end: run.start,
                },
                Content::Zero,
            ));
            for (extent, content) in zeroes.into_iter().chain([(run, Content::Data)]) {
                if !extent.is_empty() {
                    caught.push(extent, content);
                }
            }
            zeroes_from = run.end;
        }
        Ok(())
    }
}

impl Contents for Pages {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// The sync is left for [`Catcher::seal`], when the guest runs again.
    fn ask(&self, request: Request<'_>) {
        let outcome = match &request {
            Request::Write { offset, data, .. } => self.write(*offset, data),
            Request::Sync(..) => Ok(()),
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        request.answer(outcome.map_err(Arc::new), &[]);
    }
}
