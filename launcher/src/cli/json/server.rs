//! What `serve` and `mount` print, and how other commands show a disk's server.

use serde::Serialize;
use snapblk_backend::CacheMode;
use snapblk_backend::owner::control::Status;
use snapblk_cache::model::id::RecordId;
use snapblk_cache::model::name::Name;

use super::transfer::Pushed;
use crate::engine::commands::reload;
use crate::engine::serve;

/// One line of the output of `serve` or `mount`.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Ready {
        name: Name,
        id: RecordId,
        size_bytes: u64,
        socket: Option<String>,
        file: Option<String>,
        pid: u32,
    },
    Pushed(Box<Pushed>),
}

impl From<&serve::Event<'_>> for Event {
    fn from(event: &serve::Event<'_>) -> Self {
        match event {
            serve::Event::Ready {
                name,
                id,
                size_bytes,
                socket,
                file,
                pid,
            } => Self::Ready {
                name: Name::clone(name),
                id: *id,
                size_bytes: *size_bytes,
                socket: socket.clone(),
                file: file.clone(),
                pid: *pid,
            },
            serve::Event::Pushed(pushed) => Self::Pushed(Box::new(Pushed::from(*pushed))),
        }
    }
}

/// The process that serves a disk, in the results of `inspect` and `stats`.
#[derive(Serialize)]
pub struct Server {
    pid: u32,
    worker_pid: Option<u32>,
    socket: Option<String>,
    file: Option<String>,
    cache: Option<&'static str>,
    read_only: bool,
    attached: bool,
    worker_restarts: u64,
    stalled: Option<String>,
}

impl From<&Status> for Server {
    fn from(status: &Status) -> Self {
        Self {
            pid: status.pid,
            worker_pid: status.worker_pid,
            socket: status.socket.clone(),
            file: status.file.clone(),
            cache: status.cache.map(cache_name),
            read_only: status.read_only,
            attached: status.attached,
            worker_restarts: status.worker_restarts,
            stalled: status.stalled.clone(),
        }
    }
}

/// The result of `reload`.
#[derive(Serialize)]
pub struct Reloaded {
    reloaded: Vec<ReloadedServer>,
}

#[derive(Serialize)]
struct ReloadedServer {
    name: Option<Name>,
    server: Server,
}

impl From<&reload::Reloaded> for Reloaded {
    fn from(result: &reload::Reloaded) -> Self {
        let reloaded = result.servers.iter().map(|server| ReloadedServer {
            name: server.disk.clone(),
            server: Server::from(&server.status),
        });
        Self {
            reloaded: reloaded.collect(),
        }
    }
}

fn cache_name(cache: CacheMode) -> &'static str {
    match cache {
        CacheMode::None => "none",
        CacheMode::Read => "read",
        CacheMode::Writeback => "writeback",
    }
}
