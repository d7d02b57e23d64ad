//! The commands that go through a whole store, by the number of its generations.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use snapblk_tests::host::Host;
use snapblk_tests::minio::{Minio, host_at};
use snapblk_tests::population::Population;
use snapblk_tests::process::{Process, descendants, stat_fields};

use crate::Options;
use crate::contender::proc_mib;
use crate::report::Report;

const PRUNE: &str = "gc --remote --grace 0 --prune-tombstones";
/// The prefix selects a tenth of the names.
const LINES: [&str; 3] = [
    "--json ls --remote",
    "--json rm --remote --prefix sandbox-0",
    "gc --remote --grace 0",
];
/// How often each name was pushed, in the store that has a history.
const PUSHES: usize = 100;

pub fn measure(options: &Options, report: &mut Report) {
    let is_wanted = |workload: &str| {
        options.only.is_empty() || options.only.iter().any(|only| only == workload)
    };
    for generations in [10_000, 100_000] {
        if is_wanted(&format!("minio-{generations}")) {
            let minio = Minio::start();
            let population = Population::new(&minio.folder.path().join("objects"));
            add_names(&population, generations);
            population.upload(&minio);

            let (address, requests) = count_requests(minio.address);
            let title = format!("{generations} generations on MinIO");
            run_all(report, &title, &host_at(address), &LINES, Some(&requests));
        }
    }
    for generations in [10_000, 100_000, 1_000_000] {
        if is_wanted(&format!("directory-{generations}")) {
            let host = Host::with_outside_store();
            add_names(&Population::new(&host.path("store")), generations);
            let title = format!("{generations} generations in a directory");
            run_all(report, &title, &host, &LINES, None);
        }
    }
    if is_wanted("tombstones") {
        let host = Host::with_outside_store();
        let population = Population::new(&host.path("store"));
        for number in 0..10_000 {
            let name = format!("sandbox-{number}");
            population.add_tombstones(&name, 1..PUSHES);
            population.add_generation(&name, PUSHES);
        }
        let title =
            format!("10000 names in a directory, each with the last of {PUSHES} generations");
        run_all(
            report,
            &title,
            &host,
            &["gc --remote", PRUNE, "gc --remote"],
            None,
        );
    }
}

fn add_names(population: &Population, count: usize) {
    for number in 0..count {
        population.add_generation(&format!("sandbox-{}-{number}", number % 10), 1);
    }
}

fn run_all(
    report: &mut Report,
    title: &str,
    host: &Host,
    lines: &[&str],
    requests: Option<&AtomicUsize>,
) {
    let mut rows = Vec::new();
    for line in lines {
        let started = Instant::now();
        let costs = run(host, line);
        let figures = vec![
            costs.iter().map(|cost| cost.cpu_seconds).sum(),
            costs.iter().map(|cost| cost.peak_mib).fold(0.0, f64::max),
            requests.map_or(f64::NAN, |requests| requests.swap(0, Relaxed) as f64),
            started.elapsed().as_secs_f64(),
        ];
        rows.push((format!("{}. {line}", rows.len() + 1), figures));
    }
    let columns = ["CPU s", "peak MiB of a process", "requests", "wall s"];
    report.table(title, &columns, &rows);
}

/// What one process had used when it was last seen.
struct Cost {
    cpu_seconds: f64,
    peak_mib: f64,
}

impl Cost {
    fn of(pid: u32) -> Option<Self> {
        let fields = stat_fields(pid)?;
        let user_and_system = fields[11..13].iter();
        let ticks: f64 = user_and_system.flat_map(|field| field.parse::<f64>()).sum();
        Some(Self {
            cpu_seconds: ticks / rustix::param::clock_ticks_per_second() as f64,
            peak_mib: proc_mib(pid, "status", "VmHWM:")?,
        })
    }
}

/// Runs a command, and returns the cost of each of its processes.
fn run(host: &Host, line: &str) -> Vec<Cost> {
    let mut command = Process::spawn(host.command(line).stdout(Stdio::null()));
    let mut costs = HashMap::new();
    loop {
        if let Some(status) = command.0.try_wait().expect("it is our child") {
            assert!(status.success(), "{line}");
            return costs.into_values().collect();
        }
        for pid in descendants(command.id()).into_iter().chain([command.id()]) {
            costs.extend(Cost::of(pid).map(|cost| (pid, cost)));
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// Starts a relay to `server`, and returns its address and its count of requests. Unlike the tests' proxy, it keeps
/// connections open, as a real store does.
fn count_requests(server: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
    let address = listener.local_addr().expect("it is bound");
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&requests);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let counted = Arc::clone(&counted);
            thread::spawn(move || relay(&client, server, &counted));
        }
    });
    (address, requests)
}

fn relay(mut client: &TcpStream, server: SocketAddr, requests: &AtomicUsize) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut answers = server.try_clone()?;
    let mut back = client.try_clone()?;
    thread::spawn(move || io::copy(&mut answers, &mut back));

    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = client.read(&mut buffer) {
        let bytes = &buffer[..length];
        // A client sends a request only once it has the last answer, so each starts a read.
        let methods = ["GET /", "HEAD /", "PUT /", "POST /", "DELETE /"];
        if methods
            .iter()
            .any(|method| bytes.starts_with(method.as_bytes()))
        {
            requests.fetch_add(1, Relaxed);
        }
        server.write_all(bytes)?;
    }
    server.shutdown(Shutdown::Both)
}
