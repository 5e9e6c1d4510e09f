//! The crate's one error type.

use std::{fmt, sync::Arc};

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A setting that cannot work, or a backend that cannot be reached.
///
/// The message names the value at fault and a form that works. It never holds a password.
/// A request that is over its limit is not an `Error` but a [`Denial`](crate::Denial).
///
/// ```
/// use tower_quota::Quota;
///
/// let error = "1,000/hour".parse::<Quota>().unwrap_err();
/// assert!(error.is_invalid());
/// assert!(error.to_string().contains("1000/hour"));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: Kind,
    message: String,
    cause: Option<Cause>,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Invalid,
    Unavailable,
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message.into(), None)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Kind::Unavailable, message.into(), None)
    }

    pub(crate) fn unavailable_because(message: String, cause: impl Into<Cause>) -> Self {
        Self::new(Kind::Unavailable, message, Some(cause.into()))
    }

    fn new(kind: Kind, message: String, cause: Option<Cause>) -> Self {
        Self(Arc::new(Details { kind, message, cause }))
    }

    /// Whether a setting or an argument is wrong, so that trying again cannot help.
    pub fn is_invalid(&self) -> bool {
        self.0.kind == Kind::Invalid
    }

    /// Whether the backend refused, failed or did not answer in time.
    pub fn is_unavailable(&self) -> bool {
        self.0.kind == Kind::Unavailable
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print this form, so it reads like the message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({})", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}

/// A value as an error message shows it: quoted, escaped, and cut short if it is long.
pub(crate) fn quoted(value: &str) -> String {
    const SHOWN_CHARS: usize = 80;
    match value.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{:?}...", &value[..end]),
        None => format!("{value:?}"),
    }
}
