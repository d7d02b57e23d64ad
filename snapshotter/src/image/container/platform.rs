//! Decides whether an image is for the platform that this host's guests have.

use oci_spec::image::{Arch, Os, Platform};
use snapblk_cache::{Code, Error};

use super::choices;

/// Whether a guest on this host can run it. `Arch::default` is the host's architecture.
pub fn is_ours(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::default()
}

/// The error for an image that is only for these other platforms.
pub fn not_offered(offered: impl IntoIterator<Item = Platform>) -> Error {
    let mut names = Vec::new();
    for platform in offered {
        // Attestations pose as images for the platform "unknown".
        if *platform.os() != Os::from("unknown") {
            names.push(name(&platform));
        }
    }

    let ours = format!("linux/{}", Arch::default());
    Code::NotFound.error(format!(
        "it has no image for this host's platform, {ours}; it offers {}; \
         build it with --platform {ours}",
        choices::list(names)
    ))
}

/// The name that `docker build --platform` takes, such as `linux/arm/v7`.
fn name(platform: &Platform) -> String {
    let name = format!("{}/{}", platform.os(), platform.architecture());
    match platform.variant() {
        Some(variant) => format!("{name}/{variant}"),
        None => name,
    }
}
