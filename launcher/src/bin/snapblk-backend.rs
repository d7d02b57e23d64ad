//! Serves or mounts one disk. With the argument `worker`, it is the worker of such a server.

fn main() -> std::process::ExitCode {
    snapblk::backend_main()
}
