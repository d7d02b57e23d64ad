//! End-to-end tests: everything here goes through the real binaries.

mod checkpoints;
mod collecting;
mod command_line;
mod containers;
mod copies;
mod database;
mod detaching;
mod eviction;
mod fleet;
mod flushes;
mod full_disk;
mod golden;
mod golden_sharing;
mod groups;
mod guests;
mod hostile;
mod importing;
mod interface;
mod jails;
mod killed_commands;
mod kills;
mod lazy;
mod libblkio;
mod limits;
mod memory;
mod model;
mod mount_workers;
mod mounting;
mod own_vms;
mod persistence;
mod power_cuts;
mod production;
mod recovering;
mod released;
mod reloading;
mod restoring;
mod rules;
mod s3;
mod safety;
mod sealing;
mod serving;
mod sharing;
mod space;
mod stores;
mod suspending;
mod trimming;
mod tutorial;
mod upkeep;
mod virtio;
mod volumes;
mod watching;
mod worker_starts;
mod writeback;

/// Exit statuses, each with the code that goes with it.
mod exit {
    pub const FAILED: (i32, &str) = (1, "failed");
    pub const UNSUPPORTED: (i32, &str) = (1, "unsupported");
    pub const USAGE: (i32, &str) = (2, "usage");
    pub const NOT_FOUND: (i32, &str) = (3, "not_found");
    pub const EXISTS: (i32, &str) = (4, "exists");
    pub const BUSY: (i32, &str) = (4, "busy");
    pub const DIVERGED: (i32, &str) = (4, "diverged");
    pub const UNPUSHED: (i32, &str) = (4, "unpushed");
    pub const CORRUPT: (i32, &str) = (5, "corrupt");
    pub const UNAVAILABLE: (i32, &str) = (6, "unavailable");
}
