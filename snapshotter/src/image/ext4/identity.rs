//! The random numbers that set one filesystem apart from every other.

pub struct Identity {
    pub uuid: [u8; 16],
    /// Seeds the hash of the folders' indexes. It is random so that no image can choose names
    /// whose hashes collide.
    pub hash_seed: [u32; 4],
}

impl Identity {
    /// Neither number is zero, which ext4 would read as "not set".
    pub fn random() -> Self {
        Self {
            uuid: fastrand::u128(1..).to_le_bytes(),
            hash_seed: std::array::from_fn(|_| fastrand::u32(1..)),
        }
    }
}
