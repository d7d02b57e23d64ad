//! A layer that is open for reading: its data, its extent list, and which blocks have arrived.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use super::arrivals::Arrivals;
use crate::model::block::index;
use crate::model::extents::{Extents, MAX_FILE_BYTES};
use crate::{Code, Result};

/// The open files of a layer that no guest writes.
#[derive(Debug)]
pub struct LayerFiles {
    /// The blocks, each at its offset on the disk.
    pub data: File,
    /// The extent list.
    pub extents: File,
    /// The map of the frames that have arrived. A sealed layer needs none.
    pub filled: Option<File>,
}

impl LayerFiles {
    /// The descriptors, in the order of the fields.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let files = [Some(&self.data), Some(&self.extents), self.filled.as_ref()];
        files.into_iter().flatten().map(AsFd::as_fd)
    }

    /// Reads the extent list, and checks that the data file is long enough for it.
    pub fn read_extents(&self) -> Result<Extents> {
        let extents = read_extents(&self.extents)?;
        if self.data.metadata()?.len() < extents.data_end().offset() {
            return Err(Code::Corrupt.error("its data file is truncated"));
        }
        Ok(extents)
    }

    /// Reads what the files say.
    pub fn load(self) -> Result<Contents> {
        let extents = self.read_extents()?;
        let arrivals = match self.filled {
            Some(file) => Some(Arrivals::open(file, &extents)?),
            None => None,
        };
        Ok(Contents {
            data: self.data,
            extents,
            arrivals,
        })
    }
}

fn read_extents(file: &File) -> Result<Extents> {
    let length = index(file.metadata()?.len());
    if length > MAX_FILE_BYTES {
        return Err(Code::Corrupt.error("its extent list is longer than any layer's"));
    }
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, 0)?;
    Extents::from_file(&bytes)
}

/// What a layer holds.
#[derive(Debug)]
pub struct Contents {
    /// The blocks, each at its offset on the disk.
    pub data: File,
    /// Which blocks the layer holds.
    pub extents: Extents,
    /// While the layer is being filled, the map of the frames that have arrived.
    pub arrivals: Option<Arrivals>,
}

impl Contents {
    /// Whether every data block has arrived.
    pub fn is_complete(&self) -> Result<bool> {
        match &self.arrivals {
            Some(arrivals) => Ok(arrivals.missing_bytes()? == 0),
            None => Ok(true),
        }
    }
}
