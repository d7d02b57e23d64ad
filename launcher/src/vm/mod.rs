//! Running a VM on a disk. This is a client of the engine, which knows nothing of it.
//!
//! - [`run`] supervises one VM and the backend that serves its disk.
//! - `suspend` and `resume` save and load the VM of a Firecracker, whoever has started that.
//!   `handover` gives it the files for both.
//! - [`backend`] starts the processes that serve a disk or a memory.
//! - [`vmm`] prepares and starts Firecracker or QEMU.
//! - [`guest`] is the init inside the VM, and the protocol that `run` speaks to it.

pub mod backend;
pub mod guest;
mod handover;
mod resume;
pub mod run;
mod suspend;
pub mod vmm;
