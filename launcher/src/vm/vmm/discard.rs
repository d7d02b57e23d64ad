//! Whether a Firecracker can pass a guest's discards on to a drive that is a file.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use snapblk_cache::Result;

use crate::engine::platform;

/// No earlier version has the setting. Some builds of this one lack it too, so the program is asked.
const FIRST_VERSION: [u32; 3] = [1, 17, 0];

/// It has no boot source, so no VM can start from it. Firecracker names the first fault that it finds.
const PROBE: &str =
    r#"{"drives": [{"drive_id": "probe", "is_root_device": false, "discard": true}]}"#;

/// `version` is what the program calls itself. A program that cannot be asked counts as not offering it.
pub fn is_offered(program: &Path, version: &str) -> bool {
    let may_offer =
        platform::version_numbers(version).is_some_and(|numbers| numbers >= FIRST_VERSION);
    may_offer
        && complaint_about_probe(program)
            .is_ok_and(|complaint| complaint.contains("missing field `boot-source`"))
}

fn complaint_about_probe(program: &Path) -> Result<String> {
    let mut child = Command::new(program)
        .args(["--no-api", "--config-file", "/proc/self/fd/0"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // If the program has exited already, its output says why.
        let _ = input.write_all(PROBE.as_bytes());
    }
    let output = child.wait_with_output()?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
