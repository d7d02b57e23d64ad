//! A real nginx on loopback that runs the configuration which the manual ships, as two peers.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Process, free_addresses, wait_until};

const SHIPPED: &str = include_str!("../../docs/nginx.conf");

/// The running peers, killed when dropped.
pub struct Nginx {
    _peers: [(Process, TempDir); 2],
    /// What each peer's own host gives to `--mirror`.
    pub mirrors: [String; 2],
}

impl Nginx {
    /// Caches the store at `origin`, for hosts that sign their requests for that address.
    pub fn start(origin: SocketAddr) -> Self {
        let [first_front, second_front, first, second] = free_addresses();
        let start = |front: SocketAddr, own: SocketAddr| {
            let folder = tempfile::Builder::new()
                .prefix("snapblk-nginx-")
                .tempdir()
                .expect("there is a temporary folder");
            fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755))
                .expect("it is ours");
            let edited = SHIPPED
                .replace("/var/cache/snapblk-mirror", "cache")
                .replace("listen 10.0.0.1:8481", &format!("listen {own}"))
                .replace("10.0.0.1:8481", &first.to_string())
                .replace("10.0.0.2:8481", &second.to_string())
                .replace("127.0.0.1:8480", &front.to_string())
                .replace(
                    "https://BUCKET.s3.us-east-1.amazonaws.com",
                    &format!("http://{origin}"),
                );
            assert!(
                !edited.contains("10.0.0.") && !edited.contains("amazonaws"),
                "it must reach only loopback"
            );
            let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|kind| format!("{kind}_temp_path {kind};\n"));
            let whole = format!(
                "daemon off; master_process off; pid pid; events {{}}\nhttp {{\n{}{edited}}}",
                scratch.concat()
            );
            fs::write(folder.path().join("nginx.conf"), whole).expect("there is room");
            let mut nginx = Command::new("/usr/sbin/nginx");
            let process = Process::spawn(
                nginx
                    .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                    .arg(folder.path()),
            );
            wait_until("nginx", || TcpStream::connect(own).is_ok());
            (process, folder)
        };
        let mirrors = [first_front, second_front].map(|front| format!("http://{front}"));
        Self {
            _peers: [start(first_front, first), start(second_front, second)],
            mirrors,
        }
    }
}
