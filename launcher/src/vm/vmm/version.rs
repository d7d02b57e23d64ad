//! Which release of Firecracker this is, and whether a VM that it suspends can be resumed.

use std::path::Path;
use std::process::Command;

use snapblk_cache::{Code, Context, Result};

use crate::engine::platform;

/// Before 1.16.0, a load cannot move the vsock socket. In 1.16.0, vsock can stall after a load.
const OLDEST_TO_SUSPEND: [u32; 3] = [1, 16, 1];

/// What the program calls itself, such as `Firecracker v1.16.1`.
pub fn of_program(program: &Path) -> Result<String> {
    let output = Command::new(program)
        .arg("--version")
        .output()
        .context(|| format!("cannot start {}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let first_line = text.lines().next().unwrap_or_default();
    if !first_line.starts_with("Firecracker v") {
        return Err(Code::Failed.error(format!(
            "{} does not seem to be Firecracker, since its --version prints something else",
            program.display()
        )));
    }
    Ok(first_line.to_owned())
}

/// `version` is a text such as `Firecracker v1.16.1` or `Firecracker 1.17.0-dev`.
pub fn check_can_suspend(version: &str) -> Result<()> {
    if let Some(numbers) = platform::version_numbers(version)
        && numbers >= OLDEST_TO_SUSPEND
    {
        return Ok(());
    }
    let [major, minor, patch] = OLDEST_TO_SUSPEND;
    Err(Code::Unsupported.error(format!(
        "suspending needs Firecracker {major}.{minor}.{patch} or later, and this is {}",
        version.escape_debug()
    )))
}
