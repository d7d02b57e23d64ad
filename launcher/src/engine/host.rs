//! What every command starts from: the root, its catalog, the store, and the user to run as.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::{DumpableBehavior, Gid, Uid};
use snapblk_cache::catalog::{Catalog, Entry, Generation, Kind};
use snapblk_cache::host::config::Config;
use snapblk_cache::host::root::Root;
use snapblk_cache::host::store_url;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Code, Context, Result};

const SYSTEM_ROOT: &str = "/var/lib/snapblk";

/// This host, as one command sees it.
pub struct Host {
    pub catalog: Catalog,
    /// `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// The mirror that was asked for. An empty one turns any other off.
    pub mirror: Option<String>,
    pub config: Config,
    /// Whether to keep progress and notes off standard error.
    pub quiet: bool,
}

/// What another thread needs to open a [`Host`] of its own.
#[derive(Clone)]
pub struct Site {
    root: Root,
    store: String,
    mirror: Option<String>,
    config: Config,
}

impl Site {
    /// Started as root on another user's root, this becomes that user first.
    pub fn new(root: Option<&Path>, store: Option<&str>, mirror: Option<String>) -> Result<Self> {
        let root = open_root(root)?;
        let config = Config::load(&root)?;
        let store = match (store.filter(|store| !store.is_empty()), &config.store) {
            (Some(store), _) => config.store_url(store, Path::new(""))?,
            (None, Some(store)) => config
                .store_url(store, root.path())
                .context(|| format!("cannot use {}", root.config().display()))?,
            (None, None) => store_url::of_directory(&root.default_store())?,
        };
        Ok(Self {
            root,
            store,
            mirror,
            config,
        })
    }

    pub fn root(&self) -> &Root {
        &self.root
    }

    pub fn open(&self) -> Result<Host> {
        Ok(self.with(Catalog::open(&self.root)?))
    }

    /// The host, with a catalog that the caller has opened.
    pub fn with(&self, catalog: Catalog) -> Host {
        let Self {
            store,
            mirror,
            config,
            ..
        } = self.clone();
        Host {
            catalog,
            store,
            mirror,
            config,
            quiet: true,
        }
    }
}

impl Host {
    pub fn site(&self) -> Site {
        let (store, mirror, config) =
            (self.store.clone(), self.mirror.clone(), self.config.clone());
        Site {
            root: self.root().clone(),
            store,
            mirror,
            config,
        }
    }

    /// This host, with another store.
    pub fn at_store(&self, url: &str) -> Result<Self> {
        Ok(Self {
            quiet: self.quiet,
            ..Site {
                store: url.into(),
                ..self.site()
            }
            .open()?
        })
    }

    pub fn root(&self) -> &Root {
        self.catalog.root()
    }

    /// Something of this kind that is on this host.
    pub fn get(&self, reference: &Reference, kind: Kind) -> Result<Entry> {
        self.catalog.get(reference, &self.store)?.expect(kind)
    }

    /// What a reference means on this host, for a command that would otherwise ask the store.
    ///
    /// Two stores can give one number to different snapshots, so another store's is not taken for that of a chosen one.
    pub fn find(&self, reference: &Reference) -> Result<Option<Entry>> {
        let found = self.catalog.find(reference, &self.store)?;
        let (Reference::Generation(name, generation), Some(entry)) = (reference, &found) else {
            return Ok(found);
        };
        let wanted = Generation {
            store: self.store.clone(),
            name: name.to_string(),
            generation: *generation,
        };
        let is_meant = self.root().default_store() == Path::new(&self.store)
            || self.catalog.generations(entry.record.id)?.contains(&wanted);
        Ok(found.filter(|_| is_meant))
    }

    /// Tells the user something that is neither a result nor an error.
    pub fn note(&self, text: impl std::fmt::Display) {
        if !self.quiet {
            eprintln!("snapblk: {text}");
        }
    }

    /// Tells the user something that `--quiet` must not hide.
    pub fn warn(&self, text: impl std::fmt::Display) {
        eprintln!("snapblk: warning: {text}");
    }
}

/// Opens the root as its owner.
pub fn open_root(asked: Option<&Path>) -> Result<Root> {
    let path = root_path(asked)?;
    if let Some((user, group)) = other_owner(&path) {
        become_user(user, group)
            .context(|| format!("cannot become user {user}, who owns {}", path.display()))?;
    }
    Root::open(&path)
}

/// One of our other binaries, which is installed beside this one.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    if path.exists() {
        Ok(path)
    } else {
        Err(Code::Failed.error(format!(
            "{} is missing; install snapblk's three binaries side by side",
            path.display()
        )))
    }
}

/// The root that was asked for, else the system's where it is usable, else the user's.
pub fn root_path(asked: Option<&Path>) -> Result<PathBuf> {
    let absolute = |variable| {
        std::env::var_os(variable)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let writable = |path| rustix::fs::access(path, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    match asked {
        Some(asked) => store_url::check_typed_path(asked, "root").map(|()| asked.into()),
        None if writable(SYSTEM_ROOT)
            || !Path::new(SYSTEM_ROOT).exists() && writable("/var/lib") =>
        {
            Ok(SYSTEM_ROOT.into())
        }
        None => (absolute("XDG_DATA_HOME")
            .or_else(|| Some(absolute("HOME")?.join(".local/share"))))
        .map(|data| data.join("snapblk"))
        .ok_or_else(|| {
            Code::Usage.error("there is no home folder to keep the root in; pass --root")
        }),
    }
}

/// The user and group that own the root, if we are root and they are not.
pub fn other_owner(root: &Path) -> Option<(u32, u32)> {
    let owner = std::fs::metadata(root).ok()?;
    (rustix::process::geteuid().is_root() && owner.uid() != 0).then(|| (owner.uid(), owner.gid()))
}

/// These calls change one thread, so they come before any other is started.
fn become_user(user: u32, group: u32) -> rustix::io::Result<()> {
    rustix::thread::set_thread_groups(&[])?;
    crate::sys::join_groups_of(user, group);
    let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    // Otherwise /proc/self would stay root's, and long socket paths go through it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)
}
