//! The storage engine, as a library. It parses no arguments and prints nothing: a command returns
//! its result, and sends notes and progress to a [`reporter::Reporter`].
//!
//! [`commands`] and [`serve`] are the entry points. The other modules are the mechanisms that they
//! share, and each of these imports only from the rows below its own:
//!
//! | modules | job |
//! | --- | --- |
//! | [`persist`] | Pushes disks, and keeps persistent ones in step with their store. |
//! | [`group`], [`volumes`] | Seal several disks at one instant, and tie them to a VM. |
//! | [`stack`], [`revert`], [`memory`], [`trim`] | Change the layers of a disk or of a VM. |
//! | [`merge`], [`restore`], [`images`] | Shorten stacks, and get snapshots ready for use. |
//! | [`lease`] | Takes, renews and releases the lease of a name. |
//! | [`transfer`], [`lookup`], [`background`] | Ask the store for what this host lacks, or leave a job for later. |
//! | [`snapshotter`], [`layers`], [`apply`], [`hints`], [`location`], [`freeze`] | Do one small step each. |
//! | [`privileged`] | Reaches into a jail, as the superuser. |
//! | [`host`] | Opens the root and its catalog. |
//! | [`platform`], [`reporter`] | Describe this machine, and carry notes to the caller. |

pub mod apply;
pub mod background;
pub mod commands;
pub mod freeze;
mod group;
mod hints;
pub mod host;
pub mod images;
pub mod layers;
pub mod lease;
pub mod location;
mod lookup;
pub mod memory;
mod merge;
pub mod persist;
pub mod platform;
pub mod privileged;
pub mod reporter;
mod restore;
mod revert;
pub mod serve;
pub mod snapshotter;
pub mod stack;
pub mod transfer;
mod trim;
pub mod volumes;
