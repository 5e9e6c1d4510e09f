//! Rules and holds, for a client's own calls.

use std::iter::once;

use http::{Response, request::Parts};

use super::matches::{Matches, Scratch};
use super::rules::{CheckedRule, Rules};
use super::{Count, ResponseBody, Rule};
use crate::clock::Micros;
use crate::counter::OwnedCheck;
use crate::error::Error;
use crate::key;
use crate::limit::Limit;
use crate::limiter::Hold;
use crate::response::{Refusal, ResponseStatus};

/// The rules that a paced call counts under, beside its layer's own limit.
#[derive(Debug, Default)]
pub(crate) struct OutgoingRules(Rules);

/// What one limit makes of a call.
#[derive(Debug)]
pub(crate) struct Applied {
    pub(crate) check: OwnedCheck,
    /// `None` unless the rule has its own.
    pub(crate) max_wait: Option<Micros>,
    /// Whether the caller may settle the charge.
    pub(crate) has_receipt: bool,
    count: Count,
}

impl OutgoingRules {
    /// The layer's own limit is checked with the rules, as the first, so that none has its name.
    pub(crate) fn new(own: &Limit, rules: impl IntoIterator<Item = Rule>) -> Result<Self, Error> {
        let own = Rule::from_limit(own.clone(), key::constant(""));
        Rules::new(once(own).chain(rules)).map(Self)
    }

    /// The rules that apply, in their order.
    pub(crate) fn apply(&self, request: &Parts) -> Result<Vec<Applied>, Refusal> {
        let (scratch, mut matches) = (Scratch::default(), Matches::default());
        matches.find(self.0.get(1..).unwrap_or_default(), request, &scratch)?;
        let applied = |(check, CheckedRule { options, .. }): (_, &CheckedRule)| Applied {
            check,
            max_wait: Some(options.max_wait).filter(|&wait| wait > 0),
            has_receipt: options.has_receipt,
            count: options.count.clone(),
        };
        Ok(matches.owned_checks().into_iter().zip(matches.rules.of(&self.0)).map(applied).collect())
    }
}

impl Applied {
    /// A check that no rule's options bear on.
    pub(crate) fn plain(check: OwnedCheck) -> Self {
        Self { check, max_wait: None, has_receipt: false, count: Count::all() }
    }

    pub(crate) fn counts(&self, status: ResponseStatus) -> bool {
        self.count.includes(status)
    }
}

impl Hold {
    /// Moves the hold that a [`PaceLayer`](crate::PaceLayer) put in a response's extensions into its
    /// body. The call is then in flight until that body ends, fails or is dropped.
    ///
    /// ```
    /// use tower::{ServiceBuilder, ServiceExt};
    /// use tower_quota::{Hold, Limit, Limiter, MemoryBackend, PaceLayer, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower::BoxError> {
    /// let (limiter, streams) = (Limiter::new(MemoryBackend::new()), Limit::new("streams", Quota::in_flight(1))?);
    /// let client = ServiceBuilder::new()
    ///     .map_response(Hold::move_to_body)
    ///     .layer(PaceLayer::new(limiter.clone(), streams.clone()))
    ///     .service_fn(async |_| http::Response::builder().body(String::from("A long answer")));
    ///
    /// let body = client.oneshot(http::Request::get("http://upstream/").body(())?).await?.into_body();
    /// assert_eq!(limiter.usage(&streams, "upstream").await?.used(), 1);
    /// drop(body);
    /// assert_eq!(limiter.usage(&streams, "upstream").await?.used(), 0);
    /// # Ok(())
    /// # }
    /// ```
    pub fn move_to_body<B>(mut response: Response<B>) -> Response<ResponseBody<B>> {
        let hold = response.extensions_mut().remove();
        response.map(|body| ResponseBody::watching(body, None, hold))
    }
}
