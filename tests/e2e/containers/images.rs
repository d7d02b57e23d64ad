//! Layers made entry by entry, images made of them by umoci, and Debian's registry on loopback.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use snapblk_tests::guest::Tree;
use snapblk_tests::host::Host;
use snapblk_tests::process::{Process, tool, wait_for};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

/// The one account of a registry that asks for a login.
pub const ACCOUNT: &str = "tester:open-sesame";
const HTPASSWD: &str = "tester:$2b$04$PbWNTkLEE4vvfMw2pfxGI.WwEKyVl8soI8AuYyiTf3fbtHX52h5eu";

/// A tar whose entries need not be possible on this host.
pub struct Layer(Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// Records, such as `uid` or `SCHILY.xattr.user.a`, for the next entry.
    pub fn pax(&mut self, records: &[(&str, &[u8])]) -> &mut Self {
        self.0
            .append_pax_extensions(records.iter().copied())
            .unwrap();
        self
    }

    /// An entry of root's, from 1970, unless `adjust` or PAX records say otherwise.
    pub fn entry(
        &mut self,
        kind: EntryType,
        path: impl AsRef<[u8]>,
        data: &[u8],
        adjust: impl FnOnce(&mut Header),
    ) -> &mut Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(data.len() as u64);
        adjust(&mut header);
        header.set_cksum();
        self.pax(&[("path", path.as_ref())])
            .0
            .append(&header, data)
            .unwrap();
        self
    }

    pub fn file(&mut self, path: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> &mut Self {
        self.entry(EntryType::Regular, path, data.as_ref(), |_| {})
    }

    pub fn link(&mut self, kind: EntryType, path: &str, target: impl AsRef<OsStr>) -> &mut Self {
        self.pax(&[("linkpath", target.as_ref().as_bytes())])
            .entry(kind, path, b"", |_| {})
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        std::mem::replace(self, Self::new()).0.into_inner().unwrap()
    }
}

/// Adds the image `tag` to the OCI layout `layout` in the host's folder. `config` is for `umoci config`.
pub fn build(host: &Host, tag: &str, layers: &[Vec<u8>], config: &[&str]) {
    host.shell(&format!(
        "[ -d layout ] || umoci init --layout layout; umoci new --image layout:{tag}"
    ));
    for layer in layers {
        fs::write(host.path("layer.tar"), layer).unwrap();
        host.shell(&format!(
            "umoci raw add-layer --image layout:{tag} layer.tar"
        ));
    }
    let image = format!("layout:{tag}");
    tool(
        Command::new("umoci")
            .args(["config", "--image", &image])
            .args(config)
            .current_dir(host.path("")),
    );
}

/// Builds an image whose file `/hello` holds its tag.
pub fn greeter(host: &Host, tag: &str, config: &[&str]) {
    build(
        host,
        tag,
        &[Layer::new().file("hello", tag).bytes()],
        config,
    );
}

/// A layer that a guest can run from, with busybox and these programs of this machine.
pub fn busybox_layer(host: &Host, programs: &[&str]) -> Vec<u8> {
    let tree = Tree::new(host);
    programs
        .iter()
        .for_each(|program| tree.add_program(program, program.rsplit('/').next().unwrap()));
    host.shell("tar -C tree --owner=0 --group=0 -cf layer.tar . && rm -r tree");
    fs::read(host.path("layer.tar")).unwrap()
}

/// Starts a registry, and returns it with the `docker://` source of a busybox image in it. `config` has
/// words such as `--config.env=A=b`, `--config.workingdir=/tmp`, `--config.entrypoint=sh` and `--config.cmd=-i`.
pub fn busybox_in_registry(host: &Host, config: &[&str]) -> (Registry, String) {
    let registry = Registry::start(false);
    build(host, "busybox", &[busybox_layer(host, &[])], config);
    let source = registry.push(host, "busybox", "");
    (registry, source)
}

/// A running `docker-registry`, killed when dropped.
pub struct Registry {
    _process: Process,
    pub address: SocketAddr,
    pub folder: TempDir,
}

impl Registry {
    pub fn start(needs_login: bool) -> Self {
        let folder = tempfile::Builder::new()
            .prefix("snapblk-registry-")
            .tempdir()
            .unwrap();
        let path = |name| folder.path().join(name);
        let auth = if needs_login {
            "auth: {htpasswd: {realm: tests, path: htpasswd}}"
        } else {
            ""
        };
        let storage = format!(
            "storage: {{filesystem: {{rootdirectory: {:?}}}}}",
            path("data")
        );
        fs::write(
            path("config.yml"),
            format!("version: 0.1\nhttp: {{addr: '127.0.0.1:0'}}\n{storage}\n{auth}\n"),
        )
        .unwrap();
        fs::write(path("htpasswd"), HTPASSWD).unwrap();
        let mut command = Command::new("docker-registry");
        command
            .args(["serve", "config.yml"])
            .current_dir(folder.path());
        let process = Process::spawn(
            command
                .stdout(Stdio::null())
                .stderr(File::create(path("log")).unwrap()),
        );
        let address = wait_for("the registry", || {
            let log = fs::read_to_string(path("log")).ok()?;
            log.split_once("listening on ")?
                .1
                .split_once('"')?
                .0
                .parse()
                .ok()
        });
        Self {
            _process: process,
            address,
            folder,
        }
    }

    /// Copies an image of the host's layout here, with these options of skopeo's, and returns its source.
    pub fn push(&self, host: &Host, tag: &str, options: &str) -> String {
        let source = self.source(tag);
        let access = format!("--dest-tls-verify=false --dest-creds {ACCOUNT}");
        host.shell(&format!(
            "skopeo --insecure-policy copy -q {access} {options} oci:layout:{tag} {source}"
        ));
        source
    }

    pub fn source(&self, tag: &str) -> String {
        format!("docker://{}/team/app:{tag}", self.address)
    }
}
