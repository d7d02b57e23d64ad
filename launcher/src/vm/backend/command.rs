//! The command line of a backend that we start, as a typed value.
//!
//! This is the only place that spells those arguments. A test beside the parser checks that it
//! reads them back as the same value.

use std::ffi::OsString;
use std::path::PathBuf;

use snapblk_cache::host::config::Prefetch;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Reference;
use snapblk_cache::model::persistence::Policy;

use crate::engine::host::Host;
use crate::vm::vmm::DiskEndpoint;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendCommand {
    pub root: PathBuf,
    pub store: String,
    pub mirror: Option<String>,
    pub prefetch: Option<Prefetch>,
    pub task: BackendTask,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendTask {
    /// Serve the VM's disk or one of its volumes, as soon as `run` releases the backend.
    ServeDisk {
        disk: Reference,
        endpoint: DiskEndpoint,
        read_only: bool,
        /// Only `keep` and `every_ms` have flags. A disk's `ttl_ms` is set when it is created.
        policy: Policy,
    },
    /// Mount the memory of a disk's or a snapshot's VM, until no VM has the file open.
    MountMemory {
        record: RecordId,
        file: PathBuf,
        /// Whether all users may open it. A helper on the backend's standard input then mounts it.
        is_for_jails: bool,
    },
}

impl BackendCommand {
    /// A backend with the same root, store and mirror as `host`.
    pub fn new(host: &Host, task: BackendTask, prefetch: Option<Prefetch>) -> Self {
        Self {
            root: host.root().path().to_owned(),
            store: host.store.clone(),
            mirror: host.mirror.clone(),
            prefetch,
            task,
        }
    }

    /// The arguments of `snapblk-backend`, without the program's name.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let mut line = CommandLine::default();
        line.option("--root", &self.root);
        line.option("--store", &self.store);
        if let Some(mirror) = &self.mirror {
            line.option("--mirror", mirror);
        }
        // We read its standard output, and its standard error is for warnings alone.
        line.word("--json");
        line.word("--quiet");

        match &self.task {
            BackendTask::ServeDisk {
                disk,
                endpoint,
                read_only,
                policy,
            } => {
                add_disk(&mut line, disk, endpoint);
                if *read_only {
                    line.word("--read-only");
                }
                add_policy(&mut line, *policy);
                line.word("--for-run");
            }
            BackendTask::MountMemory {
                record,
                file,
                is_for_jails,
            } => {
                line.word("mount");
                line.word(record.to_string());
                line.word(file);
                line.option("--part", "memory");
                line.word("--read-only");
                line.word("--until-unused");
                if *is_for_jails {
                    line.word("--shared");
                    line.word("--helper-on-stdin");
                }
            }
        }

        if let Some(prefetch) = self.prefetch {
            line.option("--prefetch", prefetch_name(prefetch));
        }
        line.words
    }
}

fn add_disk(line: &mut CommandLine, disk: &Reference, endpoint: &DiskEndpoint) {
    match endpoint {
        DiskEndpoint::File { path } => {
            line.word("mount");
            line.word(disk.to_string());
            line.word(path);
            line.option("--cache", "read");
        }
        DiskEndpoint::Socket { path, firecracker } => {
            line.word("serve");
            line.word(disk.to_string());
            line.option("--socket", path);
            if let Some((api, drive_id)) = firecracker {
                line.option("--firecracker-api", api);
                line.option("--drive-id", drive_id);
            }
        }
    }
}

fn add_policy(line: &mut CommandLine, policy: Policy) {
    if let Some(generations) = policy.keep {
        line.option("--keep", generations.to_string());
    }
    if let Some(milliseconds) = policy.every_ms {
        line.option("--persist-every", format!("{milliseconds}ms"));
    }
    if policy.trim {
        line.word("--trim");
    }
}

fn prefetch_name(prefetch: Prefetch) -> &'static str {
    match prefetch {
        Prefetch::None => "none",
        Prefetch::Hints => "hints",
        Prefetch::All => "all",
    }
}

#[derive(Default)]
struct CommandLine {
    words: Vec<OsString>,
}

impl CommandLine {
    fn word(&mut self, word: impl Into<OsString>) {
        self.words.push(word.into());
    }

    /// Adds `NAME=VALUE` as one word, so that no value can be taken for a flag.
    fn option(&mut self, name: &str, value: impl Into<OsString>) {
        let mut word = OsString::from(name);
        word.push("=");
        word.push(value.into());
        self.words.push(word);
    }
}
