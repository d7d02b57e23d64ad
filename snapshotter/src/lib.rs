//! Moves bytes in and out of the host: to and from stores, image files and folders.
//!
//! Each job runs in a process of its own, with its caller's environment and credentials. One daemon for each root
//! fills the layers of lazy restores. So neither the network nor the AWS SDK ever enters a process that serves a guest.
//!
//! Each of these modules uses only those below it:
//!
//! | module | its job |
//! | --- | --- |
//! | [`jobs`] | The process's entry point, and the type of each request and result. |
//! | [`transfer`] | Push, pull, lazy restore, and all else that needs both this host's catalog and a store. |
//! | `image` | Reads container images, tars and folders, and writes ext4. |
//! | `repository` | Manifests, names, holds, leases and garbage collection in a store. It knows nothing of the catalog. |
//! | `vhs` | The format of a layer in a store. |
//! | `store` | Objects in S3 or in a directory. It knows nothing of snapshots. |
//!
//! The crate is private to snapblk: the command line is the API.

mod file_access;
mod free_space;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod image;
pub mod jobs;
mod parallel;
mod progress;
mod repository;
#[cfg(feature = "simulation")]
pub mod simulation;
mod store;
pub mod transfer;
mod vhs;

pub use image::ext4::Ext4Size;
pub use jobs::process::run;
