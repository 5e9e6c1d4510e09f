//! One notice in each month, from all replicas together, as an organisation nears its budget.

use std::time::UNIX_EPOCH;

use tower_quota::{Error, Limit, Limiter, OnFailure, Outcome};

/// A limit of 1 is the flag that a notice has been sent. "This request crossed the mark" would not do, since
/// each refund of an estimate takes the count back below the mark.
pub(crate) async fn send_once(limiter: Limiter, budget: Outcome) -> Result<(), Error> {
    let is_near = budget.used() * 5 >= budget.quota().limit() * 4;
    let Some(month) = budget.period().filter(|_| is_near) else { return Ok(()) };
    // The month is part of the key, so the flag need only outlast it. In an outage the notice waits.
    let flag =
        Limit::new("budget-notice", "1/62d fixed-window".parse()?)?.on_failure(OnFailure::reject());
    let key = (budget.key(), month.end.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
    // The peek keeps the month's later requests from counting as refusals in the metrics and the top keys.
    if limiter.peek(&flag, key.clone()).await.is_admitted()
        && limiter.check(&flag, key).await.is_admitted()
    {
        // An email, in a real gateway.
        println!("notice: {} has used 80% of its budget", budget.key().reveal());
    }
    Ok(())
}
