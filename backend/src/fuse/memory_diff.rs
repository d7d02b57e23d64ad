//! A file for a VMM to write its guest's changed pages to, which become a layer.
//!
//! Firecracker marks the pages that have not changed only by seeking past them. In a real file, a hole
//! would not prove that a page is unchanged, nor data that it has changed, since filesystems round
//! both. Here each write is seen as it was made.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use snapblk_cache::host::medium;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, nonzero_runs, whole_blocks};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::{Context, Result};

use super::connection::{KernelConnection, Received};
use super::file::OneFile;
use super::mount_point::MountPoint;
use super::protocol::{HEAD_BYTES, MAX_MESSAGE_BYTES};
use super::request::{Kind, Request};
use crate::CacheMode;
use crate::options::FileOptions;

/// The file, which has no name. It is gone when this is dropped and the VMM has closed it.
pub struct MemoryDiffFile {
    pages: Arc<Pages>,
    /// This is only a path descriptor. A process that died with its own FUSE file open would wait for
    /// itself to close it.
    handle: OwnedFd,
}

impl MemoryDiffFile {
    /// Stores pages in a new layer. The file is mounted on the free path `scratch` for a moment.
    pub fn new(layer: &Layer, size_bytes: u64, is_bottom: bool, scratch: &Path) -> Result<Self> {
        let pages = Arc::new(Pages {
            data: layer.create_data(Block::at_or_after(size_bytes))?,
            keeps_zeroes: !is_bottom,
            written: Mutex::default(),
        });

        let options = FileOptions {
            for_user: None,
            is_read_only: false,
            is_frozen: false,
            cache: CacheMode::None,
            created: SystemTime::now(),
        };
        let mut mount_point = MountPoint::claim(scratch)?;
        let connection = mount_point.mount(options)?;

        let file = OneFile::new(options, size_bytes);
        let for_thread = Arc::clone(&pages);
        thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(error) = serve(&connection, &file, &for_thread) {
                tracing::error!("FUSE: {error}");
            }
        })?;

        // The handle keeps the file alive after the mount point is dropped.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let handle = rustix::fs::open(mount_point.path(), flags, Mode::empty())?;
        Ok(Self { pages, handle })
    }

    /// The path by which another process of this user opens it.
    pub fn path(&self) -> String {
        snapblk_cache::host::process::path_for_others(&self.handle)
    }

    /// Makes the layer durable, and returns what it holds.
    pub fn seal(self, layer: &Layer) -> Result<Extents> {
        let written = std::mem::take(&mut *self.pages.lock_written());
        layer
            .seal_new(&self.pages.data, &written)
            .context(|| "cannot store the memory")?;
        Ok(written)
    }
}

/// Serves the file until it is gone. It needs no worker: if this process dies, so does the suspend.
fn serve(connection: &KernelConnection, file: &OneFile, pages: &Pages) -> io::Result<()> {
    let mut answers = connection.answers()?;
    let mut buffer = vec![0; MAX_MESSAGE_BYTES];
    loop {
        match connection.receive(buffer.as_mut_slice().into())? {
            Received::Message(message) => {
                if let Some(request) = file.handle(message, &mut answers)? {
                    let payload = &buffer[HEAD_BYTES..][..request.payload_bytes()];
                    let result = pages.run(&request, payload);
                    request.answer(result.as_ref().copied(), &mut answers)?;
                }
            }
            Received::Nothing => connection.wait(),
            Received::Unmounted => return Ok(()),
        }
    }
}

/// The layer that the file's writes go to.
struct Pages {
    data: File,
    /// Whether a page of zeroes must be recorded, to hide a layer below.
    keeps_zeroes: bool,
    written: Mutex<Extents>,
}

impl Pages {
    fn lock_written(&self) -> MutexGuard<'_, Extents> {
        self.written.lock().expect("no write panics")
    }

    fn run(&self, request: &Request, payload: &[u8]) -> io::Result<()> {
        match request.kind {
            Kind::Write => self.write(request.offset, payload),
            // The guest is paused now, so the sync is left for the seal.
            Kind::Sync | Kind::SyncByReader => Ok(()),
            Kind::Read | Kind::CutWrite | Kind::Zero => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut written = self.lock_written();

        let start = Block::containing(offset);
        let is_whole_pages = start.offset() == offset && bytes.len().is_multiple_of(BLOCK_BYTES);
        if !is_whole_pages || start < written.end() {
            return Err(io::Error::other(
                "memory is written in whole pages, from start to end",
            ));
        }

        let whole = Extent::new(start, whole_blocks(bytes.len()));
        let mut done_until = start;
        for run in nonzero_runs(start, bytes) {
            let skipped_bytes = whole.until(run.start).bytes();
            let run_bytes = &bytes[skipped_bytes..][..run.bytes()];
            medium::write(&self.data, run_bytes, run.start.offset())?;

            self.record_zeroes(&mut written, done_until, run.start);
            written.push(run, Content::Data);
            done_until = run.end;
        }
        self.record_zeroes(&mut written, done_until, whole.end);
        Ok(())
    }

    fn record_zeroes(&self, written: &mut Extents, start: Block, end: Block) {
        let zeroes = Extent { start, end };
        if self.keeps_zeroes && !zeroes.is_empty() {
            written.push(zeroes, Content::Zero);
        }
    }
}
