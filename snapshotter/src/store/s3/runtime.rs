//! The async runtime that the SDK needs, behind calls that block.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

use crate::parallel::cpus;

/// The threads that move the bytes of every S3 store.
pub fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(cpus())
            .enable_all()
            .build()
            .expect("a few threads can be started")
    });
    &RUNTIME
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    runtime().block_on(future)
}
