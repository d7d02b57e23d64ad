//! PostgreSQL in a guest, driven through that guest's shell.

use std::io::{BufReader, Lines, Write};
use std::process::ChildStdout;
use std::time::Duration;

use snapblk_tests::guest;
use snapblk_tests::host::Host;
use snapblk_tests::process::Process;

/// Runs each line of its input as PostgreSQL's user, and prints [`DONE`] after it. A failure ends it.
const SHELL: &str = r#"
    PATH=$PATH:$(echo /usr/lib/postgresql/*/bin)
    export PATH PGDATA=/var/lib/postgresql/bench PGHOST=/dev/shm PGDATABASE=postgres
    as_postgres() { setpriv --reuid postgres --regid postgres --init-groups "$@"; }
    cd /
    while read -r line; do eval "$line" </dev/null; echo done; done"#;
const DONE: &str = "done";

/// The guest may get the process ID of the last boot's server, which would pass for a running one.
const START: &str = "rm -f $PGDATA/postmaster.pid; as_postgres pg_ctl start --timeout 600 --log /dev/shm/log \
                     -o '-c listen_addresses= -c unix_socket_directories=/dev/shm'";

/// Each transaction adds the same amount to an account, a teller and a branch, and logs that.
const AUDIT: &str = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers), \
                     (SELECT sum(bbalance) FROM pgbench_branches), sum(delta), count(*) FROM pgbench_history";

const FLUSHED_QUERY: &str = "SELECT 'flushed', pg_current_wal_flush_lsn() - '0/0'";

const TRACING: &str = "/sys/kernel/tracing";

/// A guest whose server is running.
pub struct Postgres {
    run: Process,
    output: Lines<BufReader<ChildStdout>>,
}

impl Postgres {
    /// Makes a cluster with checksums on its pages, and 400,000 accounts. `arguments` go to `run`.
    pub fn initialize(host: &Host, arguments: &str) {
        let mut postgres = Self::boot_shell(host, arguments);
        postgres.shell("as_postgres initdb --data-checksums --no-sync --auth trust");
        postgres.shell(START);
        postgres.shell("as_postgres pgbench --initialize --scale 4 --init-steps dtGvp");
        postgres.stop();
    }

    /// Returns once the server has recovered, and takes connections.
    pub fn boot(host: &Host, arguments: &str) -> Self {
        let mut postgres = Self::boot_shell(host, arguments);
        postgres.shell(START);
        postgres
    }

    fn boot_shell(host: &Host, arguments: &str) -> Self {
        let (run, output) = guest::start(host, &format!("{arguments} --memory 1G"), SHELL);
        Self { run, output }
    }

    /// Runs pgbench, and returns how many transactions it has committed. Five times a second, `on_flushed` hears how
    /// many bytes of the server's log are durable.
    pub fn bench(&mut self, time: Duration, on_flushed: impl Fn(u64)) -> u64 {
        let seconds = time.as_secs();
        let watch = format!(
            r#"printf '%s\n' "{FLUSHED_QUERY} \watch 0.2" | as_postgres timeout {seconds} psql -At"#
        );
        // A vacuum would also empty the history, which the audit needs.
        let bench = format!("pgbench --no-vacuum --protocol prepared --client 4 --time {seconds}");

        let line = format!("{watch} & as_postgres {bench}; wait");
        let output = self.shell_watching(&line, |printed| {
            if let Some(bytes) = parse_flushed(printed) {
                on_flushed(bytes);
            }
        });
        let count = output
            .iter()
            .find_map(|line| line.strip_prefix("number of transactions actually processed: "));
        count
            .expect("pgbench says how many")
            .parse()
            .expect("it is a number")
    }

    /// Runs pgbench and then a checkpoint, and returns the kernel's trace of their requests to the disk.
    pub fn record(&mut self, time: Duration) -> Vec<String> {
        self.shell(&format!("mount -t tracefs none {TRACING}; cd {TRACING}"));
        self.shell("echo 32768 >buffer_size_kb; echo 0 >options/context-info");
        self.shell("echo block_rq_issue block_rq_complete >set_event; cd /");
        self.bench(time, |_| {});
        self.shell("as_postgres psql --command CHECKPOINT");
        self.shell(&format!(
            "echo 0 >{TRACING}/tracing_on; cat {TRACING}/trace"
        ))
    }

    /// Checks that the balances are equal, and returns how many transactions have made them.
    pub fn audit(&mut self) -> u64 {
        let output = self.shell(&format!("as_postgres psql -At --command '{AUDIT}'"));
        let fields: Vec<&str> = output[0].split('|').collect();
        let (count, sums) = fields.split_last().expect("there is a row");
        assert!(
            sums.iter().all(|sum| *sum == sums[0]),
            "the balances differ: {sums:?}"
        );
        count.parse().expect("it is a number")
    }

    /// How many bytes of its log are durable.
    pub fn flushed_bytes(&mut self) -> u64 {
        let output = self.shell(&format!(
            "as_postgres psql -At --command \"{FLUSHED_QUERY}\""
        ));
        parse_flushed(&output[0]).expect("it answers")
    }

    pub fn stop(mut self) {
        self.shell("as_postgres pg_ctl stop --timeout 600");
        drop(self.run.0.stdin.take());
        assert!(self.run.wait().success());
    }

    fn shell(&mut self, line: &str) -> Vec<String> {
        self.shell_watching(line, |_| {})
    }

    fn shell_watching(&mut self, line: &str, on_output: impl Fn(&str)) -> Vec<String> {
        let input = self.run.0.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}").expect("the guest runs");

        let mut printed = Vec::new();
        for output in self.output.by_ref() {
            let output = output.expect("it prints text");
            if output == DONE {
                return printed;
            }
            on_output(&output);
            printed.push(output);
        }
        panic!("{line} has failed in the guest, after {printed:?}");
    }
}

fn parse_flushed(line: &str) -> Option<u64> {
    line.strip_prefix("flushed|")?.parse().ok()
}
