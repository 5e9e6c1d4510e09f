//! The body of a limited response.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::counting::Counting;
use crate::limiter::Hold;
use crate::response::ResponseStatus;

pin_project! {
    /// The response body of [`RateLimit`](super::RateLimit): the inner service's, unbuffered and
    /// unchanged, or a refusal's.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = Projected]
    enum Kind<B> {
        Inner { #[pin] body: B, watch: Option<Box<Watch>> },
        Refusal { unsent: Bytes },
    }
}

/// What waits for the body's end.
struct Watch {
    /// For a gRPC status in the trailers, which are held back until it is counted.
    counting: Option<Box<Counting>>,
    trailers: Option<Frame<Bytes>>,
    hold: Option<Hold>,
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn passing(body: B) -> Self {
        Self { kind: Kind::Inner { body, watch: None } }
    }

    pub(super) fn watching(body: B, counting: Option<Box<Counting>>, hold: Option<Hold>) -> Self {
        Self {
            kind: Kind::Inner {
                body,
                watch: Some(Box::new(Watch { counting, trailers: None, hold })),
            },
        }
    }

    pub(super) fn refusal(unsent: Bytes) -> Self {
        Self { kind: Kind::Refusal { unsent } }
    }
}

/// An empty body, which layers such as `CorsLayer` need for their own responses.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let (mut body, watch) = match self.project().kind.project() {
            Projected::Refusal { unsent } if unsent.is_empty() => return Poll::Ready(None),
            Projected::Refusal { unsent } => {
                return Poll::Ready(Some(Ok(Frame::data(mem::take(unsent)))));
            }
            Projected::Inner { body, watch: None } => return body.poll_frame(cx),
            Projected::Inner { body, watch: Some(watch) } => (body, watch),
        };
        if watch.trailers.is_none() {
            let frame = ready!(body.as_mut().poll_frame(cx));
            // The hold is released before the last frame goes out, so that the client's next request finds
            // the units free.
            if body.is_end_stream() || !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
                watch.hold = None;
            }
            let Some(counting) = &mut watch.counting else { return Poll::Ready(frame) };
            let trailers = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
            let Some(status) = trailers.and_then(ResponseStatus::of_trailers) else {
                return Poll::Ready(frame);
            };
            counting.settle(status);
            watch.trailers = frame.and_then(Result::ok);
        }
        if let Some(counting) = &mut watch.counting {
            ready!(counting.poll_settled(cx));
        }
        Poll::Ready(watch.trailers.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, watch } => {
                body.is_end_stream() && watch.as_ref().is_none_or(|watch| watch.trailers.is_none())
            }
            Kind::Refusal { unsent } => unsent.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Refusal { unsent } => SizeHint::with_exact(unsent.len() as u64),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
