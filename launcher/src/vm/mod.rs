//! Running a VM on a disk: `run`, the VMMs that it starts, and the guest's init.

pub mod guest;
pub mod run;
pub mod vmm;
