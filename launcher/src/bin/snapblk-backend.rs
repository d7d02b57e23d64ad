//! Serves one disk: its keeper, or with the argument `worker`, its worker.

fn main() -> std::process::ExitCode {
    snapblk::backend_main()
}
