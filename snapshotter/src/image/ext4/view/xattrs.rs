//! Reads the extended attributes of files.

use snapblk_cache::Result;

use super::open::{OpenInode, View};
use crate::image::ext4::damage::damaged;
use crate::image::ext4::xattr::{self, Found, Value};
use crate::image::node::Xattr;

/// Linux has the same limit.
const MAX_VALUE_BYTES: u64 = 64 << 10;
/// About what an attribute takes in memory, apart from its name and its value.
const XATTR_BYTES: usize = 64;

impl View<'_> {
    /// The attributes of each file, in the order of their names.
    pub fn xattrs(&mut self, inodes: &[&OpenInode]) -> Result<Vec<Vec<Xattr>>> {
        let mut lists = Vec::new();
        let mut owners = Vec::new();
        let mut blocks = Vec::new();
        for (position, inode) in inodes.iter().enumerate() {
            lists.push(self.read_values(&xattr::decode_in_inode(&inode.xattr_space)?)?);
            if let Some(block) = inode.fields.xattr_block() {
                owners.push(position);
                blocks.push(block);
            }
        }
        self.visit_blocks(&blocks, |view, at, bytes| {
            lists[owners[at]].extend(view.read_values(&xattr::decode_block(bytes)?)?);
            Ok(())
        })?;

        for list in &mut lists {
            list.sort_by(|one, other| one.name.cmp(&other.name));
        }
        Ok(lists)
    }

    fn read_values(&mut self, found: &[Found<'_>]) -> Result<Vec<Xattr>> {
        let mut xattrs = Vec::new();
        for found in found {
            let value = match found.value {
                Value::Here(value) => value.to_vec(),
                Value::InInode(number) => self.read_long_value(number)?,
            };
            self.spend(XATTR_BYTES + value.len())?;
            if let Some(xattr) = found.with_value(&value)? {
                self.spend(xattr.name.len())?;
                xattrs.push(xattr);
            }
        }
        Ok(xattrs)
    }

    fn read_long_value(&mut self, number: u32) -> Result<Vec<u8>> {
        let inode = self.inode(number)?;
        if !inode.fields.is_xattr_value() || inode.fields.size_bytes() > MAX_VALUE_BYTES {
            return Err(damaged("an extended attribute has an impossible value"));
        }
        let contents = self.contents_of(&inode)?;
        self.read(&contents, 0..contents.size_bytes)
    }
}
