//! Container images of Debian with Python packages on top, as sandboxes for coding tasks have them.

use std::process::Command;

use snapblk_tests::host::Host;
use snapblk_tests::process::tool;

use crate::Options;

/// Each is a tag, and the package that its upper layer installs.
pub const TASKS: [(&str, &str); 4] = [
    ("django", "django==5.1.4"),
    ("flask", "flask==3.1.0"),
    ("numpy", "numpy==2.1.3"),
    ("pytest", "pytest==8.3.4"),
];

/// An OCI layout, beside the folders and the tars that its layers were made of.
pub struct Tasks {
    pub builder: Host,
}

impl Tasks {
    /// Makes the image `base`, and one on top of it for each of the [`TASKS`].
    pub fn build(options: &Options) -> Self {
        let builder = Host::default();
        builder.shell("mkdir base; umoci init --layout layout");
        let dump = format!("rdump / {}", builder.path("base").display());
        tool(
            Command::new("debugfs")
                .args(["-R", &dump])
                .arg(options.debian()),
        );
        builder.shell("rmdir base/lost+found; tar -C base -cf base.tar .");

        let tasks = Self { builder };
        tasks.add_image("base", &["base.tar"]);
        for (tag, package) in TASKS {
            tool(
                Command::new("python3")
                    .args(["-m", "pip", "install", "--quiet", package, "--target"])
                    .arg(tasks.builder.path(tag).join("opt/task")),
            );
            tasks.builder.shell(&format!(
                "tar -C {tag} -cf {tag}.tar opt
                 umoci raw add-layer --image layout:base --tag {tag} {tag}.tar"
            ));
        }
        tasks
    }

    /// Adds three images that have the files of a task, and none of its layers.
    ///
    /// `rebuilt` has other times, `squashed` has one layer, and `patched` has one other byte in each file that
    /// `patch.tar` holds.
    pub fn add_variants(&self, tag: &str) {
        self.builder.shell(&format!(
            "tar -C base --mtime=2001-01-01 -cf rebuilt-base.tar .
             tar -C {tag} --mtime=2001-01-01 -cf rebuilt.tar opt
             tar -cf squashed.tar -C base . -C ../{tag} ./opt/task
             mkdir patch
             (cd base; cp -a --parents usr/lib/*/libc.so.6 usr/lib/*/libssl.so.3 usr/bin/git ../patch)
             find patch -type f -exec dd if=/dev/urandom of={{}} bs=1 seek=300000 count=16 conv=notrunc status=none ';'
             tar -C patch -cf patch.tar usr
             cp -al base patched
             cp -a --remove-destination patch/usr patched
             tar -C patched -cf patched.tar ."
        ));
        self.add_image("rebuilt", &["rebuilt-base.tar", "rebuilt.tar"]);
        self.add_image("squashed", &["squashed.tar"]);
        self.add_image("patched", &["patched.tar", &format!("{tag}.tar")]);
        self.builder
            .shell("rm rebuilt-base.tar squashed.tar patched.tar");
    }

    fn add_image(&self, tag: &str, tars: &[&str]) {
        self.builder
            .shell(&format!("umoci new --image layout:{tag}"));
        for tar in tars {
            self.builder
                .shell(&format!("umoci raw add-layer --image layout:{tag} {tar}"));
        }
    }

    /// The command that imports an image under its tag.
    pub fn import(&self, tag: &str) -> String {
        format!(
            "import oci:{}:{tag} {tag}",
            self.builder.path("layout").display()
        )
    }

    /// Runs `work` while the layout lacks the blob of Debian's layer, so that an import fails if it asks for that.
    pub fn without_base_blob<T>(&self, work: impl FnOnce() -> T) -> T {
        let blob = self.builder.shell(
            "echo layout/blobs/sha256/$(skopeo inspect --raw oci:layout:base | jq -r '.layers[0].digest[7:]')",
        );
        self.builder
            .shell(&format!("mv {} hidden-blob", blob.trim()));
        let result = work();
        self.builder
            .shell(&format!("mv hidden-blob {}", blob.trim()));
        result
    }

    /// Checks a snapshot with `e2fsck`, and compares its files with those that umoci unpacks.
    pub fn assert_exact(&self, host: &Host, tag: &str) {
        let image = snapblk_tests::guest::check_filesystem(host, tag, false);
        self.builder.shell(&format!(
            "umoci raw unpack --rootless --image layout:{tag} theirs
             mkdir ours
             debugfs -R 'rdump / ours' {}
             rmdir ours/lost+found
             diff -r --no-dereference ours theirs
             rm -r ours theirs",
            image.display()
        ));
    }
}
