//! Reads the names in folders.

use snapblk_cache::Result;

use super::contents::{Contents, pieces};
use super::open::{OpenInode, View};
use crate::image::ext4::damage::damaged;
use crate::image::ext4::directory;
use crate::image::ext4::inode::MAP_BYTES;
use crate::image::node::Bytes;

/// About what an entry takes in memory, apart from its name.
const ENTRY_BYTES: usize = 48;
/// What a block costs even if it is empty, so that no folder can be read for ever.
const BLOCK_COST_BYTES: usize = 512;

#[derive(Default)]
pub struct Listing {
    /// The inode of `..`.
    pub parent: u32,
    /// Each name but `.` and `..`, with its inode, in order.
    pub entries: Vec<(Bytes, u32)>,
}

impl Listing {
    pub fn find(&self, name: &[u8]) -> Option<u32> {
        let found = self
            .entries
            .binary_search_by(|(other, _)| (**other).cmp(name));
        found.ok().map(|position| self.entries[position].1)
    }
}

impl View<'_> {
    pub fn listing(&mut self, folder: &OpenInode) -> Result<Listing> {
        Ok(self.listings(&[folder])?.swap_remove(0))
    }

    pub fn listings(&mut self, folders: &[&OpenInode]) -> Result<Vec<Listing>> {
        let contents = self.contents(folders)?;
        self.prefetch(&contents)?;
        contents
            .iter()
            .map(|folder| self.read_listing(folder))
            .collect()
    }

    fn read_listing(&mut self, folder: &Contents) -> Result<Listing> {
        let mut listing = Listing::default();
        if let Some((map, rest)) = folder.inline.split_at_checked(MAP_BYTES) {
            // A folder that lies in its inode has only the number of its parent, in place of `.` and `..`.
            let (parent, entries) = map.split_first_chunk().expect("a map has 60 bytes");
            listing.parent = u32::from_le_bytes(*parent);
            self.add_entries(&mut listing, entries)?;
            self.add_entries(&mut listing, rest)?;
        } else {
            for data in folder.data() {
                for block in pieces(data, self.reader.block_bytes) {
                    let bytes = self.read(folder, block)?;
                    self.add_entries(&mut listing, &bytes)?;
                }
            }
        }

        listing.entries.sort_unstable();
        let mut pairs = listing.entries.array_windows();
        if pairs.any(|[(earlier, _), (later, _)]| earlier == later) {
            return Err(damaged("a folder has the same name twice"));
        }
        Ok(listing)
    }

    fn add_entries(&mut self, listing: &mut Listing, block: &[u8]) -> Result<()> {
        self.spend(BLOCK_COST_BYTES)?;
        for entry in directory::decode_block(block)? {
            self.spend(ENTRY_BYTES + entry.name.len())?;
            match entry.name {
                b"." => {}
                b".." => listing.parent = entry.inode,
                _ if entry.inode < self.reader.first_free_inode() => {
                    return Err(damaged(
                        "a name leads to the root, or to another reserved inode",
                    ));
                }
                name => listing.entries.push((name.into(), entry.inode)),
            }
        }
        Ok(())
    }
}
