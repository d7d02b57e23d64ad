//! Gives programs in the guest the limits and the filesystems that they get in a Docker container.

use std::fs;
use std::io;

use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};

/// The most that the kernel allows by default.
const OPEN_FILES: u64 = 1 << 20;

const KERNEL_SETTINGS: [(&str, &str); 3] = [
    // The default follows the guest's memory, and would be far below the limit of one process.
    ("fs/file-max", "9223372036854775807"),
    // Any user may listen on any port, and may ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
];

const FILESYSTEMS: [(&str, &str); 2] = [("mqueue", "/dev/mqueue"), ("cgroup2", "/sys/fs/cgroup")];

/// Every process inherits the limits from init.
pub fn imitate() -> io::Result<()> {
    set_limit(Resource::Nofile, Some(OPEN_FILES))?;
    set_limit(Resource::Nproc, None)?;

    // A kernel of the user's own may lack any of these, and most programs do without.
    for (name, value) in KERNEL_SETTINGS {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    for (filesystem, folder) in FILESYSTEMS {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        if fs::create_dir_all(folder).is_ok() {
            let _ = mount(filesystem, folder, filesystem, flags, None);
        }
    }
    Ok(())
}

fn set_limit(resource: Resource, limit: Option<u64>) -> io::Result<()> {
    let limit = Rlimit {
        current: limit,
        maximum: limit,
    };
    Ok(setrlimit(resource, limit)?)
}
