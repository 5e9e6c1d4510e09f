//! The failure policies, on a backend that fails on demand. `tests/failures` breaks real servers.

use tower_quota::test_util::FaultyBackend;
use tower_quota::{
    Charge, Limit, Limiter, ManualClock, MemoryBackend, OnFailure, RateLimitLayer, Rule, key,
};

use crate::layer::{Tester, get};
use crate::support::{limit, named, quota, seconds};

fn failing(policy: OnFailure) -> (Limiter, FaultyBackend) {
    let backend = FaultyBackend::new(MemoryBackend::new().clock(ManualClock::new()));
    backend.fail();
    (Limiter::builder(backend.clone()).on_failure(policy).build(), backend)
}

async fn admitted(limiter: &Limiter, limit: &Limit) -> usize {
    let decisions = limiter.check_each(vec![Charge::new(limit, "ada"); 20]).await;
    decisions.iter().filter(|decision| decision.is_admitted()).count()
}

#[tokio::test]
async fn local_limits_at_one_replicas_share_across_outages_and_replays_nothing() {
    let ((limiter, backend), limit) = (failing(OnFailure::local().replicas(3)), limit("10/60s"));
    assert_eq!(admitted(&limiter, &limit).await, 4);
    let decision = limiter.check(&limit, "ada").await;
    assert!(decision.is_fallback() && limiter.health().last_error().unwrap().is_unavailable());
    assert_eq!(decision.outcomes()[0].quota(), quota("4/60s"));

    backend.recover();
    assert_eq!(limiter.check(&limit, "ada").await.remaining(), Some(9));
    assert!(!limiter.health().is_degraded());
    backend.fail();
    assert_eq!(admitted(&limiter, &limit).await, 0);
}

#[tokio::test]
async fn a_cost_that_fits_only_the_whole_quota_is_unavailable_and_not_never() {
    let (limiter, _) = failing(OnFailure::local().replicas(3));
    for (cost, is_unavailable) in [(5, true), (10, true), (11, false)] {
        let decision = limiter.check_all([Charge::new(&limit("10/60s"), "ada").cost(cost)]).await;
        assert_eq!(decision.into_result().unwrap_err().is_unavailable(), is_unavailable);
    }
}

#[tokio::test]
async fn a_limit_overrides_the_limiters_policy_and_inherits_its_replicas() {
    let (limiter, _) = failing(OnFailure::reject().replicas(2));
    assert_eq!(admitted(&limiter, &limit("10/60s")).await, 0);
    assert_eq!(admitted(&limiter, &limit("10/60s").on_failure(OnFailure::allow())).await, 20);
    assert_eq!(admitted(&limiter, &limit("10/60s").on_failure(OnFailure::local())).await, 5);
    assert_eq!(admitted(&limiter, &limit("10/60s").shadow()).await, 20);
}

#[tokio::test]
async fn one_rejecting_limit_rejects_the_request_and_charges_no_other() {
    let (limiter, _) = failing(OnFailure::local());
    let (local, strict) =
        (named("local", "10/60s"), named("strict", "10/60s").on_failure(OnFailure::reject()));
    let decision =
        limiter.check_all([Charge::new(&local, "ada"), Charge::new(&strict, "ada")]).await;
    assert!(decision.into_result().unwrap_err().is_unavailable());
    assert_eq!(admitted(&limiter, &local).await, 10);
}

#[tokio::test]
async fn a_receipt_settles_against_the_store_that_issued_it() {
    let ((limiter, backend), limit) = (failing(OnFailure::local()), limit("10/60s"));
    let reserve = async || {
        let admission = limiter.reserve([Charge::new(&limit, "ada").cost(5)]).await.unwrap();
        admission.take_receipt("limit").unwrap()
    };
    let local = reserve().await;
    backend.recover();
    let remote = reserve().await;
    local.settle(1).await.unwrap();
    backend.fail();
    assert!(remote.settle(0).await.unwrap_err().is_unavailable());
    assert_eq!(limiter.health().lost_settlements(), 1);

    assert_eq!(limiter.peek(&limit, "ada").await.remaining(), Some(9));
    backend.recover();
    assert_eq!(limiter.peek(&limit, "ada").await.remaining(), Some(5));
}

#[tokio::test]
async fn rejecting_is_a_503_and_allowing_claims_no_numbers() {
    for (policy, status, retry_after) in
        [(OnFailure::reject(), 503, "1"), (OnFailure::allow(), 200, "")]
    {
        let rule = Rule::new("rule", quota("10/60s"), key::constant(1));
        let reply = RateLimitLayer::builder(failing(policy).0)
            .rule(rule)
            .build()
            .unwrap()
            .send(get("/"))
            .await;
        assert_eq!((reply.status, &*reply.header("retry-after")), (status, retry_after));
        assert_eq!(reply.header("x-ratelimit-remaining"), "");
    }
}

#[tokio::test]
async fn a_key_that_the_backend_last_denied_stays_denied_until_its_wait_ends() {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    let (limiter, spent) = (Limiter::new(backend.clone()), limit("10/60s fixed-window"));
    assert_eq!(admitted(&limiter, &spent).await, 10);
    backend.fail();
    clock.advance(seconds(45.0));

    // With another cost, and beside another limit.
    let charges = [Charge::new(&named("other", "9/s"), "ada"), Charge::new(&spent, "ada").cost(2)];
    let decision = limiter.check_all(charges).await;
    assert_eq!((decision.retry_after(), decision.is_fallback()), (Some(seconds(15.0)), true));
    assert!(
        limiter.check(&spent.clone().on_failure(OnFailure::allow()), "ada").await.is_admitted()
    );
    assert!(limiter.check(&spent, "bob").await.is_admitted());
    clock.advance(seconds(15.0));
    assert_eq!(admitted(&limiter, &spent).await, 10);
}
