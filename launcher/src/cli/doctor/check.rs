//! The result of one of `doctor`'s checks.

#[derive(Debug)]
pub struct Check {
    pub name: &'static str,
    pub status: Verdict,
    /// What was found.
    pub detail: String,
    /// What to do about it, unless all is well.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    /// snapblk works, but more slowly, with less protection, or without some feature.
    Warning,
    Failed,
}

/// A [`Check`] that has no name yet.
pub struct Finding {
    status: Verdict,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    pub fn ok(detail: impl ToString) -> Self {
        Self {
            status: Verdict::Ok,
            detail: detail.to_string(),
            remedy: None,
        }
    }

    pub fn warning(detail: impl ToString, remedy: &str) -> Self {
        Self {
            status: Verdict::Warning,
            detail: detail.to_string(),
            remedy: Some(remedy.into()),
        }
    }

    pub fn failed(detail: impl ToString, remedy: &str) -> Self {
        Self {
            status: Verdict::Failed,
            detail: detail.to_string(),
            remedy: Some(remedy.into()),
        }
    }

    pub fn named(self, name: &'static str) -> Check {
        Check {
            name,
            status: self.status,
            detail: self.detail,
            remedy: self.remedy,
        }
    }
}
