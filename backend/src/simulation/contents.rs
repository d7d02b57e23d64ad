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
        pages(bytes).for_each(|number| self.change(number, read(file, number)));
    }

    /// Finds what has changed without a write: by a store to a mapping, a punched hole or a new length.
    pub fn observe(&mut self, file: BorrowedFd<'_>) {
        let (mut allocated, mut at) = (BTreeSet::new(), 0);
        while let Ok(start) = seek(file, SeekFrom::Data(at)) {
            at = seek(file, SeekFrom::Hole(start)).unwrap();
            allocated.extend(pages(start..at));
        }
        for number in &allocated | &self.cached.pages.keys().copied().collect() {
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
        let manner = random.u8(..4);
        for (number, mut versions) in std::mem::take(&mut self.dirty) {
            versions.insert(0, self.durable.get(number));
            let page = match manner {
                0 => versions[0].clone(),
                1 => versions[versions.len() - 1].clone(),
                2 => random.choice(&versions).unwrap().clone(),
                _ => {
                    let mut torn = [0; BLOCK_BYTES];
                    for at in (0..BLOCK_BYTES).step_by(512) {
                        let version = random
                            .choice(&versions)
                            .unwrap()
                            .as_deref()
                            .unwrap_or(&ZERO_BLOCK);
                        torn[at..at + 512].copy_from_slice(&version[at..at + 512]);
                    }
                    Some(Rc::new(torn))
                }
            };
            self.durable.set(number, page);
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

fn pages(bytes: Range<u64>) -> Range<u64> {
    bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)
}

fn read(file: BorrowedFd<'_>, number: u64) -> Page {
    let mut page = [0; BLOCK_BYTES];
    rustix::io::pread(file, &mut page, number * PAGE_BYTES).unwrap();
    Some(Rc::new(page))
}
