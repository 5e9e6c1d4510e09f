//! The handlers, two of which settle their charges.

use std::convert::Infallible;

use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, body::Body, extract::State, http::StatusCode};
use futures_util::stream;
use tower_quota::{Admission, Charge, Denial, Limit, Limiter};

use crate::accounts::{self, Account};

#[derive(Clone)]
pub(crate) struct App {
    pub(crate) limiter: Limiter,
    pub(crate) logins_by_account: Limit,
}

pub(crate) async fn reports(account: Option<Extension<Account>>) -> StatusCode {
    if account.is_some() { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

#[derive(serde::Deserialize)]
pub(crate) struct Login {
    account: String,
    password: String,
}

/// Charges before checking the password and refunds a success, so parallel guesses cannot slip past.
pub(crate) async fn login(
    State(app): State<App>,
    Json(login): Json<Login>,
) -> Result<StatusCode, Denial> {
    // One spelling for the lookup and the key, or each spelling would get its own guesses.
    let account = login.account.trim().to_lowercase();
    let attempt = app.limiter.reserve([Charge::new(&app.logins_by_account, &account)]).await?;
    if !accounts::password_is_right(&account, &login.password) {
        return Ok(StatusCode::UNAUTHORIZED);
    }
    if let Some(receipt) = attempt.take_receipt(app.logins_by_account.name()) {
        // A lost refund costs the user one attempt, which is no reason to fail the login.
        receipt.cancel().await.ok();
    }
    Ok(StatusCode::OK)
}

/// Streams the prompt back a word at a time, in place of a model.
pub(crate) async fn complete(
    account: Option<Extension<Account>>,
    admission: Option<Extension<Admission>>,
    prompt: String,
) -> Response {
    if account.is_none() {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    // An exempt request has no admission.
    let mut meter = admission.and_then(|admission| admission.take_meter("tokens"));
    let words: Vec<_> = prompt.split_whitespace().map(|word| format!("{word}\n")).collect();
    let tokens = words.into_iter().map(move |word| {
        if let Some(meter) = &mut meter {
            meter.add(1);
        }
        Ok::<_, Infallible>(word)
    });
    Body::from_stream(stream::iter(tokens)).into_response()
}
