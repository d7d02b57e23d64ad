//! Works out, from the blocks in which two disks may differ, which of their files may differ.
//!
//! ext4 points only downwards: from a name to an inode, and from an inode to blocks. This goes the other way.
//!
//! 1. A changed block of an inode table gives the inodes that have changed.
//! 2. Those inodes own nearly all other changed blocks that are in use. Only if one is left over, as after an
//!    overwrite that kept the file's times, are all inodes read to find its owner.
//! 3. A changed file's names are sought in the changed folders, then in those with nearby inodes, and then in all,
//!    until there are as many as it has links.
//! 4. `..` leads from each folder to the root.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use rangemap::RangeSet;
use snapblk_cache::Result;
use snapblk_cache::model::block::index;

use super::contents::{Contents, pieces};
use super::open::{OpenInode, View};
use crate::image::device::Device;
use crate::image::ext4::inode::ROOT_INODE;

/// How much of the inode tables is in memory at a time.
const INODE_BATCH_BYTES: u64 = 8 << 20;
/// What an inode costs that is only looked at.
const SCANNED_INODE_BYTES: usize = 16;
/// How many folders before a file's inode are searched for its name, in each round.
const SEARCH_WIDTHS: [usize; 3] = [1, 8, 64];
/// How many of the other folders are searched at a time.
const FOLDER_BATCH: usize = 1024;
const COMPARED_BYTES: u64 = 256 << 10;

/// What may differ between two filesystems. All else is equal.
pub struct Suspects {
    /// The inodes of the new filesystem that may have changed, or have something below them that may have. `None`
    /// stands for all of them.
    inodes: Option<HashSet<u32>>,
    /// The bytes of the disk that may read differently, once both journals are replayed.
    bytes: RangeSet<u64>,
}

impl Suspects {
    /// The two disks must be equal outside `differing`.
    pub fn find(old: &mut View<'_>, new: &mut View<'_>, differing: &[Range<u64>]) -> Result<Self> {
        let bytes = differing_after_replay(old, new, differing);
        let layout = |view: &View<'_>| {
            let reader = &view.reader;
            (
                reader.offset,
                reader.block_bytes,
                reader.inode_bytes(),
                reader.inodes_per_group(),
            )
        };
        if layout(old) != layout(new) || !old.reader.is_consistent() || !new.reader.is_consistent()
        {
            return Ok(Self {
                inodes: None,
                bytes,
            });
        }

        let changed_blocks = blocks_touching(new, &bytes);
        let mut search = Search {
            internal: new.reader.internal_inodes(),
            view: new,
            unexplained_blocks: changed_blocks.clone(),
            changed_blocks,
            suspects: HashSet::new(),
            changed_folders: Vec::new(),
            unnamed: BTreeMap::new(),
            searched_folders: HashSet::new(),
        };
        search.find_changed_inodes(old)?;
        search.find_other_owners()?;
        search.find_names()?;
        search.add_ancestors()?;
        let inodes = Some(search.suspects);
        Ok(Self { inodes, bytes })
    }

    pub fn with_all_inodes(self) -> Self {
        Self {
            inodes: None,
            ..self
        }
    }

    /// Whether a name that led to the inode `old`, and now leads to `new`, may show a change or have one below it.
    pub fn may_differ(&self, old: u32, new: u32) -> bool {
        old != new
            || self
                .inodes
                .as_ref()
                .is_none_or(|inodes| inodes.contains(&new))
    }

    /// The parts of two files of one size that must be read to tell whether the files are equal.
    pub fn parts_to_compare<'s>(
        &'s self,
        old: &'s Contents,
        new: &'s Contents,
    ) -> impl Iterator<Item = Range<u64>> + 's {
        let data = RangeSet::from_iter(old.data().into_iter().chain(new.data()));
        let parts = data
            .into_iter()
            .flat_map(|data| pieces(data, COMPARED_BYTES));
        parts.filter(|part| {
            !old.has_same_place(new, part)
                || new
                    .on_disk(part.clone())
                    .any(|bytes| self.bytes.overlaps(&bytes))
        })
    }
}

impl View<'_> {
    /// Fetches some parts of files together.
    pub fn prefetch_parts<'c>(
        &mut self,
        parts: impl IntoIterator<Item = (&'c Contents, Range<u64>)>,
    ) -> Result<()> {
        let ranges = parts
            .into_iter()
            .flat_map(|(file, part)| file.on_disk(part));
        self.device.prefetch(&Vec::from_iter(ranges))
    }
}

fn differing_after_replay(
    old: &View<'_>,
    new: &View<'_>,
    differing: &[Range<u64>],
) -> RangeSet<u64> {
    let on_disk = RangeSet::from_iter(differing.iter().cloned());
    let mut bytes = on_disk.clone();
    for (one, other) in [
        (&old.device.logged, &new.device.logged),
        (&new.device.logged, &old.device.logged),
    ] {
        for (&home, copy) in one {
            if other.get(&home) != Some(copy) || on_disk.overlaps(&copy.bytes) {
                bytes.insert(home..home + (copy.bytes.end - copy.bytes.start));
            }
        }
    }
    bytes
}

/// The filesystem's blocks that have any of these bytes of the disk.
fn blocks_touching(view: &View<'_>, bytes: &RangeSet<u64>) -> RangeSet<u64> {
    let reader = &view.reader;
    let mut blocks = RangeSet::new();
    for range in bytes.overlapping(reader.bytes_of(&(0..reader.blocks))) {
        let start = range.start.saturating_sub(reader.offset) / reader.block_bytes;
        let end = (range.end - reader.offset).div_ceil(reader.block_bytes);
        blocks.insert(start..end.min(reader.blocks));
    }
    blocks
}

struct Search<'v, 'a> {
    /// The new filesystem.
    view: &'v mut View<'a>,
    internal: Vec<u32>,
    changed_blocks: RangeSet<u64>,
    /// Those of them whose use is not known yet.
    unexplained_blocks: RangeSet<u64>,
    suspects: HashSet<u32>,
    changed_folders: Vec<u32>,
    /// The changed files, and how many of each one's names are yet to be found.
    unnamed: BTreeMap<u32, u16>,
    searched_folders: HashSet<u32>,
}

impl Search<'_, '_> {
    /// Compares the inodes in the changed blocks of the tables.
    fn find_changed_inodes(&mut self, old: &mut View<'_>) -> Result<()> {
        let has_moved = |view: &View<'_>, group: usize| {
            let table = &view.groups[group].inode_table;
            old.groups
                .get(group)
                .is_none_or(|before| before.inode_table != *table)
        };
        let mut groups = Vec::from_iter(0..self.view.groups.len());
        groups.retain(|&group| {
            has_moved(self.view, group)
                || self
                    .changed_blocks
                    .overlaps(&self.view.groups[group].inode_table)
        });

        let mut numbers = self.used_inodes(&groups)?;
        numbers.retain(|&number| {
            let place = self.view.place_of_inode(number);
            has_moved(self.view, self.group_of(number))
                || place.is_some_and(|(block, _)| self.changed_blocks.contains(&block))
        });
        numbers.extend(&self.internal);

        for batch in numbers.chunks(self.batch_inodes()) {
            let before = old.inodes_if_used(batch)?;
            let after = self.view.inodes_if_used(batch)?;
            let mut inodes = Vec::new();
            for (before, after) in before.iter().zip(after) {
                let Some(after) = after else { continue };
                let is_same = before.as_ref().is_some_and(|before| {
                    before.fields.equals_but_for_access(&after.fields)
                        && before.xattr_space == after.xattr_space
                });
                if !is_same {
                    self.suspect(&after);
                }
                inodes.push(after);
            }
            self.check_blocks_of(&inodes)?;
        }
        Ok(())
    }

    /// Finds the files whose blocks have changed while their inodes have not.
    fn find_other_owners(&mut self) -> Result<()> {
        for block in self.view.reader.header_blocks()? {
            self.unexplained_blocks.remove(block..block + 1);
        }
        for table in self.view.groups.iter().flat_map(|group| group.tables()) {
            self.unexplained_blocks.remove(table);
        }
        self.explain_free_blocks()?;
        if self.unexplained_blocks.is_empty() {
            return Ok(());
        }

        let numbers = self.used_inodes(&Vec::from_iter(0..self.view.groups.len()))?;
        for batch in numbers.chunks(self.batch_inodes()) {
            let inodes = Vec::from_iter(self.view.inodes_if_used(batch)?.into_iter().flatten());
            self.check_blocks_of(&inodes)?;
            if self.unexplained_blocks.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn explain_free_blocks(&mut self) -> Result<()> {
        let mut spans = Vec::new();
        let mut bitmaps = Vec::new();
        for group in &self.view.groups {
            if !group.has_bitmap {
                self.unexplained_blocks.remove(group.blocks.clone());
            } else if self.unexplained_blocks.overlaps(&group.blocks) {
                spans.push(group.blocks.clone());
                bitmaps.push(group.block_bitmap.start);
            }
        }

        let mut in_use = RangeSet::new();
        self.view.visit_blocks(&bitmaps, |view, at, bitmap| {
            let span = &spans[at];
            for range in self.unexplained_blocks.overlapping(span) {
                let blocks = Vec::from_iter(range.start.max(span.start)..range.end.min(span.end));
                let is_used = |block: &u64| is_set(bitmap, block - span.start);
                for run in blocks.chunk_by(|one, next| is_used(one) == is_used(next)) {
                    if is_used(&run[0]) {
                        view.spend(size_of::<Range<u64>>() * 2)?;
                        in_use.insert(run[0]..run[0] + run.len() as u64);
                    }
                }
            }
            Ok(())
        })?;
        self.unexplained_blocks = in_use;
        Ok(())
    }

    /// Suspects each of these inodes that has a changed block.
    fn check_blocks_of(&mut self, inodes: &[OpenInode]) -> Result<()> {
        let inodes = Vec::from_iter(inodes.iter().filter(|inode| {
            // The other reserved inodes have maps that are not a file's.
            self.can_have_name(inode.number) || self.internal.contains(&inode.number)
        }));
        for (inode, contents) in inodes.iter().zip(self.view.map(&inodes)?) {
            let xattr_block = inode.fields.xattr_block().map(|block| block..block + 1);
            for blocks in contents.blocks.into_iter().chain(xattr_block) {
                if self.changed_blocks.overlaps(&blocks) {
                    self.unexplained_blocks.remove(blocks);
                    self.suspect(inode);
                }
            }
        }
        Ok(())
    }

    fn suspect(&mut self, inode: &OpenInode) {
        let has_name = self.can_have_name(inode.number) && !inode.fields.is_xattr_value();
        if !has_name || !self.suspects.insert(inode.number) {
            return;
        }
        if inode.is_folder() {
            self.changed_folders.push(inode.number);
        } else {
            self.unnamed.insert(inode.number, inode.fields.links());
        }
    }

    fn can_have_name(&self, number: u32) -> bool {
        number == ROOT_INODE
            || (number >= self.view.reader.first_free_inode() && !self.internal.contains(&number))
    }

    /// Suspects every folder that has a name of a changed file.
    fn find_names(&mut self) -> Result<()> {
        self.search_folders(self.changed_folders.clone())?;

        // A file's inode is usually not far after its folder's, in the same group or the next.
        let own_groups = self.unnamed.keys().map(|&file| self.group_of(file));
        let near_groups =
            BTreeSet::from_iter(own_groups.flat_map(|own| [own.saturating_sub(1), own]));
        let mut folders = self.folders_in(&Vec::from_iter(near_groups.iter().copied()))?;
        for width in SEARCH_WIDTHS {
            let mut near = Vec::new();
            let ends = self
                .unnamed
                .keys()
                .map(|file| folders.partition_point(|folder| folder < file));
            for end in BTreeSet::from_iter(ends) {
                near.extend(&folders[end.saturating_sub(width)..end]);
            }
            self.search_folders(near)?;
        }
        if self.unnamed.is_empty() {
            return Ok(());
        }

        let far_groups = (0..self.view.groups.len()).filter(|group| !near_groups.contains(group));
        folders.extend(self.folders_in(&Vec::from_iter(far_groups))?);
        for batch in folders.chunks(FOLDER_BATCH) {
            self.search_folders(batch.to_vec())?;
        }
        Ok(())
    }

    fn search_folders(&mut self, mut numbers: Vec<u32>) -> Result<()> {
        if self.unnamed.is_empty() {
            return Ok(());
        }
        numbers.retain(|&number| self.searched_folders.insert(number));
        let folders = self.view.inodes(&numbers)?;
        let listings = self.view.listings(&Vec::from_iter(&folders))?;
        for (&folder, listing) in numbers.iter().zip(listings) {
            for (_, file) in listing.entries {
                let Some(missing_names) = self.unnamed.get_mut(&file) else {
                    continue;
                };
                *missing_names -= 1;
                if *missing_names == 0 {
                    self.unnamed.remove(&file);
                }
                if self.suspects.insert(folder) {
                    self.changed_folders.push(folder);
                }
            }
        }
        Ok(())
    }

    fn add_ancestors(&mut self) -> Result<()> {
        let mut level = std::mem::take(&mut self.changed_folders);
        while !level.is_empty() {
            let folders = self.view.inodes(&level)?;
            let listings = self.view.listings(&Vec::from_iter(&folders))?;
            level = listings.iter().map(|listing| listing.parent).collect();
            level.retain(|&parent| self.suspects.insert(parent));
        }
        Ok(())
    }

    /// The folders whose inodes lie in these groups, in order.
    fn folders_in(&mut self, groups: &[usize]) -> Result<Vec<u32>> {
        let mut folders = Vec::new();
        for batch in self.used_inodes(groups)?.chunks(self.batch_inodes()) {
            let inodes = self.view.inodes_if_used(batch)?.into_iter().flatten();
            folders.extend(
                inodes
                    .filter(OpenInode::is_folder)
                    .map(|folder| folder.number),
            );
        }
        Ok(folders)
    }

    /// The inodes that the bitmaps of these groups call used. The rest of a table may never have been written.
    fn used_inodes(&mut self, groups: &[usize]) -> Result<Vec<u32>> {
        let mut groups = groups.to_vec();
        groups.retain(|&group| self.view.groups[group].has_inode_bitmap);
        let bitmap_of = |&group: &usize| self.view.groups[group].inode_bitmap.start;
        let bitmaps = Vec::from_iter(groups.iter().map(bitmap_of));

        let mut numbers = Vec::new();
        self.view.visit_blocks(&bitmaps, |view, at, bitmap| {
            let per_group = view.reader.inodes_per_group();
            let first = groups[at] as u64 * per_group + 1;
            let count_before = numbers.len();
            let used = (0..per_group).filter(|&bit| is_set(bitmap, bit));
            numbers.extend(used.map(|bit| (first + bit) as u32));
            view.spend((numbers.len() - count_before) * SCANNED_INODE_BYTES)
        })?;
        Ok(numbers)
    }

    fn batch_inodes(&self) -> usize {
        index(INODE_BATCH_BYTES / self.view.reader.inode_bytes())
    }

    fn group_of(&self, inode: u32) -> usize {
        index(u64::from(inode - 1) / self.view.reader.inodes_per_group())
    }
}

fn is_set(bitmap: &[u8], bit: u64) -> bool {
    bitmap[index(bit / 8)] & (1 << (bit % 8)) != 0
}
