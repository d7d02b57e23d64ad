//! Reads a container image into the tree that its layers make, and checks every digest on the way.
//!
//! An image is a *manifest*, which names a *configuration* and a list of *layers* by their
//! digests. An *index* lists the manifests of one image for several platforms. These parts come
//! from a `registry`, from an OCI `layout` in a folder, or from a tar that Docker has `saved`.
//!
//! `registry` says why it does not use the `oci-client` crate, and `manifest` says which types it
//! takes from `oci-spec`.

mod blobs;
mod choices;
mod credentials;
mod digest;
mod layers;
mod layout;
mod login;
mod manifest;
mod new_image;
mod platform;
mod registry;
mod resolve;
mod saved;
mod source;

pub use self::credentials::RegistryCredentials;
pub use self::layers::FetchedLayer;
pub use self::new_image::NewImage;
pub use self::resolve::{ContainerImage, Resolver};
pub use self::saved::holds_saved_images;
pub use self::source::Source;
