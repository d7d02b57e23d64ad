//! Compares the files of two filesystems, path by path.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use snapblk_cache::{Code, Result};

use super::walk::{NamedFile, Walker, join, path_order};
use crate::image::ext4::FileType;
use crate::image::ext4::view::{OpenInode, Suspects, View};

/// How many pairs of files have their contents fetched together.
const CONTENTS_BATCH: usize = 16_384;
/// How many parts of those files are fetched together.
const PART_BATCH: usize = 4096;

/// How a path differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Only the new filesystem has it.
    Added,
    /// It has another type, mode, owner or extended attribute. Or it is no folder, and has other contents or another time.
    Modified,
    /// Only the old filesystem has it.
    Deleted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Changed(Change),
    /// Only a folder's time, or a file's number of links, is different.
    Touched,
    Same,
}

pub struct Compared {
    /// The file as the new filesystem has it, unless it was deleted.
    pub file: NamedFile,
    pub outcome: Outcome,
}

/// A path that both filesystems have.
struct Pair {
    old: OpenInode,
    new: NamedFile,
}

impl Pair {
    fn numbers(&self) -> (u32, u32) {
        (self.old.number, self.new.inode.number)
    }
}

/// The paths that had to be looked at, in [`path_order`]. They include the folders above each change, and all names of
/// each changed inode. The two disks must be equal outside `differing`.
pub fn compare<'a>(
    old: &mut View<'a>,
    new: &mut View<'a>,
    differing: &[Range<u64>],
) -> Result<Vec<Compared>> {
    let suspects = Suspects::find(old, new, differing)?;
    compare_suspects(old, new, &suspects)
}

/// Like [`compare`], but the paths also include all names of each file that the layer will have.
///
/// A file in a folder that has moved is as it was, so nothing but a walk of all folders leads to its other names.
pub fn compare_for_layer<'a>(
    old: &mut View<'a>,
    new: &mut View<'a>,
    differing: &[Range<u64>],
) -> Result<Vec<Compared>> {
    let suspects = Suspects::find(old, new, differing)?;
    let compared = compare_suspects(old, new, &suspects)?;
    if has_all_names(&compared) {
        return Ok(compared);
    }
    compare_suspects(old, new, &suspects.with_all_inodes())
}

fn has_all_names(compared: &[Compared]) -> bool {
    let mut names: HashMap<u32, u32> = HashMap::new();
    for Compared { file, outcome } in compared {
        if *outcome != Outcome::Changed(Change::Deleted) {
            *names.entry(file.inode.number).or_default() += 1;
        }
    }
    compared
        .iter()
        .filter(|one| {
            !matches!(
                one.outcome,
                Outcome::Same | Outcome::Changed(Change::Deleted)
            )
        })
        .map(|one| &one.file.inode)
        .all(|inode| inode.is_folder() || names[&inode.number] >= inode.fields.links().into())
}

fn compare_suspects<'a>(
    old: &mut View<'a>,
    new: &mut View<'a>,
    suspects: &Suspects,
) -> Result<Vec<Compared>> {
    let mut comparison = Comparison {
        readable_bytes: 2 * (old.size_bytes() + new.size_bytes()),
        old: Walker::new(old),
        new: Walker::new(new),
        suspects,
        deleted: Vec::new(),
        added: Vec::new(),
    };
    let pairs = comparison.pair_up()?;
    let outcomes = comparison.judge(&pairs)?;

    let mut compared = Vec::new();
    for (pair, outcome) in pairs.into_iter().zip(outcomes) {
        let file = pair.new;
        compared.push(Compared { file, outcome });
    }
    for (mut walker, names, change) in [
        (comparison.old, comparison.deleted, Change::Deleted),
        (comparison.new, comparison.added, Change::Added),
    ] {
        let files = walker.open(names)?;
        let outcome = Outcome::Changed(change);
        for file in walker.with_descendants(files)? {
            compared.push(Compared { file, outcome });
        }
    }
    compared.sort_by(|one, other| path_order(&one.file.path, &other.file.path));
    Ok(compared)
}

struct Comparison<'v, 'a> {
    old: Walker<'v, 'a>,
    new: Walker<'v, 'a>,
    suspects: &'v Suspects,
    /// The topmost paths that only one side has, with their inodes.
    deleted: Vec<(Vec<u8>, u32)>,
    added: Vec<(Vec<u8>, u32)>,
    /// How much more data may be compared. Through hard links, the same data could otherwise be read without end.
    readable_bytes: u64,
}

impl Comparison<'_, '_> {
    /// Goes down both trees at once, as far as they may differ.
    fn pair_up(&mut self) -> Result<Vec<Pair>> {
        let mut pairs = vec![Pair {
            old: self.old.root()?.inode,
            new: self.new.root()?,
        }];
        let mut level_start = 0;
        while level_start < pairs.len() {
            let children = self.children(&pairs[level_start..])?;
            level_start = pairs.len();
            pairs.extend(children);
        }
        Ok(pairs)
    }

    fn children(&mut self, level: &[Pair]) -> Result<Vec<Pair>> {
        let (mut old_folders, mut new_folders) = sides(level);
        old_folders.retain(|inode| inode.is_folder());
        new_folders.retain(|inode| inode.is_folder());
        let mut old_listings = self.old.listings(&old_folders)?.into_iter();
        let mut new_listings = self.new.listings(&new_folders)?.into_iter();

        let mut old_numbers = Vec::new();
        let mut new_names = Vec::new();
        for Pair { old, new } in level {
            // Where a folder has replaced a file, or a file a folder, the file counts as empty.
            let before = if old.is_folder() {
                old_listings.next()
            } else {
                None
            };
            let after = if new.inode.is_folder() {
                new_listings.next()
            } else {
                None
            };
            let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());

            for (name, number) in &before.entries {
                if after.find(name).is_none() {
                    self.deleted
                        .push((join(self.old.view, &new.path, name)?, *number));
                }
            }
            for (name, number) in &after.entries {
                match before.find(name) {
                    None => self
                        .added
                        .push((join(self.new.view, &new.path, name)?, *number)),
                    Some(old_number) if self.suspects.may_differ(old_number, *number) => {
                        old_numbers.push(old_number);
                        new_names.push((join(self.new.view, &new.path, name)?, *number));
                    }
                    Some(_) => {}
                }
            }
        }

        let old_inodes = self.old.view.inodes(&old_numbers)?;
        let pairs = old_inodes.into_iter().zip(self.new.open(new_names)?);
        Ok(pairs.map(|(old, new)| Pair { old, new }).collect())
    }

    /// Reads extended attributes, and then contents, only of the pairs in which nothing else differs.
    fn judge(&mut self, pairs: &[Pair]) -> Result<Vec<Outcome>> {
        let mut undecided = HashMap::new();
        for pair in pairs {
            if has_same_fields(&pair.old, &pair.new.inode) {
                undecided.insert(pair.numbers(), pair);
            }
        }
        let mut undecided = Vec::from_iter(undecided.into_values());
        undecided.sort_unstable_by_key(|pair| pair.numbers());

        let mut is_equal = HashMap::new();
        for batch in undecided.chunks(CONTENTS_BATCH) {
            let (old, new) = sides(batch.iter().copied());
            let xattrs = self
                .old
                .view
                .xattrs(&old)?
                .into_iter()
                .zip(self.new.view.xattrs(&new)?);
            let mut files = Vec::new();
            for (&pair, (old_xattrs, new_xattrs)) in batch.iter().zip(xattrs) {
                is_equal.insert(pair.numbers(), old_xattrs == new_xattrs);
                if old_xattrs == new_xattrs && !pair.old.is_folder() {
                    files.push(pair);
                }
            }
            let numbers = files.iter().map(|pair| pair.numbers());
            is_equal.extend(numbers.zip(self.have_same_contents(&files)?));
        }

        let outcome = |pair: &Pair| {
            let (old, new) = (&pair.old.fields, &pair.new.inode.fields);
            if is_equal.get(&pair.numbers()) != Some(&true) {
                Outcome::Changed(Change::Modified)
            } else if old.modified() != new.modified() || old.links() != new.links() {
                Outcome::Touched
            } else {
                Outcome::Same
            }
        };
        Ok(pairs.iter().map(outcome).collect())
    }

    fn have_same_contents(&mut self, pairs: &[&Pair]) -> Result<Vec<bool>> {
        let (old, new) = sides(pairs.iter().copied());
        let old = self.old.view.contents(&old)?;
        let new = self.new.view.contents(&new)?;
        let suspects = self.suspects;
        let mut parts = (0..pairs.len()).flat_map(|file| {
            let parts = suspects.parts_to_compare(&old[file], &new[file]);
            parts.map(move |part| (file, part))
        });

        let mut is_equal = vec![true; pairs.len()];
        loop {
            let undecided = parts.by_ref().filter(|&(file, _)| is_equal[file]);
            let batch = Vec::from_iter(undecided.take(PART_BATCH));
            if batch.is_empty() {
                return Ok(is_equal);
            }
            self.old
                .view
                .prefetch_parts(batch.iter().map(|(file, part)| (&old[*file], part.clone())))?;
            self.new
                .view
                .prefetch_parts(batch.iter().map(|(file, part)| (&new[*file], part.clone())))?;

            for (file, part) in batch {
                self.count_compared(part.end - part.start)?;
                if is_equal[file] {
                    let before = self.old.view.read(&old[file], part.clone())?;
                    is_equal[file] = before == self.new.view.read(&new[file], part)?;
                }
            }
        }
    }

    fn count_compared(&mut self, bytes: u64) -> Result<()> {
        self.readable_bytes = self.readable_bytes.checked_sub(bytes).ok_or_else(|| {
            Code::Unsupported.error(
                "its hard links would have the same data compared too often; compare two exported tars instead",
            )
        })?;
        Ok(())
    }
}

fn sides<'p>(
    pairs: impl IntoIterator<Item = &'p Pair>,
) -> (Vec<&'p OpenInode>, Vec<&'p OpenInode>) {
    pairs
        .into_iter()
        .map(|pair| (&pair.old, &pair.new.inode))
        .unzip()
}

fn has_same_fields(old: &OpenInode, new: &OpenInode) -> bool {
    let access = |inode: &OpenInode| {
        let fields = &inode.fields;
        (
            inode.file_type,
            fields.permissions(),
            fields.uid(),
            fields.gid(),
        )
    };
    if access(old) != access(new) {
        return false;
    }
    let (file_type, old, new) = (old.file_type, &old.fields, &new.fields);
    match file_type {
        FileType::Folder => true,
        FileType::CharacterDevice | FileType::BlockDevice => {
            old.modified() == new.modified() && old.device() == new.device()
        }
        _ => old.modified() == new.modified() && old.size_bytes() == new.size_bytes(),
    }
}
