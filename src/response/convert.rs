//! A handler's own denials and decisions as responses, and how an enclosing layer finds them there.

use http::{Extensions, Response};

use super::{Cause, Refusal, Renderer};
use crate::decision::{Decision, Denial};

/// Marks a response that is the default rendering of a denial.
#[derive(Clone)]
struct Unstyled(Refusal);

/// The decisions that a handler returned. Unlike a plain extension, a second keeps the first.
#[cfg(feature = "axum")]
#[derive(Clone, Default)]
struct Returned(Vec<Decision>);

/// What a response says of the limits that its handler checked.
pub(crate) struct Reported {
    pub(crate) refusal: Option<Refusal>,
    pub(crate) decisions: Vec<Decision>,
}

impl Reported {
    /// Takes the denial out, so that only the nearest layer renders it.
    pub(crate) fn take(extensions: &mut Extensions) -> Self {
        let refusal = extensions.remove().map(|Unstyled(refusal)| refusal);
        #[cfg(feature = "tonic")]
        let refusal = refusal.or_else(|| take_from_status(extensions));
        let decisions = extensions.get::<Decision>().cloned().into_iter();
        #[cfg(feature = "axum")]
        let decisions = decisions.chain(extensions.remove::<Returned>().unwrap_or_default().0);
        Self { refusal, decisions: decisions.collect() }
    }
}

/// A 429 or a 503, with `Retry-After`, the default quota headers and a problem body.
impl<B: From<String>> From<Denial> for Response<B> {
    fn from(denial: Denial) -> Self {
        let refusal = Refusal(Cause::Denied(denial));
        let mut response = Renderer::default().refuse_http(&refusal, None);
        response.extensions_mut().insert(Unstyled(refusal));
        response.map(|body| String::from_utf8_lossy(&body).into_owned().into())
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Denial {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

/// Has the enclosing layer put this decision in the response's quota headers.
#[cfg(feature = "axum")]
impl axum::response::IntoResponseParts for Decision {
    type Error = std::convert::Infallible;

    fn into_response_parts(
        self,
        mut response: axum::response::ResponseParts,
    ) -> Result<axum::response::ResponseParts, Self::Error> {
        response.extensions_mut().get_or_insert_default::<Returned>().0.push(self);
        Ok(response)
    }
}

/// `RESOURCE_EXHAUSTED` or `UNAVAILABLE`, with `grpc-retry-pushback-ms` and a `RetryInfo` detail.
#[cfg(feature = "tonic")]
impl From<Denial> for tonic::Status {
    fn from(denial: Denial) -> Self {
        let refusal = Refusal(Cause::Denied(denial));
        let response = Renderer::default().refuse_grpc(&refusal, super::grpc::ContentType::PLAIN);
        let (mut head, _) = response.into_parts();
        head.headers.remove(http::header::CONTENT_TYPE);
        let mut status =
            Self::from_header_map(&head.headers).unwrap_or_else(|| Self::resource_exhausted(""));
        status.set_source(std::sync::Arc::new(refusal));
        status
    }
}

/// tonic keeps a handler's status in the response, and the status keeps its source.
#[cfg(feature = "tonic")]
fn take_from_status(extensions: &mut Extensions) -> Option<Refusal> {
    /// Marks a gRPC status as rendered. The status itself stays in the response, for other layers to read.
    #[derive(Clone)]
    struct Restyled;

    let source = std::error::Error::source(extensions.get::<tonic::Status>()?)?;
    let refusal = source.downcast_ref::<Refusal>()?.clone();
    extensions.insert(Restyled).is_none().then_some(refusal)
}
