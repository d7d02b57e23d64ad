//! Opens stores by their addresses, each once.

use std::sync::{Arc, Mutex, MutexGuard};

use snapblk_cache::Result;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::Config;
use snapblk_cache::host::root::Root;

use super::directory::Directory;
use super::interface::Store;
use super::s3::S3;

/// Puts something in front of a store.
type Wrap = fn(Arc<dyn Store>) -> Arc<dyn Store>;

/// The stores that this process has opened. A clone shares them.
#[derive(Clone)]
pub struct Stores {
    root: Root,
    /// The mirror from the command line, which overrides any other.
    mirror: Option<String>,
    wrap: Wrap,
    opened: Arc<Mutex<Vec<OpenStore>>>,
}

struct OpenStore {
    /// The address that was asked for. The store's own also has what the environment and the settings added.
    requested: StoreAddress,
    store: Arc<dyn Store>,
}

impl Stores {
    pub fn new(root: Root, mirror: Option<String>) -> Self {
        Self::wrapped(root, mirror, |store| store)
    }

    /// Like [`Self::new`], with something in front of each store, such as the simulation's faults.
    pub fn wrapped(root: Root, mirror: Option<String>, wrap: Wrap) -> Self {
        Self {
            root,
            mirror,
            wrap,
            opened: Arc::default(),
        }
    }

    /// The store at a URL, reached as the environment and the settings say.
    pub fn at_url(&self, url: &str) -> Result<Arc<dyn Store>> {
        self.at(&StoreAddress {
            url: url.into(),
            ..StoreAddress::default()
        })
    }

    /// What `address` leaves open comes from the environment, and then from the settings.
    pub fn at(&self, address: &StoreAddress) -> Result<Arc<dyn Store>> {
        let mirror = self.mirror.clone().or_else(|| address.mirror.clone());
        self.open(&StoreAddress {
            mirror,
            ..address.clone()
        })
    }

    /// Like [`Self::at`], for reads that are to show what the store itself has.
    pub fn without_mirror(&self, address: &StoreAddress) -> Result<Arc<dyn Store>> {
        // An empty URL turns the mirror off, whereas `None` would take it from the settings.
        self.open(&StoreAddress {
            mirror: Some(String::new()),
            ..address.clone()
        })
    }

    /// Closes a store, so that its next use reads the credentials and the settings again.
    pub fn forget(&self, store: &Arc<dyn Store>) {
        self.lock().retain(|open| !Arc::ptr_eq(&open.store, store));
    }

    /// Like [`Self::forget`], for every store.
    pub fn forget_all(&self) {
        self.lock().clear();
    }

    fn open(&self, address: &StoreAddress) -> Result<Arc<dyn Store>> {
        let mut opened = self.lock();
        for open in opened.iter() {
            if open.requested == *address || open.store.address() == address {
                return Ok(Arc::clone(&open.store));
            }
        }

        let store = (self.wrap)(self.connect(address.clone())?);
        opened.push(OpenStore {
            requested: address.clone(),
            store: Arc::clone(&store),
        });
        Ok(store)
    }

    fn connect(&self, mut address: StoreAddress) -> Result<Arc<dyn Store>> {
        if let Some(location) = address.url.strip_prefix("s3://") {
            let settings = Config::load(&self.root)?.settings_of(&address.url);
            let store = S3::connect(address.clone(), location, settings, &self.root)?;
            return Ok(Arc::new(store));
        }
        address.mirror = None;
        Ok(Arc::new(Directory::new(address, self.root.clone())))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<OpenStore>> {
        self.opened.lock().expect("opening a store does not panic")
    }
}
