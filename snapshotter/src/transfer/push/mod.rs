//! Push: uploads the layers that a store lacks of a snapshot, and publishes the snapshot as a generation.
//!
//! The order keeps a `gc` on any host from deleting what the manifest is going to name:
//!
//! 1. Write a hold on the snapshot's layers.
//! 2. Check the mark of each object that the store may have, and then the object.
//! 3. Upload, under a new key, each layer that has no unmarked and readable object.
//! 4. Make sure that no other host is running the name, create the manifest, and list the name again to see that its number is new.
//! 5. Release the hold.
//!
//! [`full`] takes all of these steps. The pushes of a [`streak`] share one hold, and so can leave most of them out.

mod admission;
mod full;
mod presence;
mod publication;
mod repair;
mod request;
pub mod streak;
pub(crate) mod succession;
mod upload;

pub use self::full::push;
pub use self::request::{Push, Pushed, Succession};
pub use self::upload::{UploadAhead, upload_ahead};
