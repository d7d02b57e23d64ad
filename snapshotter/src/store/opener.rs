//! Opens stores by their addresses, each once.

use std::sync::{Arc, Mutex};

use snapblk_cache::Result;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::host::config::Config;
use snapblk_cache::host::root::Root;

use super::Store;
use super::directory::Directory;
use super::s3::S3;

/// Puts something in front of a store.
type Wrap = fn(Arc<dyn Store>) -> Arc<dyn Store>;

pub struct Stores {
    root: Root,
    /// The mirror that was asked for, which beats any other.
    mirror: Option<String>,
    wrap: Wrap,
    opened: Mutex<Vec<(StoreAddress, Arc<dyn Store>)>>,
}

impl Stores {
    pub fn new(root: Root, mirror: Option<String>) -> Self {
        Self::wrapped(root, mirror, |store| store)
    }

    /// With something in front of each store, such as the simulation's faults.
    pub fn wrapped(root: Root, mirror: Option<String>, wrap: Wrap) -> Self {
        Self {
            root,
            mirror,
            wrap,
            opened: Mutex::default(),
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
        self.open(&StoreAddress {
            mirror: Some(String::new()),
            ..address.clone()
        })
    }

    fn open(&self, address: &StoreAddress) -> Result<Arc<dyn Store>> {
        let mut opened = self.opened.lock().expect("opening a store does not panic");
        let is_it =
            |(asked, store): &&(_, Arc<dyn Store>)| asked == address || store.address() == address;
        if let Some((_, store)) = opened.iter().find(is_it) {
            return Ok(Arc::clone(store));
        }
        let store: Arc<dyn Store> = match address.url.strip_prefix("s3://") {
            Some(location) => {
                let settings = Config::load(&self.root)?.settings_of(&address.url);
                Arc::new(S3::connect(
                    address.clone(),
                    location,
                    settings,
                    &self.root,
                )?)
            }
            None => Arc::new(Directory::new(
                StoreAddress {
                    mirror: None,
                    ..address.clone()
                },
                self.root.clone(),
            )),
        };
        let store = (self.wrap)(store);
        opened.push((address.clone(), Arc::clone(&store)));
        Ok(store)
    }

    /// Has a store opened afresh next time, which reads its credentials and its settings again.
    pub fn forget(&self, store: &Arc<dyn Store>) {
        self.opened
            .lock()
            .expect("opening a store does not panic")
            .retain(|known| !Arc::ptr_eq(&known.1, store));
    }
}
