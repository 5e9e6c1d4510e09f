//! Every limit of the service.

use std::time::Duration;

use tower_quota::key::{self, Networks, Proxies};
use tower_quota::{
    Count, Decision, Error, Limit, Limiter, OnMissingKey, Quota, RateLimitLayer, Rule,
};

use crate::accounts::Account;

const LOCKOUT: Duration = Duration::from_secs(15 * 60);
/// Reserved for each completion until its true length is known.
const ESTIMATED_TOKENS: u64 = 1_000;

pub(crate) fn layer(limiter: Limiter) -> Result<RateLimitLayer, Error> {
    let load_balancer = Proxies::cidrs(["127.0.0.1"])?;
    let address = key::client_ip(load_balancer.clone());
    // Requests without an account are held by the rules on their address.
    let per_account = |name, quota| {
        let account = key::extension(|account: &Account| account.id);
        Rule::new(name, quota, account).on_missing_key(OnMissingKey::Skip)
    };

    RateLimitLayer::builder(limiter)
        .skip(|request| request.uri.path() == "/healthz")
        .exempt(Networks::cidrs(["10.20.0.0/16"])?, load_balancer)
        .rule(Rule::new("address", Quota::per_second(100), address.clone()))
        .rule(per_account("burst", Quota::per_second(10)))
        .rule(
            per_account("hourly", Quota::per_hour(20))
                .quota_from(|request, _key| request.extensions.get().map(Account::hourly)),
        )
        .rule(
            per_account("tokens", Quota::per_day(2_500))
                .route("/complete")
                .cost_from(|_| ESTIMATED_TOKENS)
                .metered(),
        )
        .rule(
            Rule::new("logins-by-address", Quota::per_hour(10), address)
                .route("/login")
                .count(Count::failures())
                .lockout(LOCKOUT),
        )
        // On trial: it reports whom it would have refused.
        .rule(per_account("reports", Quota::per_minute(3)).route("/reports").shadow())
        .build()
}

/// The account is named in the body, which a layer does not read, so the handler checks this one.
pub(crate) fn logins_by_account() -> Result<Limit, Error> {
    Ok(Limit::new("logins-by-account", Quota::per_hour(5))?.lockout(LOCKOUT))
}

pub(crate) fn report_shadow_denials(decision: &Decision) {
    for outcome in decision.outcomes().iter().filter(|one| one.is_shadow() && one.is_denied()) {
        println!("{} would have denied {}", outcome.name(), outcome.key_id());
    }
}
