//! What the user has asked of one `run`.

use std::ffi::OsString;

use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::persistence::Policy;

use crate::engine::commands::create::Recipe;
use crate::vm::vmm::Machine;

pub struct RunOptions {
    pub recipe: Recipe,
    pub machine: Machine,
    /// Whether to boot even a disk that has a suspended VM.
    pub always_boots: bool,
    pub prefetch: Option<Prefetch>,
    /// Overrides the push policy of a persistent disk.
    pub policy: Policy,
    /// Empty for the default: the suspended command, else the image's, else a shell.
    pub command: Vec<OsString>,
}

impl RunOptions {
    /// How to create the disk if it does not exist, or `None` if it has to exist.
    pub(super) fn recipe_if_missing(&self) -> Option<&Recipe> {
        let can_create = self.recipe.from.is_some() || self.recipe.persist.is_some();
        can_create.then_some(&self.recipe)
    }
}
