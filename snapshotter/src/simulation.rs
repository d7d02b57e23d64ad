//! Runs the real jobs in the caller's process, on a directory store whose every request a simulation may spoil.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use snapblk_cache::catalog::{Entry, StoreAddress, StoredLayer};
use snapblk_cache::host::root::Root;
use snapblk_cache::{Code, Result};

use crate::jobs::{Order, process};
use crate::progress::Progress;
use crate::repository::names;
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
    /// Its object has a length, and cannot be read.
    Archived,
}

/// Decides on each request of this process, by its key.
pub static FATE: OnceLock<fn(&str) -> Fate> = OnceLock::new();

/// Does a job and all that follows it. Returns its result, and the locks for the command to keep.
pub fn perform(
    Order {
        root,
        store,
        mirror,
        job,
    }: Order,
) -> Result<(serde_json::Value, Vec<File>)> {
    let stores = Stores::wrapped(root.clone(), mirror, |store| Arc::new(Faulty(store)));
    let mut answer = Ok(Default::default());
    // As in a process of its own, nobody hears of a failure after the answer.
    let _ = process::perform(
        &root,
        store,
        stores,
        job,
        None,
        &Progress::silent(),
        |result, locks| {
            answer = result.map(|value| (value, locks.into_iter().map(File::from).collect()));
            Ok(())
        },
    );
    answer
}

/// Every generation in a store, with its objects. `root` only counts the bytes.
pub fn generations(root: &Root, url: &str) -> Result<Vec<(Entry, Vec<StoredLayer>)>> {
    let store = &*Stores::new(root.clone(), None).at_url(url)?;
    let mut all = Vec::new();
    for (name, number) in names::generations(store, "")? {
        all.extend(
            names::get(store, &name, number)?
                .map(|it| (it.entry(), it.layers().cloned().collect())),
        );
    }
    Ok(all)
}

/// Shows `visit` the offset and the bytes of each run of an object's data.
pub fn read_object(
    root: &Root,
    url: &str,
    object: &StoredLayer,
    mut visit: impl FnMut(u64, &[u8]),
) -> Result<()> {
    let store = &*Stores::new(root.clone(), None).at_url(url)?;
    let index = download::index_of(store, object, None)?;
    let frames = 0..index.frames.count();
    Object::Stored(store, &object.key).stream(
        &index,
        frames,
        &mut Buffers::default(),
        |frame, mut packed| {
            for extent in index.frames.blocks_of(frame) {
                visit(
                    extent.start.offset(),
                    packed
                        .split_off(..extent.bytes())
                        .expect("its hash has matched"),
                );
            }
            Ok(())
        },
    )
}

fn fate(key: &str) -> Fate {
    FATE.get().map_or(Fate::Answered, |decide| decide(key))
}

fn request<T>(fate: Fate, make: impl FnOnce() -> Result<T>) -> Result<T> {
    match fate {
        Fate::Answered | Fate::Archived => make(),
        Fate::Refused => Err(Code::Unavailable.error("the store cannot be reached")),
        Fate::Unanswered => make().and(Err(Code::Unavailable.error("the store's answer was lost"))),
    }
}

struct Faulty(Arc<dyn Store>);

impl Store for Faulty {
    fn address(&self) -> &StoreAddress {
        self.0.address()
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        request(fate(key), || self.0.get(key, max_bytes))
    }

    fn length(&self, key: &str) -> Result<Option<u64>> {
        request(fate(key), || self.0.length(key))
    }

    fn read<'a>(&'a self, key: &'a str, range: Range<u64>) -> Result<Box<dyn Body + 'a>> {
        match fate(key) {
            Fate::Archived => Err(store::archived()),
            fate => request(fate, || self.0.read(key, range)),
        }
    }

    fn peek(&self, key: &str, range: Range<u64>) -> Result<Peeked> {
        match fate(key) {
            Fate::Archived => Ok(Peeked::Unreadable(store::archived())),
            fate => request(fate, || self.0.peek(key, range)),
        }
    }

    fn create(&self, key: &str, bytes: &[u8]) -> Result<Created> {
        request(fate(key), || self.0.create(key, bytes))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        request(fate(key), || self.0.put(key, bytes))
    }

    fn delete(&self, key: &str) -> Result<()> {
        request(fate(key), || self.0.delete(key))
    }

    fn upload<'a>(&'a self, key: &'a str, max_bytes: u64) -> Result<Box<dyn Upload + 'a>> {
        Ok(Box::new(FaultyUpload(
            key,
            request(fate(key), || self.0.upload(key, max_bytes))?,
        )))
    }

    fn list(&self, prefix: &str, limit: usize) -> Result<Vec<Listed>> {
        request(fate(prefix), || self.0.list(prefix, limit))
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        request(fate(""), || self.0.unfinished())
    }

    fn abort(&self, upload: &Unfinished) -> Result<()> {
        request(fate(&upload.key), || self.0.abort(upload))
    }

    fn check_exists(&self) -> Result<()> {
        self.0.check_exists()
    }
}

struct FaultyUpload<'a>(&'a str, Box<dyn Upload + 'a>);

impl Upload for FaultyUpload<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.1.write(bytes)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        request(fate(self.0), || self.1.finish())
    }
}
