//! Calls to the model, at a pace in requests and in tokens that all replicas share.

use std::time::Duration;

use axum::body::Body;
use futures_util::TryStreamExt;
use http::{Request, Response, StatusCode, Uri, header::CONTENT_TYPE, request::Parts};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde::{Deserialize, Serialize};
use tower::{BoxError, Layer, ServiceExt};
use tower_quota::{
    Admission, Denial, Error, Limit, Limiter, Meter, Pace, PaceLayer, Quota, Rule, key,
};

use crate::error::ApiError;

/// The longest that one attempt waits for its turn.
const MAX_WAIT: Duration = Duration::from_secs(10);
const ATTEMPTS: usize = 3;
const MODEL_TOKENS: &str = "model-tokens";

/// The body of a request, to the gateway and to the model alike.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Prompt {
    #[serde(rename = "prompt")]
    pub(crate) text: String,
    /// The longest answer that the caller wants.
    #[serde(default = "default_max_tokens")]
    pub(crate) max_tokens: u32,
}

fn default_max_tokens() -> u32 {
    100
}

impl Prompt {
    /// Words stand in for the model's tokeniser.
    fn tokens(&self) -> u64 {
        self.text.split_whitespace().count() as u64
    }

    /// The most that the prompt and its answer can come to.
    fn most_tokens(&self) -> u64 {
        self.tokens() + u64::from(self.max_tokens)
    }

    /// Counts the prompt and its answer. The answer then owns the meter, and settles it when it ends or
    /// the client leaves.
    pub(crate) fn metered(&self, answer: Body, mut meter: Meter) -> Body {
        meter.add(self.tokens());
        Body::from_stream(answer.into_data_stream().inspect_ok(move |it| meter.add(tokens_in(it))))
    }
}

/// The cost of a request that has a [`Prompt`] in its extensions, until its answer has ended.
pub(crate) fn estimate(request: &Parts) -> u64 {
    request.extensions.get().map_or(0, Prompt::most_tokens)
}

/// The model sends one token on each line.
fn tokens_in(chunk: &[u8]) -> u64 {
    chunk.iter().filter(|&&byte| byte == b'\n').count() as u64
}

#[derive(Clone)]
pub(crate) struct Model {
    url: Uri,
    client: Pace<Client<HttpConnector, String>>,
}

impl Model {
    pub(crate) fn new(
        url: Uri,
        limiter: Limiter,
        calls: Quota,
        tokens: Quota,
    ) -> Result<Self, Error> {
        // A call that the model refuses gets its estimate back.
        let tokens =
            Rule::new(MODEL_TOKENS, tokens, key::constant("all")).cost_from(estimate).metered();
        let pace = PaceLayer::new(limiter, Limit::new("model", calls)?)
            .rules([tokens])?
            .max_wait(MAX_WAIT);
        Ok(Self { url, client: pace.layer(Client::builder(TokioExecutor::new()).build_http()) })
    }

    /// Returns as soon as the answer begins.
    pub(crate) async fn complete(&self, prompt: &Prompt) -> Result<Body, ApiError> {
        for _ in 0..ATTEMPTS {
            let response = self.call(prompt).await.map_err(explain)?;
            match response.status() {
                StatusCode::OK => {
                    let admission = response.extensions().get::<Admission>();
                    // There is no meter while the settings have the rule off.
                    return Ok(match admission.and_then(|it| it.take_meter(MODEL_TOKENS)) {
                        Some(meter) => prompt.metered(response.into_body(), meter),
                        None => response.into_body(),
                    });
                }
                // Its `Retry-After` has paused every replica, so the next attempt waits that long.
                StatusCode::TOO_MANY_REQUESTS => continue,
                status => return Err(ApiError::model_failed(status)),
            }
        }
        Err(ApiError::model_busy(Some(MAX_WAIT)))
    }

    async fn call(&self, prompt: &Prompt) -> Result<Response<Body>, BoxError> {
        let request = Request::post(&self.url)
            .header(CONTENT_TYPE, "application/json")
            .extension(prompt.clone())
            .body(serde_json::to_string(prompt)?)?;
        Ok(self.client.clone().oneshot(request).await?.map(Body::new))
    }
}

/// A denial here means that the call's turn is too far off. That is no fault of the organisation's,
/// so it does not become a 429.
fn explain(error: BoxError) -> ApiError {
    match error.downcast_ref::<Denial>() {
        Some(denial) => ApiError::model_busy(denial.retry_after()),
        None => ApiError::model_failed(error),
    }
}
