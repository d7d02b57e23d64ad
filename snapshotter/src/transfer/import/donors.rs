//! Chooses the few imported layers that have the most of a step's files, and compares files with theirs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;

use snapblk_cache::Result;
use snapblk_cache::layer::Layer;
use snapblk_cache::model::block::{self, Extent, whole_blocks};
use snapblk_cache::model::extents::{Content, Extents};
use snapblk_cache::model::id::LayerId;
use snapblk_cache::model::limits::MAX_IMAGE_LAYERS;

use super::layers;
use super::listing::{Listing, Run};
use super::steps::MAX_STEPS;
use crate::image::contents::Contents;
use crate::transfer::derived;
use crate::transfer::work::Work;

/// What the steps, the references and the tables leave of an image's layers.
pub const MAX_DONORS: usize = MAX_IMAGE_LAYERS - MAX_STEPS - 2;
/// How many layers of other images have their listings read.
const MAX_CANDIDATES: usize = 2 * MAX_DONORS;
/// Less is not worth the scattered reads.
const MIN_SHARED_BYTES: u64 = 1 << 20;
/// A donor is kept and pushed whole. So an image takes on a new one only to use at least one part in this many.
const MIN_SHARE_DIVISOR: u64 = 8;

/// A file that a step has to place.
pub struct NewFile<'a> {
    pub fingerprint: u64,
    pub data_bytes: u64,
    pub contents: &'a Contents,
}

/// A layer that may have some of a step's files.
pub struct Donor {
    layer: Layer,
    data: File,
    extents: Extents,
    /// Where the data of each of its files lies, by fingerprint.
    files: HashMap<u64, Vec<Run>>,
}

/// Chooses the donors for some files. `in_stack` has the layers that the image has already, and `room` says how many
/// others it may take on.
pub fn choose(
    work: &mut Work<'_>,
    files: &[NewFile<'_>],
    in_stack: &[LayerId],
    mut room: usize,
) -> Result<Vec<Donor>> {
    let mut candidates = Vec::new();
    for id in candidate_layers(work, files, in_stack)? {
        candidates.extend(Donor::open(work, id)?);
    }

    let mut uncovered: Vec<&NewFile<'_>> = files.iter().collect();
    let mut chosen = Vec::new();
    while let Some((index, shared_bytes)) = best_of(&candidates, &uncovered)
        && shared_bytes >= MIN_SHARED_BYTES
    {
        let donor = candidates.remove(index);
        if !in_stack.contains(&donor.id()) {
            if room == 0 || !donor.is_worth_taking_on(&uncovered)? {
                continue;
            }
            room -= 1;
        }
        uncovered.retain(|file| !donor.files.contains_key(&file.fingerprint));
        let lock = Layer::open(work.catalog.root(), donor.id())?;
        layers::keep_locked(work, lock);
        chosen.push(donor);
    }
    Ok(chosen)
}

/// The layers of the stack, and then those others whose largest files cover the most of these.
fn candidate_layers(
    work: &Work<'_>,
    files: &[NewFile<'_>],
    in_stack: &[LayerId],
) -> Result<Vec<LayerId>> {
    if files.iter().map(|file| file.data_bytes).sum::<u64>() < MIN_SHARED_BYTES {
        return Ok(Vec::new());
    }
    let mut covered: BTreeMap<LayerId, u64> = BTreeMap::new();
    for file in files {
        for id in work.catalog.layers_with_file(file.fingerprint)? {
            *covered.entry(id).or_default() += file.data_bytes;
        }
    }
    let mut others: Vec<LayerId> = covered
        .keys()
        .copied()
        .filter(|id| !in_stack.contains(id))
        .collect();
    others.sort_by_key(|id| Reverse(covered[id]));
    others.truncate(MAX_CANDIDATES);
    Ok([in_stack, &others].concat())
}

/// The index of the first candidate that has the most of these files, and their length.
fn best_of(candidates: &[Donor], files: &[&NewFile<'_>]) -> Option<(usize, u64)> {
    let shared_bytes = |donor: &Donor| -> u64 {
        let shared = files
            .iter()
            .filter(|file| donor.files.contains_key(&file.fingerprint));
        shared.map(|file| file.data_bytes).sum()
    };
    candidates
        .iter()
        .map(shared_bytes)
        .enumerate()
        .min_by_key(|&(_, bytes)| Reverse(bytes))
}

impl Donor {
    /// Returns `None` for a layer that is gone, or is damaged in a way that shows.
    fn open(work: &Work<'_>, id: LayerId) -> Result<Option<Self>> {
        let root = work.catalog.root();
        let Some(layer) = Layer::open_sealed(root, id)? else {
            return Ok(None);
        };
        if derived::digest_of(root, id)?.is_none() {
            return Ok(None);
        }
        let mut files = HashMap::new();
        for key in layer.listing_keys()? {
            if let Some(Ok(listing)) = layer.read_listing(key).as_deref().map(Listing::decode) {
                files.extend(
                    listing
                        .own_files()
                        .map(|file| (file.fingerprint, file.stored.clone())),
                );
            }
        }
        let contents = layer.contents()?;
        Ok(Some(Self {
            layer,
            data: contents.data,
            extents: contents.extents,
            files,
        }))
    }

    pub fn id(&self) -> LayerId {
        self.layer.id()
    }

    /// Whether it really has enough of these files. A fingerprint is only a lead, and copies of one file count once.
    fn is_worth_taking_on(&self, files: &[&NewFile<'_>]) -> Result<bool> {
        let wanted_bytes =
            MIN_SHARED_BYTES.max(self.extents.bytes(Content::Data) / MIN_SHARE_DIVISOR);
        let mut found_bytes = 0;
        let mut seen = HashSet::new();
        for file in files {
            if seen.insert(file.fingerprint)
                && self.find(file.fingerprint, file.contents)?.is_some()
            {
                found_bytes += file.data_bytes;
            }
            if found_bytes >= wanted_bytes {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// If the donor has every byte of a file, returns the file's blocks that are not zero, and where they lie in the
    /// donor. So neither a fingerprint nor a listing is ever trusted.
    pub fn find(&self, fingerprint: u64, contents: &Contents) -> Result<Option<Match>> {
        let Some(stored) = self.files.get(&fingerprint) else {
            return Ok(None);
        };
        if !stored
            .iter()
            .all(|&Run(extent)| self.extents.has_data(extent))
        {
            return Ok(None);
        }

        let mut unread = Unread::new(stored);
        let mut runs = Vec::new();
        let mut is_same = true;
        let mut buffer = Vec::new();
        contents.for_each_run(|run, bytes| {
            is_same = is_same && self.continues_with(&mut unread, bytes, &mut buffer);
            block::append(&mut runs, run);
            Ok(())
        })?;
        if !is_same || unread.take(1).is_some() {
            return Ok(None);
        }
        Ok(Some(Match {
            runs: runs.into_iter().map(Run).collect(),
            stored: stored.clone(),
        }))
    }

    /// Whether the next unread blocks hold these bytes. Blocks that cannot be read do not.
    fn continues_with(
        &self,
        unread: &mut Unread<'_>,
        mut bytes: &[u8],
        buffer: &mut Vec<u8>,
    ) -> bool {
        while !bytes.is_empty() {
            let Some(extent) = unread.take(whole_blocks(bytes.len())) else {
                return false;
            };
            let (expected, rest) = bytes.split_at(extent.bytes());
            buffer.resize(extent.bytes(), 0);
            if self
                .data
                .read_exact_at(buffer, extent.start.offset())
                .is_err()
                || buffer != expected
            {
                return false;
            }
            bytes = rest;
        }
        true
    }
}

/// A file that a donor has.
pub struct Match {
    /// The blocks of the file that are not zero.
    pub runs: Vec<Run>,
    /// Where they lie in the donor.
    pub stored: Vec<Run>,
}

/// Hands out the blocks of some runs, in order.
pub struct Unread<'a> {
    current: Extent,
    later: &'a [Run],
}

impl<'a> Unread<'a> {
    pub fn new(runs: &'a [Run]) -> Self {
        Self {
            current: Extent::default(),
            later: runs,
        }
    }

    /// The next blocks that lie in a row, up to this many.
    pub fn take(&mut self, max_blocks: u32) -> Option<Extent> {
        if self.current.is_empty() {
            let Run(next) = self.later.split_off_first()?;
            self.current = *next;
        }
        let taken = Extent::new(self.current.start, max_blocks.min(self.current.blocks()));
        self.current.start = taken.end;
        Some(taken)
    }
}
