//! Connects each request to the code that does its work.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use snapblk_cache::Result;

use super::requests::{
    Adopt, DiffFiles, Export, FetchDiffering, FetchMissing, FetchShown, FindLostFrames, List,
    ListFiles, LookUp, MakeRoom, Measure, Probe, Prune, Pull, ReadFile, Remove, Request, Restore,
    RestoreNewest, Resume, Streaming, Trim, Verify, VerifyRemote,
};
use crate::transfer::arrival::{self, Arrive};
use crate::transfer::collect::Collect;
use crate::transfer::export_files::{self, ExportFiles};
use crate::transfer::import::Import;
use crate::transfer::lease::{self, DeclareLease, LookAtLease, ReleaseLease, TakeLease};
use crate::transfer::push::streak::{self, FollowUp, StartStreak};
use crate::transfer::push::{self, Push, UploadAhead};
use crate::transfer::work::Work;
use crate::transfer::{
    adopt, collect, diff, eviction, export, fetch, files, import, lost, probe, pull, query, remove,
    restore, resume, trim, verify, verify_remote,
};

/// The snapshotter's side of a [`Request`]. It must give the very type that the command expects.
pub trait Handler: Request {
    /// Whether to evict once the command has its result, since the job adds to the cache or makes layers evictable.
    const EVICTS_AFTERWARDS: bool = false;

    /// Does the job.
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output>;
}

/// The snapshotter's side of a [`Streaming`] request.
pub trait StreamingHandler: Streaming {
    /// Does the job, and gives `send` each item of its result.
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output>;
}

type Sender<'a, I> = &'a mut dyn FnMut(I) -> Result<()>;

impl Handler for Import {
    const EVICTS_AFTERWARDS: bool = true;

    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        import::import(work, &self)
    }
}

impl Handler for Export {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        let stream = work.stream.take();
        let target = Path::new(&self.target);
        export::export(work, self.snapshot, &self.part, target, stream, self.format)
    }
}

impl Handler for ExportFiles {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        export_files::export(work, self)
    }
}

impl StreamingHandler for ListFiles {
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output> {
        files::list(work, &self.snapshot, self.path.as_bytes(), send)
    }
}

impl Handler for ReadFile {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        files::read(work, &self.snapshot, self.path.as_bytes())
    }
}

impl StreamingHandler for DiffFiles {
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output> {
        files::diff(work, &self.old, &self.new, send)
    }
}

impl Handler for Push {
    const EVICTS_AFTERWARDS: bool = true;

    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        push::push(work, &self)
    }
}

impl Handler for StartStreak {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        streak::start(work, &self.0)
    }
}

impl Handler for FollowUp {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        streak::follow_up(work, self)
    }
}

impl Handler for UploadAhead {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        push::upload_ahead(work, &self)
    }
}

impl Handler for Pull {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        pull::pull(work, &self.reference)
    }
}

impl Handler for Restore {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        restore::restore(work, &self.reference)
    }
}

impl Handler for RestoreNewest {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        restore::restore_newest(work, &self.name)
    }
}

impl Handler for Resume {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        resume::resume(work, &self.record)
    }
}

impl Handler for LookUp {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        query::look_up(work, &self.name)
    }
}

impl Handler for FetchMissing {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        fetch::fetch_missing(work, &self.layers)
    }
}

impl Handler for FetchShown {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        fetch::open_stack(work, &self.layers, None)?;
        Ok(())
    }
}

impl Handler for FindLostFrames {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        lost::start_of_merge(work, &self.disk)
    }
}

impl Handler for FetchDiffering {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        diff::fetch_differing(work, &self.old, &self.new)
    }
}

impl Handler for Measure {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        query::measure(work, &self.filter)
    }
}

impl Handler for Trim {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        trim::trim(work, &self.disk)
    }
}

impl Handler for Verify {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        verify::verify(work, self.entry)
    }
}

impl Handler for VerifyRemote {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        verify_remote::verify_remote(work, &self.reference)
    }
}

impl StreamingHandler for List {
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output> {
        query::list(work, &self.prefix, send)
    }
}

impl StreamingHandler for Remove {
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output> {
        remove::remove(work, &self.selection, self.dry_run, send)
    }
}

impl StreamingHandler for Collect {
    fn handle(self, work: &mut Work<'_>, send: Sender<'_, Self::Item>) -> Result<Self::Output> {
        collect::collect(work, &self, send)
    }
}

impl Handler for Prune {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        eviction::prune(&work.catalog, &work.stores, self.max_bytes, work.progress)
    }
}

impl Handler for MakeRoom {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        eviction::make_room(&work.catalog, &work.stores, 0)?;
        Ok(())
    }
}

impl Handler for Adopt {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        adopt::adopt(work, self.dry_run)
    }
}

impl Handler for Probe {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        probe::probe(work)
    }
}

impl Handler for Arrive {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        arrival::arrive(work, &self)
    }
}

impl Handler for DeclareLease {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        lease::declare(work, &self)
    }
}

impl Handler for LookAtLease {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        lease::look(work, &self.name)
    }
}

impl Handler for TakeLease {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        lease::take(work, &self)
    }
}

impl Handler for ReleaseLease {
    fn handle(self, work: &mut Work<'_>) -> Result<Self::Output> {
        lease::release(work, &self)
    }
}
