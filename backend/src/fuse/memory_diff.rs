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
use snapblk_cache::host::{medium, process};
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent, nonzero_runs, whole_blocks};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::{Context, Result};

use super::connection::{KernelConnection, Received};
use super::file::OneFile;
use super::mount_point::{MountPoint, MountSite};
use super::protocol::{HEAD_BYTES, MAX_MESSAGE_BYTES};
use super::request::{Kind, Request};
use crate::CacheMode;
use crate::options::FileOptions;

/// The file. It is gone when this is dropped, its mount has left its path, and the VMM has closed it.
pub struct MemoryDiffFile {
    pages: Arc<Pages>,
    size_bytes: u64,
    /// Keeps a mount alive that has no path. This is only a path descriptor, since a process that died
    /// with its own FUSE file open would wait for itself to close it.
    handle: Option<OwnedFd>,
}

impl MemoryDiffFile {
    /// Makes a file that stores pages in a new layer. It is not mounted yet.
    pub fn new(layer: &Layer, size_bytes: u64, is_bottom: bool) -> Result<Self> {
        let pages = Arc::new(Pages {
            data: layer.create_data(Block::at_or_after(size_bytes))?,
            keeps_zeroes: !is_bottom,
            written: Mutex::new(Some(Extents::default())),
        });
        Ok(Self {
            pages,
            size_bytes,
            handle: None,
        })
    }

    /// Mounts it on the free path `scratch` for a moment. Returns the path by which another process
    /// of this user opens it from then on.
    pub fn mount_briefly(&mut self, scratch: &Path) -> Result<String> {
        let options = file_options(None);
        let mut mount_point = MountPoint::claim(MountSite::Path(scratch.into()))?;
        self.start_serving(mount_point.mount(options)?, options)?;

        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let handle = rustix::fs::open(mount_point.path(), flags, Mode::empty())?;
        Ok(process::path_for_others(self.handle.insert(handle)))
    }

    /// Serves it on a mount that someone else has made, as a file of this user and group.
    pub fn serve_mount(&self, connection: OwnedFd, for_user: (u32, u32)) -> Result<()> {
        let options = file_options(Some(for_user));
        self.start_serving(KernelConnection::greet(connection, options.cache)?, options)
    }

    fn start_serving(&self, connection: KernelConnection, options: FileOptions) -> Result<()> {
        let file = OneFile::new(options, self.size_bytes);
        let pages = Arc::clone(&self.pages);
        thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(error) = serve(&connection, &file, &pages) {
                tracing::error!("FUSE: {error}");
            }
        })?;
        Ok(())
    }

    /// Makes the layer durable, and returns what it holds. Every later write fails.
    pub fn seal(self, layer: &Layer) -> Result<Extents> {
        let written = self.pages.lock_written().take();
        let written = written.expect("only a seal takes them, and it comes once");
        layer
            .seal_new(&self.pages.data, &written)
            .context(|| "cannot store the memory")?;
        Ok(written)
    }
}

fn file_options(for_user: Option<(u32, u32)>) -> FileOptions {
    FileOptions {
        for_user,
        is_shared: false,
        is_read_only: false,
        is_frozen: false,
        cache: CacheMode::None,
        created: SystemTime::now(),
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
    /// `None` once the layer is sealed. A jailed VMM is not trusted to have closed the file by then.
    written: Mutex<Option<Extents>>,
}

impl Pages {
    fn lock_written(&self) -> MutexGuard<'_, Option<Extents>> {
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
        let Some(written) = written.as_mut() else {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        };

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

            self.record_zeroes(written, done_until, run.start);
            written.push(run, Content::Data);
            done_until = run.end;
        }
        self.record_zeroes(written, done_until, whole.end);
        Ok(())
    }

    fn record_zeroes(&self, written: &mut Extents, start: Block, end: Block) {
        let zeroes = Extent { start, end };
        if self.keeps_zeroes && !zeroes.is_empty() {
            written.push(zeroes, Content::Zero);
        }
    }
}
