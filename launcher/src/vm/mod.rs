//! Running a VM on a disk. This is a client of the engine, which knows nothing of it.
//!
//! - [`run`] supervises one VM and the backend that serves its disk.
//! - [`own`] has the commands for a Firecracker that the user has started.
//! - [`resize`] tells the guest of any VM that its disk has grown.
//! - `suspend` and `resume` save and load the VM of a Firecracker, whoever has started that.
//!   `handover` gives it the files for both.
//! - [`backend`] starts the processes that serve a disk or a memory.
//! - [`vmm`] prepares and starts Firecracker or QEMU.
//! - [`guest`] is the init inside the VM, and the protocol that `run` speaks to it.

pub mod backend;
pub mod guest;
mod handover;
pub mod own;
pub mod resize;
mod resume;
pub mod run;
mod suspend;
pub mod vmm;
