//! Runs the real jobs in the caller's process, on a directory store of which a simulation may make any request fail.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde::de::DeserializeOwned;
use snapblk_cache::catalog::{Catalog, Entry, StoreAddress, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::model::block::Extent;
use snapblk_cache::model::extents::Extents;
use snapblk_cache::model::id::HeartbeatId;
use snapblk_cache::{Code, Result};

use crate::jobs::Order;
use crate::jobs::execute::{Executor, Reply};
use crate::progress::Progress;
use crate::repository::heartbeats::Beat;
use crate::repository::walk;
use crate::store::{self, Body, Created, Listed, Peeked, Store, Stores, Unfinished, Upload};
use crate::transfer::download::{self, Buffers, Object};

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It works.
    Answered,
    /// It never arrives.
    Refused,
    /// It takes effect, and its answer is lost.
    Unanswered,
    /// Its object has a length, but cannot be read.
    Archived,
}

/// Decides the fate of each request of this process, by its key.
pub static FATE: OnceLock<fn(&str) -> Fate> = OnceLock::new();

/// Does a job and all that follows it. Returns its result, and the locks for the command to keep.
///
/// The result and its items pass through JSON, as they do between two processes. The result of a background job is `()`.
pub fn perform<T: DeserializeOwned, I: DeserializeOwned>(
    order: Order,
    mut visit: impl FnMut(I) -> Result<()>,
) -> Result<(T, Vec<File>)> {
    let mut mailbox = Mailbox {
        items: Vec::new(),
        result: Ok(to_json(&())),
        locks: Vec::new(),
    };
    let executor = Executor {
        stores: Stores::wrapped(order.root.clone(), order.mirror, add_faults),
        root: order.root,
        store_url: order.store,
        progress: &Progress::silent(),
        stream: None,
        reply: &mut mailbox,
    };
    // As with a process of its own, the command does not hear of a failure after the reply.
    let _ = executor.execute(order.job);

    for item in mailbox.items {
        visit(serde_json::from_str(&item).expect("the caller expects the job's items"))?;
    }
    let output = serde_json::from_str(&mailbox.result?).expect("the caller expects the job's type");
    Ok((output, mailbox.locks))
}

/// Writes one beat of a heartbeat, and returns the members that have a notice.
pub fn beat(
    root: &Root,
    url: &str,
    heartbeat: HeartbeatId,
    number: u64,
    members: Vec<u64>,
) -> Result<Vec<u64>> {
    let beat = Beat {
        heartbeat,
        number,
        members,
        store_id: Catalog::open(root)?.store_id(url)?,
    };
    let store = Stores::wrapped(root.clone(), None, add_faults).at_url(url)?;
    Ok(beat.write(&*store)?.contested)
}

fn add_faults(inner: Arc<dyn Store>) -> Arc<dyn Store> {
    Arc::new(FaultyStore { inner })
}

/// Keeps a job's reply until the job has ended.
struct Mailbox {
    /// These and the output are in JSON.
    items: Vec<String>,
    result: Result<String>,
    locks: Vec<File>,
}

impl Reply for &mut Mailbox {
    fn send_item(&mut self, item: impl Serialize) -> Result<()> {
        self.items.push(to_json(&item));
        Ok(())
    }

    fn send<T: Serialize>(self, result: Result<T>, locks: Vec<OwnedFd>) -> Result<()> {
        self.result = result.map(|output| to_json(&output));
        self.locks = locks.into_iter().map(File::from).collect();
        Ok(())
    }
}

fn to_json(output: &impl Serialize) -> String {
    serde_json::to_string(output).expect("every result can be written as JSON")
}

/// Every generation in a store, with its objects. `root` is only used to count the bytes that are read.
pub fn generations(root: &Root, url: &str) -> Result<Vec<(Entry, Vec<StoredLayer>)>> {
    let store = &*Stores::new(root.clone(), None).at_url(url)?;
    let mut all = Vec::new();
    let progress = Progress::silent();
    let live = walk::live_generations(store, "", &progress)?;
    walk::read_manifests(store, &live, &progress, |_, manifest| {
        if let Some(manifest) = manifest? {
            let objects = manifest.layers().cloned().collect();
            all.push((manifest.entry(), objects));
        }
        Ok(())
    })?;
    Ok(all)
}

/// Calls `visit` with the disk offset and the bytes of each run of an object's data.
pub fn read_object(
    root: &Root,
    url: &str,
    object: &StoredLayer,
    mut visit: impl FnMut(Extent, &[u8]),
) -> Result<Extents> {
    let store = &*Stores::new(root.clone(), None).at_url(url)?;
    let index = download::index_of(store, object, None)?;

    let visit_frame = |frame, blocks: &[u8]| {
        let mut rest = blocks;
        for extent in index.frames.blocks_of(frame) {
            let (run, after) = rest.split_at(extent.bytes());
            visit(extent, run);
            rest = after;
        }
        Ok(())
    };
    let frames = 0..index.frames.count();
    Object::Stored(store, &object.key).stream(
        &index,
        frames,
        &mut Buffers::default(),
        visit_frame,
    )?;
    Ok(index.extents)
}

fn fate_of(key: &str) -> Fate {
    match FATE.get() {
        Some(decide) => decide(key),
        None => Fate::Answered,
    }
}

impl Fate {
    /// Makes a request, or does not, and returns what its sender hears.
    fn apply<T>(self, request: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Self::Answered | Self::Archived => request(),
            Self::Refused => Err(Code::Unavailable.error("the store cannot be reached")),
            Self::Unanswered => {
                request()?;
                Err(Code::Unavailable.error("the store's answer was lost"))
            }
        }
    }
}

/// A store whose every request meets the fate that [`FATE`] decides.
struct FaultyStore {
    inner: Arc<dyn Store>,
}

impl Store for FaultyStore {
    fn address(&self) -> &StoreAddress {
        self.inner.address()
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        fate_of(key).apply(|| self.inner.get(key, max_bytes))
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        fate_of(key).apply(|| self.inner.length(key))
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match fate_of(key) {
            Fate::Archived => Err(store::archived()),
            fate => fate.apply(|| self.inner.read(key, range)),
        }
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        match fate_of(key) {
            Fate::Archived => Ok(Peeked::Unreadable(store::archived())),
            fate => fate.apply(|| self.inner.peek(key, range)),
        }
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        fate_of(key).apply(|| self.inner.create(key, bytes))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        fate_of(key).apply(|| self.inner.put(key, bytes))
    }

    fn delete(&self, key: &str) -> Result<()> {
        fate_of(key).apply(|| self.inner.delete(key))
    }

    fn delete_batch<'k>(&self, keys: &'k [String]) -> Result<Vec<&'k str>> {
        fate_of("").apply(|| self.inner.delete_batch(keys))
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        let inner = fate_of(key).apply(|| self.inner.upload(key, max_bytes))?;
        Ok(Box::new(FaultyUpload { key, inner }))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        fate_of(prefix).apply(|| self.inner.list(prefix, limit))
    }

    fn sorts_lists(&self) -> Result<bool> {
        self.inner.sorts_lists()
    }

    fn scan(&self, prefix: &str, visit: &mut dyn FnMut(Listed) -> Result<()>) -> Result<()> {
        fate_of(prefix).apply(|| self.inner.scan(prefix, visit))
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        fate_of("").apply(|| self.inner.unfinished())
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        fate_of(&upload.key).apply(|| self.inner.abort(upload))
    }

    fn check_exists(&self) -> Result<()> {
        self.inner.check_exists()
    }
}

/// An upload whose last step is a request with a fate of its own.
struct FaultyUpload<'a> {
    key: &'a str,
    inner: Box<dyn Upload + 'a>,
}

impl Upload for FaultyUpload<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.inner.write(bytes)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        fate_of(self.key).apply(|| self.inner.finish())
    }
}
