//! Rules and holds, for a client's own calls.

use std::iter::once;

use http::{Response, request::Parts};

use super::matches::{Matches, Scratch};
use super::rules::{CheckedRule, Rules};
use super::{Count, ResponseBody, Rule};
use crate::clock::Micros;
use crate::error::Error;
use crate::identity::Key;
use crate::key;
use crate::limit::{Charge, Limit};
use crate::limiter::{Hold, Limiter};
use crate::response::{Refusal, ResponseStatus};
use crate::settings::Declaration;

/// The rules that a paced call counts under, beside its layer's own limit.
#[derive(Debug)]
pub(crate) struct OutgoingRules {
    rules: Rules,
    _declared: Declaration,
}

/// What one limit's rule says of a call, beside its charge.
#[derive(Debug)]
pub(crate) struct Applied {
    /// `None` unless the rule has its own.
    pub(crate) max_wait: Option<Micros>,
    /// Whether the caller may settle the charge.
    pub(crate) has_receipt: bool,
    count: Count,
}

impl OutgoingRules {
    /// The layer's own limit is checked with the rules, as the first, so that none has its name.
    pub(crate) fn new(
        limiter: &Limiter,
        own: &Limit,
        rules: impl IntoIterator<Item = Rule>,
    ) -> Result<Self, Error> {
        let own = Rule::from_limit(own.clone(), key::constant(""));
        let rules = Rules::new(once(own).chain(rules))?;
        Ok(Self { _declared: rules.declare(limiter), rules })
    }

    /// The layer's own limit on `key`, and then the rules that apply, in their order. The charges are not yet
    /// under the settings.
    pub(crate) fn apply(
        &self,
        limiter: &Limiter,
        key: Key,
        request: &Parts,
    ) -> Result<(Vec<Charge>, Vec<Applied>), Refusal> {
        let (scratch, mut matches, rules) = (Scratch::default(), Matches::default(), &self.rules);
        matches.find(&rules[1..], limiter, request, &scratch)?;
        let applied = |CheckedRule { options, .. }: &CheckedRule| Applied {
            max_wait: Some(options.max_wait).filter(|&wait| wait > 0),
            has_receipt: options.has_receipt,
            count: options.count.clone(),
        };
        let charges =
            once(Charge::new(&rules[0].limit, key)).chain(matches.charges(rules, &scratch));
        Ok((
            charges.collect(),
            once(&rules[0]).chain(matches.rules.of(rules)).map(applied).collect(),
        ))
    }
}

impl Applied {
    pub(crate) fn counts(&self, status: ResponseStatus) -> bool {
        self.count.includes(status)
    }

    pub(crate) fn wants_receipt(&self) -> bool {
        self.has_receipt || self.count.needs_response()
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
