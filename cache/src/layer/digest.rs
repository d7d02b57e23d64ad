//! The hash of a layer's data, which is recorded some time after the layer is sealed.
//!
//! The file is never synced, and carries its own checksum. One that a crash has torn counts as none.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{Mode, OFlags};

use super::file_names::DIGEST;
use super::folder::Layer;
use crate::Result;
use crate::model::format::{self, u32_at};

const HASH_AT: usize = format::PREAMBLE_BYTES + 4;

/// The BLAKE3 of the hashes of a layer's frames, so that a VHS index gives it without a look at the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    /// The data blocks in each frame.
    pub frame_blocks: u32,
    /// The hash.
    pub hash: blake3::Hash,
}

impl Digest {
    fn encode(self) -> Vec<u8> {
        let mut bytes = [
            &format::DIGEST.preamble()[..],
            &self.frame_blocks.to_le_bytes(),
            self.hash.as_bytes(),
        ]
        .concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        bytes
    }
}

/// Where a layer's digest is kept. It holds no lock on the layer.
#[derive(Debug)]
pub struct DigestFile {
    folder: File,
}

impl Layer {
    /// Where this layer's digest is kept.
    pub fn digest_file(&self) -> Result<DigestFile> {
        Ok(DigestFile {
            folder: File::open(&self.path)?,
        })
    }
}

impl DigestFile {
    /// The digest, if one is on record.
    pub fn read(&self) -> Option<Digest> {
        let mut bytes = [0; HASH_AT + 2 * blake3::OUT_LEN];
        self.open(OFlags::RDONLY)?.read_exact(&mut bytes).ok()?;
        let hash = blake3::Hash::from_slice(&bytes[HASH_AT..][..blake3::OUT_LEN]).ok()?;
        Some(Digest {
            frame_blocks: u32_at(&bytes, format::PREAMBLE_BYTES),
            hash,
        })
        .filter(|digest| digest.encode() == bytes)
    }

    /// Records the digest, if there is room and the layer is still there.
    pub fn write(&self, digest: Digest) {
        self.open(OFlags::WRONLY | OFlags::CREATE)
            .map(|mut file| file.write_all(&digest.encode()));
    }

    fn open(&self, flags: OFlags) -> Option<File> {
        rustix::fs::openat(
            &self.folder,
            DIGEST,
            flags | OFlags::CLOEXEC,
            Mode::from_raw_mode(0o666),
        )
        .ok()
        .map(File::from)
    }
}
