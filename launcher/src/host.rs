//! What every command starts from: the root, its catalog, the store, and the user to run as.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::{DumpableBehavior, Gid, Uid};
use snapblk_cache::catalog::{Catalog, Entry, Kind};
use snapblk_cache::name::Reference;
use snapblk_cache::root::Root;
use snapblk_cache::{Code, Context, Result};

const SYSTEM_ROOT: &str = "/var/lib/snapblk";

/// This host, as one command sees it.
pub struct Host {
    pub catalog: Catalog,
    /// `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// Whether to keep progress and notes off standard error.
    pub quiet: bool,
}

impl Host {
    /// Started as root on another user's root, this becomes that user first.
    pub fn open(root: Option<&Path>, store: Option<&str>, quiet: bool) -> Result<Self> {
        let path = root_path(root)?;
        if let Some((user, group)) = other_owner(&path) {
            become_user(user, group)
                .context(|| format!("cannot become user {user}, who owns {}", path.display()))?;
        }
        let root = Root::open(&path)?;
        let store = match store.filter(|store| !store.is_empty()) {
            Some(store) => store_url(store)?,
            None => directory_url(&root.default_store())?,
        };
        Ok(Self { catalog: Catalog::open(&root)?, store, quiet })
    }

    pub fn root(&self) -> &Root {
        self.catalog.root()
    }

    /// Something of this kind that is on this host.
    pub fn get(&self, reference: &Reference, kind: Kind) -> Result<Entry> {
        self.catalog.get(reference, &self.store)?.expect(kind)
    }

    /// Tells the user something that is neither a result nor an error.
    pub fn note(&self, text: impl std::fmt::Display) {
        if !self.quiet {
            eprintln!("snapblk: {text}");
        }
    }
}

/// One of our other binaries, which is installed beside this one.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    if path.exists() {
        Ok(path)
    } else {
        Err(Code::Failed
            .error(format!("{} is missing; install snapblk's three binaries side by side", path.display())))
    }
}

/// The root that was asked for, else the system's where it is usable, else the user's.
pub fn root_path(asked: Option<&Path>) -> Result<PathBuf> {
    let absolute = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let writable = |path| rustix::fs::access(path, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    match asked {
        Some(asked) => Ok(asked.into()),
        None if writable(SYSTEM_ROOT) || !Path::new(SYSTEM_ROOT).exists() && writable("/var/lib") => {
            Ok(SYSTEM_ROOT.into())
        }
        None => (absolute("XDG_DATA_HOME").or_else(|| Some(absolute("HOME")?.join(".local/share"))))
            .map(|data| data.join("snapblk"))
            .ok_or_else(|| Code::Usage.error("there is no home folder to keep the root in; pass --root")),
    }
}

/// The user and group that own the root, if we are root and they are not.
pub fn other_owner(root: &Path) -> Option<(u32, u32)> {
    let owner = std::fs::metadata(root).ok()?;
    (rustix::process::geteuid().is_root() && owner.uid() != 0).then(|| (owner.uid(), owner.gid()))
}

/// These calls change one thread, so they come before any other is started.
fn become_user(user: u32, group: u32) -> rustix::io::Result<()> {
    let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    // Otherwise /proc/self would stay root's, and long socket paths go through it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)
}

fn store_url(text: &str) -> Result<String> {
    match text.split_once("://") {
        None => directory_url(Path::new(text)),
        Some(("file", path)) => directory_url(Path::new(path)),
        Some(("s3", location)) => {
            let parts: Vec<&str> = location.split('/').filter(|part| !part.is_empty()).collect();
            if location.starts_with('/') || parts.is_empty() || parts.iter().any(|part| matches!(*part, "." | "..")) {
                return Err(Code::Usage.error(format!("the store {text:?} is not of the form s3://BUCKET/PREFIX")));
            }
            Ok(format!("s3://{}", parts.join("/")))
        }
        Some(_) => Err(Code::Usage.error(format!(
            "the store {text:?} is neither s3://BUCKET/PREFIX nor a directory; an S3 server's address goes in AWS_ENDPOINT_URL"
        ))),
    }
}

fn directory_url(path: &Path) -> Result<String> {
    let path: PathBuf = std::path::absolute(path)?.components().collect();
    let not_text = |path| {
        Code::Usage.error(format!("the store's path {path:?} is not UTF-8; choose another with --store"))
    };
    path.into_os_string().into_string().map_err(not_text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_store_has_one_url_however_it_is_typed() {
        for (typed, url) in [
            ("s3://b", "s3://b"),
            ("s3://b/", "s3://b"),
            ("s3://b//x/y/", "s3://b/x/y"),
            ("/a/./b/", "/a/b"),
            ("file:///a", "/a"),
        ] {
            assert_eq!(store_url(typed).unwrap(), url);
        }
        for bad in ["s3://", "s3:///b", "s3://b/../c", "http://127.0.0.1:9000/b"] {
            assert_eq!(store_url(bad).unwrap_err().code, Code::Usage, "{bad}");
        }
    }
}
