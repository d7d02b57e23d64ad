//! Finds snapblk's other binaries.

use std::path::PathBuf;

use snapblk_cache::{Code, Result};

/// The path of one of our other binaries, which is installed beside this one.
pub fn sibling_binary(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    if !path.exists() {
        return Err(Code::Failed.error(format!(
            "{} is missing; install snapblk's three binaries side by side",
            path.display()
        )));
    }
    Ok(path)
}
