//! Why a layer does not call its inner service.

use std::fmt;

use http::StatusCode;

use crate::decision::Denial;
use crate::identity::Name;
use crate::key::NoPeer;

/// Why a layer did not let a request through, for
/// [`refusal_response`](crate::RateLimitLayerBuilder::refusal_response).
///
/// It is a [`Denial`], a key that the request lacks, or a peer address that the server does not
/// provide. It displays as the default body's `detail`, which holds none of the client's text.
#[derive(Clone, Debug)]
pub struct Refusal(pub(crate) Cause);

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    Denied(Denial),
    /// With the rule's name.
    MissingKey(Name),
    NoPeer,
}

impl Refusal {
    /// 429 over a limit, 503 without the backend, 400 for a missing key, or 500 with no peer address.
    pub fn status(&self) -> StatusCode {
        match &self.0 {
            Cause::Denied(denial) if denial.is_unavailable() => StatusCode::SERVICE_UNAVAILABLE,
            Cause::Denied(_) => StatusCode::TOO_MANY_REQUESTS,
            Cause::MissingKey(_) => StatusCode::BAD_REQUEST,
            Cause::NoPeer => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The denial, if the status is 429 or 503.
    pub fn denial(&self) -> Option<&Denial> {
        if let Cause::Denied(denial) = &self.0 { Some(denial) } else { None }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Denied(denial) => denial.fmt(f),
            Cause::MissingKey(rule) => {
                write!(f, "the request lacks the key that the rule {} counts by", rule.as_str())
            }
            Cause::NoPeer => f.write_str(NoPeer::ADVICE),
        }
    }
}

impl std::error::Error for Refusal {}
