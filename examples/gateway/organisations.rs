//! Who is calling, and on which plan.

use std::time::Duration;

use tower::BoxError;
use tower_quota::Quota;

#[derive(Clone)]
pub(crate) struct Organisation {
    /// What the limits count by, so that all of an organisation's API keys share them.
    pub(crate) id: u64,
    pub(crate) plan: Plan,
    /// The tokens that it has chosen to pay for in a month, from its billing day.
    pub(crate) budget: Quota,
}

/// Every plan has the same periods, so an organisation that changes plan keeps what it has used.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) name: &'static str,
    pub(crate) requests: Quota,
    pub(crate) tokens: Quota,
    pub(crate) streams: Quota,
}

const FREE: Plan = Plan {
    name: "free",
    requests: Quota::per_minute(5),
    tokens: Quota::per_minute(1_000),
    streams: Quota::in_flight(2),
};

const PRO: Plan = Plan {
    name: "pro",
    requests: Quota::per_minute(600),
    tokens: Quota::per_minute(100_000),
    streams: Quota::in_flight(20),
};

/// The owner of an API key.
pub(crate) async fn find(api_key: &str) -> Result<Option<Organisation>, BoxError> {
    match api_key {
        "free-key" | "second-free-key" => by_id(1).await,
        "pro-key" => by_id(2).await,
        "thrifty-key" => by_id(3).await,
        _ => Ok(None),
    }
}

/// The pause and the table stand in for a query to a database.
pub(crate) async fn by_id(id: u64) -> Result<Option<Organisation>, BoxError> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    let (plan, monthly_tokens, subscribed) = match id {
        1 => (FREE, 100_000, "2025-03-08T00:00:00Z"),
        2 => (PRO, 50_000_000, "2025-01-31T00:00:00Z"),
        3 => (PRO, 200, "2025-06-15T09:30:00Z"),
        _ => return Ok(None),
    };
    let subscribed = humantime::parse_rfc3339(subscribed)?;
    let budget = Quota::per_month(monthly_tokens).anchored_at(subscribed)?;
    Ok(Some(Organisation { id, plan, budget }))
}
