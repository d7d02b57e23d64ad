//! Opens stores by their addresses, each once.

use std::sync::{Arc, Mutex};

use snapblk_cache::Result;
use snapblk_cache::catalog::StoreAddress;
use snapblk_cache::config::Config;
use snapblk_cache::root::Root;

use super::Store;
use super::directory::Directory;
use super::s3::S3;

pub struct Stores {
    root: Root,
    /// The mirror that was asked for, which beats any other.
    mirror: Option<String>,
    opened: Mutex<Vec<(StoreAddress, Arc<dyn Store>)>>,
}

impl Stores {
    pub fn new(root: Root, mirror: Option<String>) -> Self {
        Self { root, mirror, opened: Mutex::default() }
    }

    /// The store at a URL, reached as the environment and the settings say.
    pub fn at_url(&self, url: &str) -> Result<Arc<dyn Store>> {
        self.at(&StoreAddress { url: url.into(), ..StoreAddress::default() })
    }

    /// What `address` leaves open comes from the environment, and then from the settings.
    pub fn at(&self, address: &StoreAddress) -> Result<Arc<dyn Store>> {
        let mut opened = self.opened.lock().expect("opening a store does not panic");
        let is_it = |(asked, store): &&(_, Arc<dyn Store>)| asked == address || store.address() == address;
        if let Some((_, store)) = opened.iter().find(is_it) {
            return Ok(Arc::clone(store));
        }
        let store: Arc<dyn Store> = match address.url.strip_prefix("s3://") {
            Some(location) => {
                let settings = Config::load(&self.root)?.settings_of(&address.url);
                let mirror = self.mirror.clone().or_else(|| address.mirror.clone());
                Arc::new(S3::connect(
                    StoreAddress { mirror, ..address.clone() },
                    location,
                    settings,
                    &self.root,
                )?)
            }
            None => Arc::new(Directory::new(address.clone(), self.root.clone())),
        };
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
