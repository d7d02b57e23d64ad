//! Waits until a lease is free, and takes it.

use std::time::Duration;

use snapblk_backend::owner::control;
use snapblk_cache::host::identity::new_holder;
use snapblk_cache::host::lock::Lock;
use snapblk_cache::host::root::RunFile;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::lease::{Holder, Length, Member, Sighting, Uptime, Verdict, Watch};
use snapblk_cache::model::name::Name;
use snapblk_cache::{Code, Error, Result};
use snapblk_snapshotter::jobs::{DeclareLease, LookAtLease, TakeLease};

use super::held::Lease;
use crate::engine::host::Host;
use crate::engine::snapshotter;

/// A watcher looks twice in each period of renewal, but at least this often, so that it soon sees a release.
const MAX_LOOK_PERIOD: Duration = Duration::from_secs(1);
const LOCK_POLL_PERIOD: Duration = Duration::from_millis(20);

/// Reads this host's clock. The simulation gives each host one of its own.
pub type Clock = fn() -> Uptime;

/// Waits until no other process here has or wants a lease for the disk. Fails if one serves it.
///
/// Whoever has this lock knows that no other process renews a lease of the very same disk.
pub fn lock(host: &Host, disk: RecordId) -> Result<Lock> {
    loop {
        if let Some(lock) = Lock::try_take(&host.root().run_file(disk, RunFile::LeaseLock))? {
            return Ok(lock);
        }
        if let Some(server) = control::status(host.root(), disk)? {
            let message = format!("process {} already serves it; stop that first", server.pid);
            return Err(Code::Busy.error(message));
        }
        std::thread::sleep(LOCK_POLL_PERIOD);
    }
}

/// This host's wish for a lease.
pub struct Claim {
    name: Name,
    holder: Holder,
    clock: Clock,
    watch: Watch,
    /// The last look, and what follows from it.
    seen: Sighting,
    verdict: Verdict,
}

impl Claim {
    /// Takes a first look at a name that is known to be leased. For a `disk`, the caller holds its [`lock`].
    pub fn begin(
        host: &Host,
        name: &Name,
        disk: Option<RecordId>,
        known: Length,
        clock: Clock,
    ) -> Result<Self> {
        let began = clock();
        let status = snapshotter::run(host, LookAtLease { name: name.clone() })?;
        let length = status.length.unwrap_or(known);
        if status.length.is_none() {
            // The store has been replaced, and other hosts must obey the lease in the new one too.
            let name = name.clone();
            snapshotter::run(host, DeclareLease { name, length })?;
        }

        let mut claim = Self {
            name: name.clone(),
            holder: new_holder(host.root(), disk, length)?,
            clock,
            watch: Watch::new(status.sighting.clone(), clock()),
            seen: status.sighting,
            verdict: Verdict::Free,
        };
        claim.judge(began);
        Ok(claim)
    }

    /// The length that the lease will have.
    pub fn length(&self) -> Length {
        self.holder.length
    }

    /// Who held the lease at the last look.
    pub fn present_holder(&self) -> Option<&Holder> {
        self.seen.holder.as_ref()
    }

    /// Whether that was an earlier process of the very same disk.
    pub fn is_inherited(&self) -> bool {
        self.present_holder()
            .is_some_and(|holder| holder.has_same_disk(&self.holder))
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    pub fn look_again(&mut self, host: &Host) -> Result<()> {
        let began = (self.clock)();
        let name = self.name.clone();
        self.seen = snapshotter::run(host, LookAtLease { name })?.sighting;
        self.judge(began);
        Ok(())
    }

    fn judge(&mut self, began: Uptime) {
        self.verdict = self.watch.judge(&self.seen, began, (self.clock)());
        if self.is_inherited() {
            self.verdict = Verdict::Free;
        }
    }

    /// Returns once the lease may be taken. Fails as soon as its holder renews it.
    pub fn wait(&mut self, host: &Host) -> Result<()> {
        if let Verdict::WaitUntil(_) = self.verdict
            && let Some(holder) = self.present_holder()
        {
            let length = holder.length.whole();
            host.warn(format_args!(
                "{holder} has the lease of \"{}\"; waiting up to {length:?} to see whether it lives",
                self.name
            ));
        }
        loop {
            match self.verdict() {
                Verdict::Free => return Ok(()),
                Verdict::Renewed => return Err(self.busy_error()),
                Verdict::WaitUntil(end) => {
                    let period = MAX_LOOK_PERIOD.min(self.length().renewal_period() / 2);
                    std::thread::sleep(period.min(end.saturating_sub((self.clock)())));
                    self.look_again(host)?;
                }
            }
        }
    }

    fn busy_error(&self) -> Error {
        let holder = self
            .present_holder()
            .expect("a lease that is renewed has one");
        Code::Busy.error(format!(
            "{holder} holds the lease of \"{}\", and is renewing it; stop the sandbox there first",
            self.name
        ))
    }

    /// Takes the lease, whatever the verdict. If another host has come first, this looks again and returns `None`.
    ///
    /// A beat must have listed `member` already.
    pub fn take(&mut self, host: &Host, member: Option<Member>) -> Result<Option<Lease>> {
        let holder = Holder {
            member,
            ..self.holder.clone()
        };
        let request = TakeLease {
            name: self.name.clone(),
            seen: self.seen.clone(),
            holder,
            is_forced: self.verdict != Verdict::Free,
        };
        let lease = Lease::take(host, request, self.clock)?;
        if lease.is_none() {
            self.look_again(host)?;
        }
        Ok(lease)
    }

    /// Takes the lease once it is free, or with `take_over` at once. `prepare` runs before each try, and gives the
    /// member that is to renew it.
    pub fn acquire(
        mut self,
        host: &Host,
        take_over: bool,
        mut prepare: impl FnMut() -> Result<Option<Member>>,
    ) -> Result<Lease> {
        loop {
            if !take_over {
                self.wait(host)?;
            }
            if let Some(lease) = self.take(host, prepare()?)? {
                return Ok(lease);
            }
        }
    }
}
