//! Sends the requests that change the store, and lets a collection go on when some of them fail.

use std::collections::HashSet;
use std::sync::Mutex;

use snapblk_cache::{Context, Error, Result};

use crate::parallel;
use crate::progress::Progress;
use crate::store::Store;

/// After this many failures in a row, the store is taken to be down.
const MAX_FAILURES_IN_A_ROW: usize = 64;

pub struct Requests<'a> {
    pub store: &'a dyn Store,
    pub progress: &'a Progress,
    failures: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    first: Option<Error>,
    all: usize,
    in_a_row: usize,
}

impl<'a> Requests<'a> {
    pub fn new(store: &'a dyn Store, progress: &'a Progress) -> Self {
        Self {
            store,
            progress,
            failures: Mutex::default(),
        }
    }

    /// Notes how a request has ended, and returns whether it worked. Fails only if the store seems to be down.
    pub fn note(&self, outcome: Result<()>) -> Result<bool> {
        let mut failures = self.failures.lock().expect("no task panics");
        let Err(error) = outcome else {
            failures.in_a_row = 0;
            return Ok(true);
        };
        failures.all += 1;
        failures.in_a_row += 1;
        if failures.in_a_row >= MAX_FAILURES_IN_A_ROW {
            return Err(error.within("gc has stopped, since its requests keep failing"));
        }
        failures.first.get_or_insert(error);
        Ok(false)
    }

    /// Makes a request for each item, and returns the items for which it failed.
    pub fn try_each<'i, I: Sync>(
        &self,
        items: &'i [I],
        request: impl Fn(&I) -> Result<()> + Sync,
    ) -> Result<Vec<&'i I>> {
        let failed = parallel::map_requests(items, |item| {
            let has_worked = self.note(request(item))?;
            Ok((!has_worked).then_some(item))
        })?;
        Ok(failed.into_iter().flatten().collect())
    }

    /// Deletes one batch of objects, and returns the keys of those that may be left.
    pub fn delete<'k>(&self, keys: &'k [String]) -> Result<HashSet<&'k str>> {
        if keys.is_empty() {
            return Ok(HashSet::new());
        }
        // Not every store takes batches. A request for a single key also says better why it fails.
        let left = match self.store.delete_batch(keys) {
            Ok(left) => left,
            Err(_) => keys.iter().map(String::as_str).collect(),
        };
        if left.len() < keys.len() {
            self.note(Ok(()))?;
        }
        let failed = self.try_each(&left, |key| {
            let doing = || format!("cannot delete {}", self.store.url_of(key));
            self.store.delete(key).context(doing)
        })?;
        Ok(failed.into_iter().copied().collect())
    }

    /// Fails if any request has.
    pub fn finish(self) -> Result<()> {
        let failures = self.failures.into_inner().expect("no task panics");
        match failures.first {
            None => Ok(()),
            Some(first) => Err(first.within(format!(
                "gc has done the rest of its work, but {} of its requests failed",
                failures.all
            ))),
        }
    }
}
