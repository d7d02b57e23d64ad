//! A real MinIO server on loopback, with one empty bucket.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::host::Host;
use crate::process::{Process, free_addresses, tool, wait_for};

/// The bucket that exists.
pub const BUCKET: &str = "snapshots";
/// The access key.
pub const USER: &str = "snapblk";
/// The secret key.
pub const PASSWORD: &str = "snapblk-test-secret";

/// The key that the server can encrypt objects with.
pub const KMS_KEY: &str = "test-key";

/// A running server, killed when dropped.
pub struct Minio {
    _process: Process,
    /// Where it listens.
    pub address: SocketAddr,
    /// Its files.
    pub folder: TempDir,
}

impl Minio {
    /// Starts the binary that `SNAPBLK_TEST_MINIO` names.
    pub fn start() -> Self {
        let program = std::env::var_os("SNAPBLK_TEST_MINIO")
            .expect("SNAPBLK_TEST_MINIO names MinIO's binary");
        let folder = tempfile::Builder::new()
            .prefix("snapblk-minio-")
            .tempdir()
            .expect("there is a temporary folder");
        std::fs::create_dir_all(folder.path().join("data").join(BUCKET)).expect("there is room");
        loop {
            let [address] = free_addresses();
            let mut command = Command::new(&program);
            command
                .args([
                    "server",
                    "data",
                    "--quiet",
                    "--address",
                    &address.to_string(),
                ])
                .current_dir(folder.path());
            command
                .env("HOME", folder.path())
                .env("MINIO_ROOT_USER", USER)
                .env("MINIO_ROOT_PASSWORD", PASSWORD);
            command
                .env(
                    "MINIO_KMS_SECRET_KEY",
                    format!("{KMS_KEY}:{}=", "A".repeat(43)),
                )
                .env("MINIO_UPDATE", "off")
                .env("MINIO_BROWSER", "off")
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            let mut process = Process::spawn(&mut command);
            // It exits if another test has taken the port meanwhile.
            let exited =
                |process: &mut Process| process.0.try_wait().expect("it is our child").is_some();
            if wait_for("MinIO", || {
                if exited(&mut process) {
                    Some(false)
                } else {
                    is_ready(address).filter(|&ready| ready)
                }
            }) {
                return Self {
                    _process: process,
                    address,
                    folder,
                };
            }
        }
    }

    /// An empty host whose store is a prefix of the bucket.
    pub fn host(&self) -> Host {
        host_at(self.address)
    }
}

/// An empty host that reaches the bucket at this address, where a proxy may listen.
pub fn host_at(address: SocketAddr) -> Host {
    let mut host = Host::default();
    host.environment = vec![
        ("SNAPBLK_STORE", format!("s3://{BUCKET}/team").into()),
        ("AWS_ENDPOINT_URL", format!("http://{address}").into()),
        ("AWS_REGION", "us-east-1".into()),
        ("AWS_ACCESS_KEY_ID", USER.into()),
        ("AWS_SECRET_ACCESS_KEY", PASSWORD.into()),
    ];
    host
}

/// A signed request, which goes straight to the loopback address that it is given.
pub fn curl(host: &Host, arguments: &[&str]) {
    let keys = format!("{USER}:{PASSWORD}");
    let signed = [
        "-fsS",
        "--noproxy",
        "*",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        "--user",
        &keys,
    ];
    tool(
        Command::new("curl")
            .args(signed)
            .args(arguments)
            .current_dir(host.path("")),
    );
}

fn is_ready(address: SocketAddr) -> Option<bool> {
    let (mut stream, mut status) = (TcpStream::connect(address).ok()?, [0; 12]);
    stream
        .set_read_timeout(Some(std::time::Duration::from_secs(1)))
        .ok()?;
    stream
        .write_all(b"GET /minio/health/cluster HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .ok()?;
    stream
        .read_exact(&mut status)
        .ok()
        .map(|()| status.ends_with(b"200"))
}
