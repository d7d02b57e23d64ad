//! What a command does as the superuser, so as to reach into a VM's jail.
//!
//! A command that the superuser starts becomes the owner of the root, who cannot enter a jail. So
//! it first opens the files that its command line names.

mod place;

pub use self::place::open_path;
