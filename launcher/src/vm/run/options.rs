//! What the user has asked of one `run` or `exec`.

use std::ffi::OsString;
use std::time::Duration;

use snapblk_cache::catalog::Record;
use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::persistence::Policy;
use snapblk_cache::{Code, Result};

use crate::engine::commands::create::Recipe;
use crate::vm::guest::protocol::Start;
use crate::vm::vmm::Machine;

/// The value of `--user` that stands for the image's own `USER`.
const IMAGE_USER: &str = "image";

pub struct RunOptions {
    pub recipe: Recipe,
    pub machine: Machine,
    /// Whether to boot even a disk that has a suspended VM.
    pub always_boots: bool,
    /// Whether to remove the disk afterwards.
    pub removes_disk: bool,
    /// Whether to take the leases of the disk and its volumes without waiting.
    pub take_over: bool,
    pub prefetch: Option<Prefetch>,
    /// Overrides the push policy of a persistent disk.
    pub policy: Policy,
    pub command: CommandOptions,
}

/// A command for the guest, and what to run it with.
pub struct CommandOptions {
    /// Empty for the default: the suspended command, else the image's, else a shell.
    pub words: Vec<OsString>,
    /// Variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub timeout: Option<Duration>,
}

impl CommandOptions {
    /// Whether any flag says how to run the command.
    pub(super) fn has_settings(&self) -> bool {
        !self.env.is_empty()
            || self.workdir.is_some()
            || self.user.is_some()
            || self.timeout.is_some()
    }

    /// What to send to the guest of this disk. It has only what the user has given.
    pub(super) fn to_start(&self, disk: &Record) -> Result<Start> {
        let user = match self.user.as_deref() {
            Some(IMAGE_USER) => Some(image_user(disk)?),
            _ => self.user.clone(),
        };
        Ok(Start {
            command: self.words.clone(),
            env: self.env.clone(),
            workdir: self.workdir.clone(),
            user,
            timeout: self.timeout,
            ..Start::default()
        })
    }
}

fn image_user(disk: &Record) -> Result<String> {
    let Some(image) = &disk.details.image else {
        return Err(Code::Usage.error(
            "--user image needs a disk that was made from a container image; name the user instead",
        ));
    };
    image.user.clone().ok_or_else(|| {
        Code::Usage.error(
            "the first release of snapblk imported or copied this image, and did not record its \
             USER; name the user instead",
        )
    })
}

impl RunOptions {
    /// How to create the disk if it does not exist, or `None` if it has to exist.
    pub(super) fn recipe_if_missing(&self) -> Option<&Recipe> {
        let can_create = self.recipe.from.is_some() || self.recipe.persist.is_some();
        can_create.then_some(&self.recipe)
    }
}
