//! The device as `vhost-user-backend` sees it.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Result};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringMutex};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::timerfd::TimerFd;

use super::device::{Device, Shared, Thread};
use super::errand::{Errand, Errands};
use super::notices::{Notices, is_shortage};
use super::{confine, syncer};
use crate::Options;
use crate::disk::{Blueprint, Disk, Scope};
use crate::io::Waker;
use crate::metrics::Meters;
use crate::throttle::Throttle;
use crate::vhost::virtio::inflight::Record;
use crate::vhost::virtio::{MAX_QUEUE_SIZE, MAX_QUEUES, config};

/// The library keeps the event numbers up to the number of queues for itself.
const WAKER_EVENT: u16 = MAX_QUEUES + 1;
const TIMER_EVENT: u16 = MAX_QUEUES + 2;
const DAEMON_EVENT: u16 = MAX_QUEUES + 3;

/// What ties a worker to other processes, beside the channel to its keeper.
pub struct Ties {
    /// Has the one connection waiting on it.
    pub listener: UnixListener,
    pub inflight: Record,
    pub meters: Meters,
    pub daemon: UnixDatagram,
}

pub struct Backend {
    read_only: bool,
    size_bytes: AtomicU64,
    errands: Errands,
    /// Only the queue thread waits for this lock, and only the syncer tries it. Others send errands.
    device: Arc<Mutex<Device>>,
}

impl Backend {
    /// Serves the one connection that waits on `listener`, on threads of its own.
    pub fn start(
        disk: RecordId,
        options: &Options,
        blueprint: Blueprint,
        limits: Limits,
        Ties {
            listener,
            inflight,
            meters,
            daemon,
        }: Ties,
        notices: Notices,
    ) -> Result<Arc<Self>> {
        let failed = |error| Code::Failed.error(format!("vhost-user: {error}"));
        let (waker, timer) = (
            Arc::new(Waker::new()?),
            TimerFd::new().map_err(io::Error::from)?,
        );
        let events = [
            (waker.as_raw_fd(), WAKER_EVENT),
            (timer.as_raw_fd(), TIMER_EVENT),
            (daemon.as_raw_fd(), DAEMON_EVENT),
        ];
        let (memory, (errands, inbox)) =
            (GuestMemoryAtomic::new(GuestMemoryMmap::new()), channel());
        let (size_bytes, id) = (
            AtomicU64::new(blueprint.size_bytes),
            disk.to_string().into_bytes(),
        );
        let shared = Shared {
            disk: Disk::new(blueprint, options, &waker).connected(meters, daemon),
            memory: memory.clone(),
            inflight,
            serial: std::array::from_fn(|at| id[at]),
            log: Throttle::default(),
        };
        let (errands, (to_syncer, flushes)) = (Errands(errands, Arc::clone(&waker)), channel());
        let device = Arc::new(Mutex::new(Device::new(
            shared,
            inbox,
            to_syncer,
            waker,
            timer,
            options.poll,
            notices.clone(),
        )));
        device
            .lock()
            .expect("no thread has it yet")
            .set_limits(limits);
        syncer::spawn(flushes, Arc::clone(&device), errands.clone())?;
        let backend = Arc::new(Self {
            read_only: options.read_only,
            size_bytes,
            errands,
            device,
        });

        let server =
            VhostUserDaemon::new("vhost".into(), Arc::clone(&backend), memory).map_err(failed)?;
        // Dropping it waits for the queue thread, which never ends, so an error below would hang the worker.
        let mut server = ManuallyDrop::new(server);
        for (descriptor, event) in events {
            server.get_epoll_handlers()[0].register_listener(
                descriptor,
                EventSet::IN,
                event.into(),
            )?;
        }
        // The ring and the event loop are made, and nothing from the VMM has been read.
        if options.confined {
            notices.check_confined("seccomp", confine::drop_calls())?;
        }
        server
            .start(&mut Listener::from(listener))
            .map_err(failed)?;
        std::thread::Builder::new()
            .name("watch".into())
            .spawn(move || match server.wait() {
                Ok(()) => notices.fail(Code::Failed.error("vhost-user: the connection broke")),
                Err(error) if is_fault_of_vmm(&error) => notices.give_up(failed(error)),
                Err(error) => notices.fail(failed(error)),
            })?;
        Ok(backend)
    }

    /// Swaps the stack between two requests. The old one is dropped on this thread.
    pub fn swap(&self, blueprint: Blueprint, limits: Limits) {
        let size_bytes = blueprint.size_bytes;
        let old = self
            .errands
            .ask(|reply| Errand::Swap(Box::new(blueprint), limits, reply));
        self.size_bytes.store(size_bytes, Ordering::Release);
        drop(old);
    }

    pub fn flush(&self, scope: Scope) -> io::Result<()> {
        self.errands
            .ask(|reply| Errand::Flush(scope, reply))
            .map_err(|error| io::Error::new(error.kind(), error))
    }
}

/// Whether the connection ended over what the VMM sent, and not over a call of ours or the relay from the keeper.
fn is_fault_of_vmm(error: &vhost_user_backend::Error) -> bool {
    use vhost::vhost_user::Error as Cause;
    let vhost_user_backend::Error::HandleRequest(cause) = error else {
        return false;
    };
    match cause {
        Cause::ReqHandlerError(error) => !is_shortage(error),
        Cause::SocketError(_)
        | Cause::SocketRetry(_)
        | Cause::Disconnected
        | Cause::PartialMessage => false,
        _ => true,
    }
}

impl VhostUserBackend for Backend {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        MAX_QUEUES.into()
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE.into()
    }

    /// One thread serves every queue, so the disk needs no locks.
    fn queues_per_thread(&self) -> Vec<u64> {
        vec![u64::MAX]
    }

    fn features(&self) -> u64 {
        config::features(self.read_only) | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn acked_features(&self, features: u64) {
        self.errands.send(Errand::GuestFlushes(
            features >> VIRTIO_BLK_F_FLUSH & 1 == 1,
        ));
    }

    /// The keeper answers the messages of INFLIGHT_SHMFD and BACKEND_REQ itself.
    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        use VhostUserProtocolFeatures as Features;
        Features::CONFIG
            | Features::MQ
            | Features::CONFIGURE_MEM_SLOTS
            | Features::INFLIGHT_SHMFD
            | Features::BACKEND_REQ
    }

    fn set_event_idx(&self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        config::read(
            self.size_bytes.load(Ordering::Acquire),
            offset as usize,
            size as usize,
        )
    }

    /// The device shares the library's handle, and loads it for each batch.
    fn update_memory(&self, _memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        Ok(())
    }

    fn stop_vring(&self, index: u32) -> io::Result<()> {
        let index = index.try_into().map_err(io::Error::other)?;
        self.errands.ask(|reply| Errand::StopQueue(index, reply));
        Ok(())
    }

    /// Never fails, since an error would end the queue thread in silence.
    fn handle_event(
        &self,
        event: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _thread: usize,
    ) -> io::Result<()> {
        let mut device = self.device.lock().expect("a panic ends the process");
        device.meet(vrings);
        match event {
            WAKER_EVENT => self.errands.1.acknowledge(),
            TIMER_EVENT => device.timer_fired(),
            DAEMON_EVENT => device.hear_daemon(),
            queue => device.kicked(queue),
        }
        device.run(Thread::Queue);
        Ok(())
    }
}
