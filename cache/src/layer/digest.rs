//! The hash of a layer's data, which is recorded some time after the layer is sealed.
//!
//! ```text
//!   0  preamble
//!  64  the number of blocks in each frame
//!  68  the hash
//! 100  the BLAKE3 of all that comes before
//! ```
//!
//! The file is never synced. If a crash tears it, its checksum fails, and the layer counts as
//! having no digest.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::{Mode, OFlags};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::file_names::DIGEST;
use super::folder::Layer;
use crate::Result;
use crate::model::extents::Extents;
use crate::model::format::{self, PREAMBLE_BYTES};
use crate::model::id::LayerId;

/// The BLAKE3 of the hashes of a layer's frames. A VHS index lists those hashes, so the digest of
/// an object can be computed without reading its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    /// The number of data blocks in each frame.
    pub frame_blocks: u32,
    /// The hash.
    pub hash: blake3::Hash,
}

/// The whole file.
#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    preamble: [u8; PREAMBLE_BYTES],
    frame_blocks: U32,
    hash: [u8; blake3::OUT_LEN],
    checksum: [u8; blake3::OUT_LEN],
}

impl Digest {
    /// The ID that an imported layer with this digest and these extents has on every host.
    pub fn derive_id(self, extents: &Extents) -> Result<LayerId> {
        let mut hasher = blake3::Hasher::new_derive_key("snapblk imported layer");
        hasher.update(&self.frame_blocks.to_le_bytes());
        hasher.update(self.hash.as_bytes());
        hasher.update(&extents.to_file()?);
        Ok(LayerId::from_hash(hasher.finalize()))
    }

    fn encode(self) -> Encoded {
        let mut encoded = Encoded {
            preamble: format::DIGEST.preamble(),
            frame_blocks: U32::new(self.frame_blocks),
            hash: self.hash.into(),
            checksum: [0; _],
        };
        let checked = &encoded.as_bytes()[..std::mem::offset_of!(Encoded, checksum)];
        encoded.checksum = blake3::hash(checked).into();
        encoded
    }

    fn decode(encoded: &Encoded) -> Option<Self> {
        let digest = Self {
            frame_blocks: encoded.frame_blocks.get(),
            hash: encoded.hash.into(),
        };
        // Encoding it again checks both the preamble and the checksum.
        if digest.encode() != *encoded {
            return None;
        }
        Some(digest)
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
        let folder = File::open(&self.path)?;
        Ok(DigestFile { folder })
    }
}

impl DigestFile {
    /// The digest, if a sound one has been recorded.
    pub fn read(&self) -> Option<Digest> {
        let mut file = self.open(OFlags::RDONLY).ok()?;
        let mut encoded = Encoded::new_zeroed();
        file.read_exact(encoded.as_mut_bytes()).ok()?;
        Digest::decode(&encoded)
    }

    /// Records the digest, if there is room and the layer is still there.
    pub fn write(&self, digest: Digest) {
        if let Ok(mut file) = self.open(OFlags::WRONLY | OFlags::CREATE) {
            // A file that is cut short counts as no digest, and the layer can be hashed again.
            let _ = file.write_all(digest.encode().as_bytes());
        }
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let mode = Mode::from_raw_mode(0o666);
        let file = rustix::fs::openat(&self.folder, DIGEST, flags | OFlags::CLOEXEC, mode)?;
        Ok(File::from(file))
    }
}
