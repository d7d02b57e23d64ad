//! The cache's budget.

use crate::model::units;

/// How much space the layers may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// So many bytes.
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
    /// A size, or a percentage.
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        match text
            .trim()
            .strip_suffix('%')
            .map(|number| number.trim().parse())
        {
            None => units::size(text)
                .map(Self::Bytes)
                .map_err(|remedy| format!("{remedy}, or a share such as 80%")),
            Some(Ok(percent @ 0..=100)) => Ok(Self::Percent(percent)),
            Some(_) => Err("write a whole share from 0% to 100%".into()),
        }
    }
}
