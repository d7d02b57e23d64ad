//! A real SeaweedFS on loopback: a second opinion on what S3 is.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use serde_json::json;
use tempfile::TempDir;

use crate::minio::{BUCKET, PASSWORD, USER, curl, host_at};
use crate::process::{Process, free_addresses, wait_until};

/// A running server with one empty bucket, killed when dropped.
pub struct Seaweed {
    _process: Process,
    /// Where its S3 gateway listens.
    pub address: SocketAddr,
    _folder: TempDir,
}

impl Seaweed {
    /// Starts the binary that `SNAPBLK_TEST_SEAWEED` names.
    pub fn start() -> Self {
        let program = std::env::var_os("SNAPBLK_TEST_SEAWEED")
            .expect("SNAPBLK_TEST_SEAWEED names SeaweedFS's binary");
        let folder = tempfile::Builder::new()
            .prefix("snapblk-weed-")
            .tempdir()
            .expect("there is a temporary folder");
        let keys = json!([{ "accessKey": USER, "secretKey": PASSWORD }]);
        let users =
            json!({ "identities": [{ "name": USER, "credentials": keys, "actions": ["Admin"] }] });
        fs::write(folder.path().join("users.json"), users.to_string()).expect("there is room");
        let addresses: [SocketAddr; 8] = free_addresses();
        let ports = ["s3", "master", "volume", "filer"]
            .iter()
            .flat_map(|part| [format!("{part}.port"), format!("{part}.port.grpc")]);
        let mut command = Command::new(program);
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        command.args([
            "-s3",
            "-s3.config=users.json",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=64",
        ]);
        command.args(["-master.raftHashicorp", "-volume.minFreeSpace=100MiB"]);
        command.args(
            ports
                .zip(addresses)
                .map(|(flag, address)| format!("-{flag}={}", address.port())),
        );
        command
            .current_dir(folder.path())
            .env("HOME", folder.path())
            .env("TMPDIR", folder.path());
        let (_process, address) = (
            Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null())),
            addresses[0],
        );
        wait_until("SeaweedFS", || answers(address).is_some());
        let host = host_at(address);
        curl(
            &host,
            &[
                "--retry",
                "30",
                "--retry-delay",
                "1",
                "-X",
                "PUT",
                &format!("http://{address}/{BUCKET}"),
            ],
        );
        Self {
            _process,
            address,
            _folder: folder,
        }
    }
}

fn answers(address: SocketAddr) -> Option<()> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream
        .write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .ok()?;
    stream.read_exact(&mut [0]).ok()
}
