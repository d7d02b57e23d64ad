//! The background jobs that wait in a root, one file for each.
//!
//! Each lane has at most one *runner*, a process that holds the lane's lock and does its jobs in turn. A job's file
//! goes only once the job has ended, so the next runner takes over from one that was killed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use snapblk_cache::Result;
use snapblk_cache::host::lock;
use snapblk_cache::host::root::Root;
use snapblk_cache::model::error::if_present;
use tempfile::NamedTempFile;

use super::requests::{BackgroundJob, Lane};

/// A job's file has this extension while it runs, so that the same job can be added again meanwhile.
const STARTED: &str = "started";

/// The jobs of one lane.
pub struct Queue {
    root: Root,
    /// It also carries the runner's lock.
    folder: PathBuf,
}

impl Queue {
    /// The queue of one of a root's lanes.
    pub fn new(root: &Root, lane: Lane) -> Self {
        let name = match lane {
            Lane::Short => "short-jobs",
            Lane::Long => "long-jobs",
        };
        Self {
            root: root.clone(),
            folder: root.run().join(name),
        }
    }

    /// Adds a job, unless the same one is waiting already.
    pub fn add(&self, job: &BackgroundJob) -> io::Result<()> {
        let json = serde_json::to_vec(job)?;
        fs::create_dir_all(&self.folder)?;
        let mut file = NamedTempFile::with_prefix_in("part-", self.root.run())?;
        file.write_all(&json)?;
        file.persist(self.folder.join(blake3::hash(&json).to_string()))?;
        Ok(())
    }

    /// Takes the runner's lock, if there are jobs and no runner.
    pub fn claim(&self) -> io::Result<Option<File>> {
        let Some(folder) = if_present(File::open(&self.folder))? else {
            return Ok(None);
        };
        let has_jobs = fs::read_dir(&self.folder)?.next().is_some();
        if has_jobs && lock::try_exclusive(&folder)? {
            return Ok(Some(folder));
        }
        Ok(None)
    }

    /// Does jobs until there are none. `lock` is from [`Self::claim`].
    pub fn run(&self, mut lock: File, perform: impl Fn(BackgroundJob) -> Result<()>) -> Result<()> {
        loop {
            for path in self.list()? {
                run_one(path, &perform)?;
            }

            // Whoever has added a job since the list has found the lock taken. So we look again once it is free.
            lock.unlock()?;
            match self.claim()? {
                Some(again) => lock = again,
                None => return Ok(()),
            }
        }
    }

    /// The oldest job comes first. Those that have been started come last, since one of them may kill its runner.
    fn list(&self) -> io::Result<Vec<PathBuf>> {
        let mut jobs = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let path = entry.path();
            let was_started = path.extension().is_some();
            jobs.push((was_started, entry.metadata()?.modified()?, path));
        }
        jobs.sort();
        Ok(jobs.into_iter().map(|(_, _, path)| path).collect())
    }
}

fn run_one(path: PathBuf, perform: impl Fn(BackgroundJob) -> Result<()>) -> io::Result<()> {
    let started = path.with_extension(STARTED);
    // A job that was listed both as waiting and as started is gone the second time.
    if if_present(fs::rename(&path, &started))?.is_none() {
        return Ok(());
    }
    // A power cut can leave a file empty. A later command makes up for that, as for a job that fails.
    if let Ok(job) = serde_json::from_slice(&fs::read(&started)?) {
        let _ = perform(job);
    }
    fs::remove_file(started)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn equal_jobs_run_once_unless_one_is_added_while_the_other_runs() {
        let folder = tempfile::tempdir().unwrap();
        let queue = Queue::new(&Root::open(folder.path()).unwrap(), Lane::Short);
        assert!(queue.claim().unwrap().is_none());
        for _ in 0..3 {
            queue.add(&BackgroundJob::ReleaseHolds).unwrap();
        }

        let runs = Cell::new(0);
        let perform = |job| {
            runs.set(runs.get() + 1);
            if runs.get() == 1 {
                queue.add(&job).unwrap();
                assert!(queue.claim().unwrap().is_none());
            }
            Ok(())
        };
        queue.run(queue.claim().unwrap().unwrap(), perform).unwrap();
        assert_eq!(runs.get(), 2);
        assert!(queue.claim().unwrap().is_none());
    }
}
