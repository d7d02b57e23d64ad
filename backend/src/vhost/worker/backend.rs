//! The device as `vhost-user-backend` sees it.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use snapblk_cache::catalog::Limits;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::{Code, Error, Result};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringMutex};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_ID_BYTES};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use super::commands::{self, CommandSender, DeviceCommand};
use super::device::{Device, Event};
use super::queues::{Guest, Queues};
use super::syncer;
use super::timer::Timer;
use crate::disk::driver::{Driver, LoadTarget, Poller};
use crate::disk::{Blueprint, Disk, Outcome, Scope};
use crate::io::{Waker, WriteThread};
use crate::throttle::Throttle;
use crate::vhost::virtio::inflight::Record;
use crate::vhost::virtio::{MAX_QUEUE_SIZE, MAX_QUEUES, config};
use crate::worker::notices::{Notices, is_shortage};
use crate::worker::{FrontEnd, Startup, confine_calls};

/// A long write lets the queues be served after each 256 KiB. Shorter turns cost it too many interrupts for others.
const TURN_BLOCKS: u32 = 64;

/// The library keeps the event numbers up to the number of queues for itself.
const WAKER_EVENT: u16 = MAX_QUEUES + 1;
const TIMER_EVENT: u16 = MAX_QUEUES + 2;
const DAEMON_EVENT: u16 = MAX_QUEUES + 3;

/// The library's server, which has the queue thread and the thread for vhost-user messages.
///
/// Dropping it would wait for the queue thread, which never ends, so an error would hang the worker.
type Server = ManuallyDrop<VhostUserDaemon<Arc<Backend>>>;

/// What a worker needs in order to serve a VMM.
pub struct VhostUser {
    pub disk: RecordId,
    /// Has the one connection waiting on it.
    pub listener: UnixListener,
    pub inflight: Record,
}

pub struct Backend {
    read_only: bool,
    size_bytes: AtomicU64,
    commands: CommandSender,
    /// Only the queue thread waits for this lock, and only the syncer tries it. Other threads send
    /// commands.
    device: Arc<Mutex<Device>>,
}

impl FrontEnd for VhostUser {
    type Device = Backend;

    /// Serves the one connection that waits on the listener, on threads of its own.
    fn start(self, startup: Startup, stack: Blueprint, limits: Limits) -> Result<Arc<Backend>> {
        let options = &startup.options;
        let size_bytes = stack.size_bytes;
        let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let waker = Arc::new(Waker::new()?);
        let timer = Timer::new()?;
        let event_sources = [
            (waker.as_raw_fd(), WAKER_EVENT),
            (timer.as_raw_fd(), TIMER_EVENT),
            (startup.daemon.as_raw_fd(), DAEMON_EVENT),
        ];

        let disk = Disk::new(stack, options, &waker, WriteThread::spawn(&waker)?)
            .taking_turns(TURN_BLOCKS)
            .connected(startup.meters, startup.daemon);
        let guest = Guest {
            memory: memory.clone(),
            inflight: self.inflight,
            serial: serial_number(self.disk),
            is_write_through: false,
            log: Throttle::default(),
        };
        let (commands, command_receiver) = commands::channel(Arc::clone(&waker));
        let (flush_sender, flush_receiver) = mpsc::channel();
        let device = Arc::new(Mutex::new(Device {
            driver: Driver::new(disk, limits),
            queues: Queues::new(guest),
            commands: command_receiver,
            syncer: flush_sender,
            waker,
            poller: Poller::new(options.poll),
            timer,
            notices: startup.notices.clone(),
        }));
        syncer::spawn(flush_receiver, Arc::clone(&device), commands.clone())?;

        let backend = Arc::new(Backend {
            read_only: options.read_only,
            size_bytes: AtomicU64::new(size_bytes),
            commands,
            device,
        });
        let server = create_server(Arc::clone(&backend), memory, &event_sources)?;

        // By now the ring and the event loop exist, and nothing from the VMM has been read.
        confine_calls(options, &startup.notices)?;
        start_server(server, self.listener, startup.notices)?;
        Ok(backend)
    }

    /// The keeper starts the queues itself, by its vhost-user messages.
    fn begin(_: &Arc<Backend>) -> Result<()> {
        Ok(())
    }
}

impl LoadTarget for Backend {
    fn swap(&self, stack: Blueprint, limits: Limits) {
        let size_bytes = stack.size_bytes;
        let old_stack = self.commands.call(|reply| DeviceCommand::Swap {
            stack: Box::new(stack),
            limits,
            reply,
        });
        self.size_bytes.store(size_bytes, Ordering::Release);
        // This is slow, so it happens here and not on the queue thread.
        old_stack.close();
    }

    fn set_writes_paused(&self, is_paused: bool) {
        self.commands
            .call(|reply| DeviceCommand::SetWritesPaused { is_paused, reply });
    }

    fn request_flush(&self, scope: Scope, reply: Sender<Outcome>) {
        self.commands.send(DeviceCommand::Flush { scope, reply });
    }
}

/// The guest sees the first characters of the disk's ID as its serial number.
fn serial_number(disk: RecordId) -> [u8; VIRTIO_BLK_ID_BYTES as usize] {
    let id = disk.to_string().into_bytes();
    std::array::from_fn(|position| id[position])
}

fn create_server(
    backend: Arc<Backend>,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
    event_sources: &[(RawFd, u16)],
) -> Result<Server> {
    let server = VhostUserDaemon::new("vhost".into(), backend, memory).map_err(vhost_error)?;
    let server = ManuallyDrop::new(server);

    let event_loop = &server.get_epoll_handlers()[0];
    for &(descriptor, event) in event_sources {
        event_loop.register_listener(descriptor, EventSet::IN, event.into())?;
    }
    Ok(server)
}

/// Accepts the keeper's connection, and has a thread end the process when that connection ends.
fn start_server(mut server: Server, listener: UnixListener, notices: Notices) -> Result<()> {
    server
        .start(&mut Listener::from(listener))
        .map_err(vhost_error)?;

    let watch = move || match server.wait() {
        Ok(()) => notices.fail(Code::Failed.error("vhost-user: the connection broke")),
        Err(error) if is_fault_of_vmm(&error) => notices.give_up(vhost_error(error)),
        Err(error) => notices.fail(vhost_error(error)),
    };
    thread::Builder::new().name("watch".into()).spawn(watch)?;
    Ok(())
}

fn vhost_error(error: vhost_user_backend::Error) -> Error {
    Code::Failed.error(format!("vhost-user: {error}"))
}

/// Whether the connection ended over what the VMM sent, and not over a call of ours or the relay from
/// the keeper.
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
        let every_queue = u64::MAX;
        vec![every_queue]
    }

    fn features(&self) -> u64 {
        config::features(self.read_only) | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn acked_features(&self, features: u64) {
        let can_flush = features & (1 << VIRTIO_BLK_F_FLUSH) != 0;
        self.commands
            .send(DeviceCommand::SetGuestCanFlush(can_flush));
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

    /// Each queue reads this from its ring when it starts.
    fn set_event_idx(&self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let size_bytes = self.size_bytes.load(Ordering::Acquire);
        config::read(size_bytes, offset as usize, size as usize)
    }

    /// Only the field `writeback` can be written.
    fn set_config(&self, offset: u32, bytes: &[u8]) -> io::Result<()> {
        if offset as usize == config::WRITEBACK_AT
            && let [writeback] = *bytes
        {
            self.commands
                .send(DeviceCommand::SetWriteThrough(writeback == 0));
        }
        Ok(())
    }

    /// The device shares the library's handle, and loads it for each batch.
    fn update_memory(&self, _memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        Ok(())
    }

    fn stop_vring(&self, index: u32) -> io::Result<()> {
        let index = index.try_into().map_err(io::Error::other)?;
        self.commands
            .call(|reply| DeviceCommand::StopQueue { index, reply });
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
        let event = match event {
            WAKER_EVENT => Event::Waker,
            TIMER_EVENT => Event::Timer,
            DAEMON_EVENT => Event::Daemon,
            queue_index => Event::Kick(queue_index),
        };
        let mut device = self.device.lock().expect("a panic ends the process");
        device.handle_event(event, vrings);
        Ok(())
    }
}
