//! A handler's way to its request's [`Admission`].

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use http::request::Parts;

use crate::limiter::Admission;

/// The admission that a layer has put in the request. Where no rule with a receipt applied, as to an
/// exempt or an unlimited request, it is one with no outcomes, whose meters do nothing.
impl<S: Sync> FromRequestParts<S> for Admission {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _state: &S) -> Result<Self, Infallible> {
        Ok(request.extensions.get().cloned().unwrap_or_else(Self::unlimited))
    }
}
