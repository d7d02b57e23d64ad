//! What the device holds of one file, and what it may yet be given.
//!
//! The real file plays the page cache. Until a sync, each sector of a dirty page may reach the device in
//! any version that it has had since the last one, or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use fastrand::Rng;
use rustix::fs::{SeekFrom, seek};
use snapblk_cache::model::block::{BLOCK_BYTES, ZERO_BLOCK};

use super::promises::SECTOR_BYTES;

const PAGE_BYTES: u64 = BLOCK_BYTES as u64;

/// `None` is a hole.
type Page = Option<Rc<[u8; BLOCK_BYTES]>>;

#[derive(Clone, Default, PartialEq)]
struct Image {
    pages: BTreeMap<u64, Rc<[u8; BLOCK_BYTES]>>,
    length: u64,
}

impl Image {
    fn get(&self, number: u64) -> Page {
        self.pages.get(&number).cloned()
    }

    fn set(&mut self, number: u64, page: Page) {
        match page {
            Some(page) => self.pages.insert(number, page),
            None => self.pages.remove(&number),
        };
    }
}

/// Which version of each dirty page the device is left with.
#[derive(Clone, Copy)]
enum Survivor {
    Oldest,
    Newest,
    Any,
    /// Each sector comes from any version.
    Torn,
}

impl Survivor {
    const ALL: [Self; 4] = [Self::Oldest, Self::Newest, Self::Any, Self::Torn];

    fn choose(self, versions: &[Page], random: &mut Rng) -> Page {
        match self {
            Self::Oldest => versions[0].clone(),
            Self::Newest => versions[versions.len() - 1].clone(),
            Self::Any => random.choice(versions).unwrap().clone(),
            Self::Torn => {
                let mut torn = [0; BLOCK_BYTES];
                for start in (0..BLOCK_BYTES).step_by(SECTOR_BYTES) {
                    let sector = start..start + SECTOR_BYTES;
                    let version = random.choice(versions).unwrap();
                    let bytes = version.as_deref().unwrap_or(&ZERO_BLOCK);
                    torn[sector.clone()].copy_from_slice(&bytes[sector]);
                }
                Some(Rc::new(torn))
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Contents {
    cached: Image,
    durable: Image,
    /// The versions of each dirty page, oldest first.
    dirty: BTreeMap<u64, Vec<Page>>,
}

impl Contents {
    /// Notes a write, which dirties its pages even if it changes no byte.
    pub fn wrote(&mut self, file: BorrowedFd<'_>, bytes: Range<u64>) {
        self.cached.length = self.cached.length.max(bytes.end);
        for number in pages(bytes) {
            self.change(number, read(file, number));
        }
    }

    /// Finds what has changed without a write: by a store to a mapping, a punched hole or a new length.
    pub fn observe(&mut self, file: BorrowedFd<'_>) {
        let allocated = allocated_pages(file);
        let known: BTreeSet<u64> = self.cached.pages.keys().copied().collect();
        for &number in allocated.union(&known) {
            let page = if allocated.contains(&number) {
                read(file, number)
            } else {
                None
            };
            if page != self.cached.get(number) {
                self.change(number, page);
            }
        }
        self.cached.length = seek(file, SeekFrom::End(0)).unwrap();
    }

    /// Writes the dirty pages, and only those: one that a failed sync has dropped stays lost.
    pub fn sync(&mut self) {
        for number in std::mem::take(&mut self.dirty).into_keys() {
            self.durable.set(number, self.cached.get(number));
        }
        self.durable.length = self.cached.length;
    }

    /// Writes some of what is dirty, and calls all of it clean, as a failed sync and a power cut do.
    pub fn write_back_some(&mut self, random: &mut Rng) {
        let survivor = random.choice(Survivor::ALL).unwrap();
        for (number, mut versions) in std::mem::take(&mut self.dirty) {
            versions.insert(0, self.durable.get(number));
            self.durable.set(number, survivor.choose(&versions, random));
        }
        if self.durable.length != self.cached.length && random.bool() {
            self.durable.length = self.cached.length;
        }
    }

    /// Whether the real file is what the device holds.
    pub fn is_durable(&self) -> bool {
        self.cached == self.durable
    }

    /// Fills an empty file with what the device holds.
    pub fn restore(&self, file: &File) {
        for (number, page) in &self.durable.pages {
            file.write_all_at(&page[..], number * PAGE_BYTES).unwrap();
        }
        file.set_len(self.durable.length).unwrap();
    }

    fn change(&mut self, number: u64, page: Page) {
        self.dirty.entry(number).or_default().push(page.clone());
        self.cached.set(number, page);
    }
}

fn allocated_pages(file: BorrowedFd<'_>) -> BTreeSet<u64> {
    let mut allocated = BTreeSet::new();
    let mut end = 0;
    while let Ok(start) = seek(file, SeekFrom::Data(end)) {
        end = seek(file, SeekFrom::Hole(start)).unwrap();
        allocated.extend(pages(start..end));
    }
    allocated
}

fn pages(bytes: Range<u64>) -> Range<u64> {
    bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)
}

fn read(file: BorrowedFd<'_>, number: u64) -> Page {
    let mut page = [0; BLOCK_BYTES];
    rustix::io::pread(file, &mut page, number * PAGE_BYTES).unwrap();
    Some(Rc::new(page))
}
