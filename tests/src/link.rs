//! A loopback relay that makes a local server feel as far away as S3, and counts what it carries.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::pipe::{SpliceFlags, splice};

const STEP_BYTES: usize = 256 << 10;
/// A connection that has been idle does not save up more than this much of its allowance.
const BURST: Duration = Duration::from_millis(2);

/// A running relay, which lasts as long as the process.
pub struct Link {
    /// Where it listens.
    pub address: SocketAddr,
    /// The wait before the first byte of each answer.
    pub delay: Duration,
    /// The ceiling of one connection, each way.
    bytes_per_second: f64,
    /// The bytes carried towards clients.
    pub down: AtomicUsize,
    /// The bytes carried towards the server.
    pub up: AtomicUsize,
}

impl Link {
    /// A link with 30 ms before each answer, and 90 MB/s a connection.
    pub fn like_s3(server: SocketAddr) -> Arc<Self> {
        Self::with_delay(server, Duration::from_millis(30))
    }

    /// The same, with another wait before each answer.
    pub fn with_delay(server: SocketAddr, delay: Duration) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
        let address = listener.local_addr().expect("it is bound");
        let link = Arc::new(Self {
            address,
            delay,
            bytes_per_second: 90e6,
            down: 0.into(),
            up: 0.into(),
        });
        let shared = Arc::clone(&link);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let link = Arc::clone(&shared);
                thread::spawn(move || link.connect(&client, server));
            }
        });
        link
    }

    fn connect(&self, client: &TcpStream, server: SocketAddr) -> io::Result<()> {
        let (server, asked) = (TcpStream::connect(server)?, AtomicBool::new(false));
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let relay = |from: &TcpStream, to: &TcpStream, count, arrived: &dyn Fn()| {
            let _ = self.carry(from, to, count, arrived);
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                relay(client, &server, &self.up, &|| {
                    asked.store(true, Ordering::SeqCst)
                })
            });
            relay(&server, client, &self.down, &|| {
                thread::sleep(self.delay * u32::from(asked.swap(false, Ordering::SeqCst)))
            });
        });
        Ok(())
    }

    /// Splices, so that the relay takes little of the CPU that is being measured.
    fn carry(
        &self,
        from: &TcpStream,
        to: &TcpStream,
        count: &AtomicUsize,
        arrived: &dyn Fn(),
    ) -> io::Result<()> {
        let ((out_of, into), mut free_at) = (io::pipe()?, Instant::now());
        let _ = rustix::pipe::fcntl_setpipe_size(&into, STEP_BYTES);
        while let mut bytes @ 1.. =
            splice(from, None, &into, None, STEP_BYTES, SpliceFlags::empty())?
        {
            arrived();
            let now = Instant::now();
            free_at = if free_at + BURST < now { now } else { free_at };
            thread::sleep(free_at - now);
            free_at += Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
            count.fetch_add(bytes, Ordering::Relaxed);
            while bytes > 0 {
                bytes -= splice(&out_of, None, to, None, bytes, SpliceFlags::empty())?;
            }
        }
        Ok(())
    }
}
