//! The two numbers that set a filesystem apart from others.

#[derive(Clone, Copy)]
pub struct Identity {
    pub uuid: [u8; 16],
    /// Seeds the hash of the folders' indexes. Whoever knows it can choose names whose hashes collide,
    /// which makes lookups in their folder slow.
    pub hash_seed: [u32; 4],
}

impl Identity {
    pub fn random() -> Self {
        Self::derived(&fastrand::u128(..).to_le_bytes())
    }

    /// The same for the same `origin`. Neither number is zero, which ext4 would read as "not set".
    pub fn derived(origin: &[u8]) -> Self {
        let key = blake3::derive_key("snapblk ext4 identity", origin);
        let [mut uuid, seed]: [[u8; 16]; 2] = zerocopy::transmute!(key);
        uuid[0] |= 1;
        let words: [[u8; 4]; 4] = zerocopy::transmute!(seed);
        Self {
            uuid,
            hash_seed: words.map(|word| u32::from_le_bytes(word).max(1)),
        }
    }
}
