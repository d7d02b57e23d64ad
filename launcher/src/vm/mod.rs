//! Running a VM on a disk. This is a client of the engine, which knows nothing of it.
//!
//! - [`run`] supervises one VM and the backend that serves its disk.
//! - [`vmm`] prepares and starts Firecracker or QEMU.
//! - [`guest`] is the init inside the VM, and the protocol that `run` speaks to it.

pub mod guest;
pub mod run;
pub mod vmm;
