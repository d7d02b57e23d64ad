//! The handle through which a command reaches the catalog, the store and its caller.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use snapblk_cache::catalog::{Catalog, Entry, Generation, Kind};
use snapblk_cache::host::config::Config;
use snapblk_cache::host::root::Root;
use snapblk_cache::host::store_url;
use snapblk_cache::model::name::Reference;
use snapblk_cache::{Context, Result};
use snapblk_snapshotter::jobs::RegistryCredentials;

use super::root::open_root;
use crate::engine::reporter::{Reporter, Silent, Stage};

/// A host whose catalog is not open yet. Each thread opens a [`Host`] of its own from a clone.
#[derive(Clone)]
pub struct HostConfig {
    root: Root,
    store: String,
    mirror: Option<String>,
    config: Config,
}

impl HostConfig {
    /// Opens the root with [`open_root`], which may change this process's user.
    pub fn new(root: Option<&Path>, store: Option<&str>, mirror: Option<String>) -> Result<Self> {
        let root = open_root(root)?;
        let config = Config::load(&root)?;
        let store = choose_store(&root, &config, store)?;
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

    /// Opens the catalog. The host is [`Silent`] until it is given a reporter.
    pub fn open(&self) -> Result<Host> {
        let catalog = Catalog::open(&self.root)?;
        Ok(self.with_catalog(catalog))
    }

    /// Like [`Self::open`], with a catalog that the caller has opened.
    pub fn with_catalog(&self, catalog: Catalog) -> Host {
        Host {
            catalog,
            store: self.store.clone(),
            mirror: self.mirror.clone(),
            config: self.config.clone(),
            registry_credentials: None,
            reporter: Arc::new(Silent),
        }
    }
}

/// The URL of the store that was requested, or else the configured one, or else the root's own.
fn choose_store(root: &Root, config: &Config, requested: Option<&str>) -> Result<String> {
    if let Some(store) = requested
        && !store.is_empty()
    {
        return config.store_url(store, Path::new(""));
    }
    match &config.store {
        Some(store) => config
            .store_url(store, root.path())
            .context(|| format!("cannot use {}", root.config().display())),
        None => store_url::of_directory(&root.default_store()),
    }
}

/// This host, as one command sees it.
pub struct Host {
    pub catalog: Catalog,
    /// The store's URL: `s3://bucket/prefix`, or an absolute path.
    pub store: String,
    /// The mirror that was requested. An empty one turns off the configured mirror.
    pub mirror: Option<String>,
    pub config: Config,
    /// The caller's credentials for the image that the command names, if it has become another user since.
    pub registry_credentials: Option<RegistryCredentials>,
    reporter: Arc<dyn Reporter>,
}

impl Host {
    /// Sends this host's notes, warnings and progress to `reporter`.
    pub fn reporting_to(self, reporter: Arc<dyn Reporter>) -> Self {
        Self { reporter, ..self }
    }

    pub fn host_config(&self) -> HostConfig {
        HostConfig {
            root: self.root().clone(),
            store: self.store.clone(),
            mirror: self.mirror.clone(),
            config: self.config.clone(),
        }
    }

    /// Opens this host again, with another store.
    pub fn at_store(&self, url: &str) -> Result<Self> {
        let host_config = HostConfig {
            store: url.into(),
            ..self.host_config()
        };
        Ok(host_config.open()?.reporting_to(Arc::clone(&self.reporter)))
    }

    pub fn root(&self) -> &Root {
        self.catalog.root()
    }

    /// Fails unless the reference names a record of this kind on this host.
    pub fn get(&self, reference: &Reference, kind: Kind) -> Result<Entry> {
        self.catalog.get(reference, &self.store)?.require_kind(kind)
    }

    /// What a reference means on this host, for a command that would otherwise ask the store.
    ///
    /// Two stores can give the same `NAME@N` to different snapshots. So if the user has chosen a
    /// store, only a generation that came from that store counts.
    pub fn find(&self, reference: &Reference) -> Result<Option<Entry>> {
        let Some(entry) = self.catalog.find(reference, &self.store)? else {
            return Ok(None);
        };
        let Reference::Generation(name, generation) = reference else {
            return Ok(Some(entry));
        };
        if self.root().default_store() == Path::new(&self.store) {
            return Ok(Some(entry));
        }

        let wanted = Generation {
            store: self.store.clone(),
            name: name.to_string(),
            generation: *generation,
        };
        let is_from_store = self.catalog.generations(entry.record.id)?.contains(&wanted);
        Ok(is_from_store.then_some(entry))
    }

    /// See [`Reporter::note`].
    pub fn note(&self, text: impl Display) {
        self.reporter.note(&text.to_string());
    }

    /// See [`Reporter::warn`].
    pub fn warn(&self, text: impl Display) {
        self.reporter.warn(&text.to_string());
    }

    /// See [`Reporter::start_stage`].
    pub fn start_stage(&self, name: String, total_bytes: u64) -> Box<dyn Stage> {
        self.reporter.start_stage(name, total_bytes)
    }

    /// See [`Reporter::start_count`].
    pub fn start_count(&self, name: String, total: u64) -> Box<dyn Stage> {
        self.reporter.start_count(name, total)
    }
}
