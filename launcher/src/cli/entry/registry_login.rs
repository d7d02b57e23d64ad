//! Opens the host for a command that may import from a registry, and takes the caller's login along.

use std::path::Path;

use snapblk_cache::Result;
use snapblk_snapshotter::jobs::{ImageSource, RegistryCredentials};

use crate::cli::args::{Command, Global};
use crate::cli::global::{next_user, open_host};
use crate::engine::host::Host;
use crate::engine::images::Source;

/// The file or the image that a command imports, if any.
pub fn image_of(command: &Command) -> Option<&Path> {
    match command {
        Command::Import { source, .. } => Some(Path::new(source)),
        Command::Create { from, .. } => image_in(from.as_ref()),
        _ => None,
    }
}

/// The image that `--from` names, if any.
pub fn image_in(from: Option<&Source>) -> Option<&Path> {
    match from? {
        Source::Image(image) => Some(Path::new(image)),
        Source::Snapshot(_) => None,
    }
}

/// The root's owner can neither read the superuser's Docker configuration nor use its keyring. So the
/// credentials are found before this process becomes that user, whether or not the registry will ask for them.
pub fn open_host_for(global: &Global, image: Option<&Path>) -> Result<Host> {
    let mut credentials = None;
    if let Some(ImageSource::Registry { reference }) = image.and_then(ImageSource::parse)
        && next_user(global)?.is_some()
    {
        let reference = String::from_utf8_lossy(reference);
        credentials = Some(RegistryCredentials::for_reference(&reference));
    }

    let mut host = open_host(global)?;
    host.registry_credentials = credentials;
    Ok(host)
}
