//! The commands of `docs/tutorial.md`, `docs/agents.md` and `docs/failover.md` work, and print what the pages show.
//!
//! With `SNAPBLK_TEST_TUTORIAL=FOLDER`, each test also writes its page into that folder, with the output of this run.

use std::fs;
use std::path::Path;

use snapblk_tests::guest::{self, kernel_cache};
use snapblk_tests::host::Host;
use snapblk_tests::minio::Minio;
use snapblk_tests::process::tool;

use crate::containers::images::busybox_in_registry;

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");
const AGENTS: &str = include_str!("../../docs/agents.md");
const FAILOVER: &str = include_str!("../../docs/failover.md");
/// The roots that the tutorial uses.
const ROOTS: [&str; 2] = ["first", "second"];
/// The script prints this line after each command, so that their outputs can be told apart.
const SEPARATOR: &str = "-- end of a command --\n";
/// The page shows this in place of the test's scratch folder.
const SHOWN_FOLDER: &str = "~/tutorial/";

/// A command in a `console` block, with the page's text up to it and the output that the page shows for it.
struct Step {
    text_before: String,
    command: String,
    output: String,
}

impl Step {
    /// Whether the output is JSON or a guest's. Any other is worded for people, and may change.
    fn has_stable_output(&self) -> bool {
        self.command.contains("| jq ") || self.command.contains("--quiet")
    }
}

struct Page {
    steps: Vec<Step>,
    text_after: String,
}

impl Page {
    fn parse(markdown: &str) -> Self {
        let mut steps = Vec::new();
        let mut text = String::new();
        let mut in_console = false;
        for line in markdown.split_inclusive('\n') {
            if !in_console || line.starts_with("```") {
                in_console = line == "```console\n";
                text.push_str(line);
            } else if let Some(command) = line.strip_prefix("$ ") {
                steps.push(Step {
                    text_before: std::mem::take(&mut text),
                    command: command.trim_end().into(),
                    output: String::new(),
                });
            } else {
                let step = steps.last_mut().expect("a block starts with a command");
                step.output.push_str(line);
            }
        }
        Self {
            steps,
            text_after: text,
        }
    }

    /// The page's Markdown, with these outputs in place of its own.
    fn with_outputs(&self, outputs: &[String]) -> String {
        let mut markdown = String::new();
        for (step, output) in self.steps.iter().zip(outputs) {
            markdown += &format!("{}$ {}\n{output}", step.text_before, step.command);
        }
        markdown + &self.text_after
    }
}

/// Runs the commands in one shell, as a reader would, and returns what each printed. All of them must succeed.
fn run_in_shell(host: &Host, set_up: &str, steps: &[Step]) -> Vec<String> {
    // The shell's first argument is the path of `snapblk`.
    let mut script = String::from("set -euo pipefail; exec 2>&1; PATH=$(dirname \"$1\"):$PATH\n");
    script += set_up;
    for step in steps {
        script += &format!("{}\nprintf %s '{SEPARATOR}'\n", step.command);
    }
    fs::write(host.path("tutorial.sh"), script).unwrap();

    let printed = tool(&mut host.wrapped(&["timeout", "15m", "bash", "tutorial.sh"], ""));
    let printed = printed.replace(host.path("").to_str().unwrap(), SHOWN_FOLDER);
    printed
        .split_terminator(SEPARATOR)
        .map(String::from)
        .collect()
}

/// `set_up` has lines for the shell that take the place of the page's `sh` block.
fn check_page(host: &Host, file_name: &str, markdown: &str, set_up: &str) {
    let page = Page::parse(markdown);
    assert!(page.steps.iter().any(Step::has_stable_output));

    let outputs = run_in_shell(host, set_up, &page.steps);

    assert_eq!(outputs.len(), page.steps.len());
    if let Some(folder) = std::env::var_os("SNAPBLK_TEST_TUTORIAL") {
        let file = Path::new(&folder).join(file_name);
        fs::write(file, page.with_outputs(&outputs)).unwrap();
    }
    for (step, output) in page.steps.iter().zip(&outputs) {
        if step.has_stable_output() {
            assert_eq!(*output, step.output, "{}", step.command);
        }
    }
}

/// Spares each root the download of a guest's kernel.
fn share_kernel(host: &Host) {
    for root in ROOTS {
        let root = host.path(root);
        fs::create_dir(&root).unwrap();
        std::os::unix::fs::symlink(kernel_cache(), root.join("guest")).unwrap();
    }
}

#[test]
#[cfg_attr(
    not(all(has_minio, has_guest)),
    ignore = "it needs MinIO, QEMU and busybox-static"
)]
fn the_tutorials_commands_work_and_print_what_it_shows() {
    // This takes the place of the tutorial's `sh` block, which starts MinIO on a fixed port.
    let minio = Minio::start();
    let host = minio.host();
    share_kernel(&host);
    check_page(&host, "tutorial.md", TUTORIAL, "");
}

#[test]
#[cfg_attr(not(has_guest), ignore = "QEMU or busybox-static is not installed")]
fn the_guide_for_agents_works_and_prints_what_it_shows() {
    let host = Host::default();
    guest::share_kernel(&host);
    let (_registry, source) = busybox_in_registry(&host, &[]);
    check_page(&host, "agents.md", AGENTS, &format!("IMAGE={source}\n"));
}

#[test]
#[cfg_attr(
    not(all(has_minio, has_mounts)),
    ignore = "it needs MinIO, and root for its mounts"
)]
fn the_guide_to_failing_over_works_and_prints_what_it_shows() {
    let minio = Minio::start();
    let set_up = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n";
    check_page(&minio.host(), "failover.md", FAILOVER, set_up);
}
