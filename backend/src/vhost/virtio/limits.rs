//! The limits of the virtio-blk device.

/// The most queues. QEMU asks for one for each of the guest's CPUs.
pub const MAX_QUEUES: u16 = 64;
/// The most descriptors in a queue.
pub const MAX_QUEUE_SIZE: u16 = 1024;
/// The most descriptors, and the most segments of data, that one request may have.
pub const MAX_SEGMENTS: usize = MAX_QUEUE_SIZE as usize;
/// The longest discard or write-zeroes: 1 GiB. This bounds the time that one can hold up its queue.
pub const MAX_ZEROED_SECTORS: u32 = 1 << 21;
