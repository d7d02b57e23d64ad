//! What a mount shows: a disk, or layers that nobody writes.

use std::os::fd::BorrowedFd;

use snapblk_cache::Result;
use snapblk_cache::catalog::{Catalog, PartContents};
use snapblk_cache::host::lock::Lock;
use snapblk_cache::model::id::RecordId;

use super::frozen::FrozenOwner;
use super::stale_vm;
use crate::fuse::register::Registration;
use crate::keeper::StackOwner;
use crate::owner::{DiskOwner, FrontEndState, FrontEndTask, Layers};

/// What the file holds.
#[derive(Debug)]
pub enum Backing {
    /// A disk.
    Disk(RecordId),
    /// Layers that nobody writes.
    Frozen(PartContents),
}

/// A [`Backing`] that is locked and open.
pub enum Source {
    Disk(Box<DiskOwner>),
    Frozen(FrozenOwner),
}

impl Source {
    pub fn open(catalog: Catalog, backing: &Backing, registration: &Registration) -> Result<Self> {
        match backing {
            Backing::Disk(disk) => {
                let edit_lock = Lock::edit(catalog.root(), *disk)?;
                let owner = DiskOwner::open(catalog, *disk, &edit_lock)?;
                stale_vm::drop_if_stale(&owner, &edit_lock)?;
                Ok(Self::Disk(Box::new(owner)))
            }
            Backing::Frozen(part) => {
                let layers = Layers::open_frozen(catalog.root(), part)?;
                let owner = FrozenOwner::new(layers, &registration.control_socket());
                Ok(Self::Frozen(owner))
            }
        }
    }

    pub fn layers(&self) -> &Layers {
        match self {
            Self::Disk(owner) => owner.layers(),
            Self::Frozen(owner) => &owner.layers,
        }
    }

    pub fn stack_owner(&mut self) -> &mut dyn StackOwner {
        match self {
            Self::Disk(owner) => &mut **owner,
            Self::Frozen(owner) => owner,
        }
    }

    pub fn disk_owner(&mut self) -> Option<&mut DiskOwner> {
        match self {
            Self::Disk(owner) => Some(owner),
            Self::Frozen(_) => None,
        }
    }

    /// Becomes readable when it is time for [`Self::answer_client`].
    pub fn control_socket(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Disk(owner) => Some(owner.control_socket()),
            Self::Frozen(owner) => owner.control_socket(),
        }
    }

    pub fn answer_client(&mut self, front_end: FrontEndState<'_>) -> Option<FrontEndTask> {
        match self {
            Self::Disk(owner) => owner.answer_client(front_end),
            Self::Frozen(owner) => owner.answer_client(front_end.status),
        }
    }

    /// Makes everything durable. The worker must be dead.
    pub fn close(&mut self) -> Result<()> {
        let Some(owner) = self.disk_owner() else {
            return Ok(());
        };
        owner.guest_left()?;
        stale_vm::drop_if_stale_at_exit(owner)
    }
}
