//! The cache's budget: the space that its layers may take before some are evicted.

use crate::model::units;

/// How much space the layers may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// This number of bytes.
    Bytes(u64),
    /// This share of the root's filesystem.
    Percent(u8),
}

impl Default for Budget {
    fn default() -> Self {
        Self::Percent(80)
    }
}

impl Budget {
    /// Parses a size such as `100G`, or a percentage such as `80%`.
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Some(number) = text.trim().strip_suffix('%') {
            return match number.trim().parse() {
                Ok(percent @ 0..=100) => Ok(Self::Percent(percent)),
                _ => Err("write a whole share from 0% to 100%".into()),
            };
        }
        match units::size(text) {
            Ok(bytes) => Ok(Self::Bytes(bytes)),
            Err(advice) => Err(format!("{advice}, or a share such as 80%")),
        }
    }
}
