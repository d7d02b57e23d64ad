//! Makes `localhost` and the guest's own name resolve, as a container runtime does.
//!
//! A copy in memory is mounted over `/etc/hosts` and `/etc/hostname`, so that no snapshot has the name of one VM.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::mount::mount_bind;
use snapblk_cache::model::error::if_present;

const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";
/// Where a copy lies until it is mounted. `/dev` is in memory.
const COPY: &str = "/dev/snapblk-copy";

const LOCALHOST_LINES: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// Ends the line that has the guest's name.
const OWN_LINE_MARK: &str = "# this VM";

/// A system that is no container keeps its own file, if that knows `localhost`.
pub fn mount_copies(is_container: bool) -> io::Result<()> {
    let on_disk = if_present(fs::read(HOSTS))?.unwrap_or_default();
    let mut hosts = String::from_utf8_lossy(&on_disk).into_owned();
    if !has_localhost(&hosts) {
        hosts.insert_str(0, LOCALHOST_LINES);
    } else if !is_container {
        return Ok(());
    }

    if on_disk.is_empty() {
        fs::create_dir_all("/etc")?;
        File::options().append(true).create(true).open(HOSTS)?;
    }
    mount_copy(HOSTS, &hosts)?;
    if is_container && fs::exists(HOSTNAME)? {
        mount_copy(HOSTNAME, "")?;
    }
    write_own_name()
}

/// Puts the guest's present name into the copies, since each fork of a VM has another.
pub fn write_own_name() -> io::Result<()> {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    if is_copy(HOSTS)? {
        fs::write(HOSTS, with_own_name(&fs::read_to_string(HOSTS)?, &name))?;
    }
    if is_copy(HOSTNAME)? {
        fs::write(HOSTNAME, format!("{name}\n"))?;
    }
    Ok(())
}

fn mount_copy(target: &str, text: &str) -> io::Result<()> {
    fs::write(COPY, text)?;
    let mounted = mount_bind(COPY, target);
    fs::remove_file(COPY)?;
    Ok(mounted?)
}

fn is_copy(path: &str) -> io::Result<bool> {
    let Some(file) = if_present(fs::metadata(path))? else {
        return Ok(false);
    };
    Ok(file.is_file() && file.dev() == fs::metadata("/dev")?.dev() && file.nlink() == 0)
}

fn has_localhost(hosts: &str) -> bool {
    hosts.lines().any(|line| {
        let (entry, _comment) = line.split_once('#').unwrap_or((line, ""));
        entry.split_whitespace().any(|word| word == "localhost")
    })
}

fn with_own_name(hosts: &str, name: &str) -> String {
    let own_line = format!("127.0.1.1\t{name} {OWN_LINE_MARK}");
    let others = hosts.lines().filter(|line| !line.ends_with(OWN_LINE_MARK));
    let lines: Vec<&str> = others.chain([own_line.as_str(), ""]).collect();
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_entry_counts_as_localhost() {
        assert!(has_localhost(
            "# hosts\r\n127.0.0.1 localhost.localdomain\tlocalhost\r\n"
        ));
        assert!(!has_localhost("# 127.0.0.1 localhost\n::1 ip6-localhost"));
    }

    #[test]
    fn a_fork_replaces_the_name_and_keeps_what_programs_have_added() {
        let first = with_own_name("127.0.0.1 localhost", "template") + "10.0.0.2 database\n";
        assert_eq!(
            with_own_name(&first, "fork"),
            "127.0.0.1 localhost\n10.0.0.2 database\n127.0.1.1\tfork # this VM\n"
        );
    }
}
