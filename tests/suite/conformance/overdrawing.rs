//! A charge that is admitted while anything remains, and is then taken whole.

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_quota::{Charge, Limit, RateLimitLayer, Rule, key};

use super::{KEY, each_algorithm};
use crate::layer::{Tester, get};
use crate::support::{limit, named, seconds, until};

fn overdraft(limit: &Limit, cost: u64) -> Charge {
    Charge::new(limit, KEY).cost(cost).may_overdraw()
}

fn each_kind() -> impl Iterator<Item = Limit> {
    each_algorithm("1000/60s").chain([limit("1000/month")])
}

on_every_backend! {
    async fn of_many_at_once_the_one_that_uses_it_up_is_the_last(rig) {
        for limit in each_kind() {
            for (cost, expected) in [(5_000, 1), (1_000, 1), (999, 2), (300, 4)] {
                let calls = (0..50).map(|_| rig.limiter.check_all([overdraft(&limit, cost)]));
                let admitted = join_all(calls).await.iter().filter(|it| it.is_admitted()).count();
                assert_eq!((admitted as u64, rig.used(&limit).await), (expected, expected * cost), "{limit:?}");
                rig.limiter.reset(&limit, KEY).await.unwrap();
            }
        }
    }

    async fn its_receipt_gives_back_its_own_units_and_ends_the_denial(rig) {
        for limit in each_kind() {
            rig.spend(&limit, 999).await;
            for cost in [700, u64::MAX] {
                let admission = rig.limiter.reserve([overdraft(&limit, cost)]).await.unwrap();
                assert!(rig.limiter.reserve([overdraft(&limit, cost)]).await.is_err());
                admission.take_receipt("limit").unwrap().settle(0).await.unwrap();
                assert_eq!(rig.used(&limit).await, 999, "{limit:?}, {cost}");
            }
        }
    }

    async fn it_is_not_taken_if_another_limit_refuses_and_changes_nothing_in_flight(rig) {
        let (tokens, slots) = (limit("10/60s"), named("slots", "2 in flight"));
        assert!(rig.limiter.reserve([overdraft(&tokens, 50), overdraft(&slots, 3)]).await.is_err());
        assert_eq!(rig.used(&tokens).await, 0);
    }

    async fn waiters_go_one_by_one_as_each_debt_is_repaid(rig) {
        let limit = limit("10/s");
        let wait = || Box::pin(rig.limiter.acquire([overdraft(&limit, 29)], seconds(60.0)));
        wait().await.unwrap();
        assert_eq!(rig.wait(&limit, 1).await, seconds(2.0));

        let (mut first, mut second) = (wait(), wait());
        for (count, waiter) in [(1, &mut first), (2, &mut second)] {
            until("it waits", async || {
                assert!(waiter.now_or_never().is_none());
                rig.limiter.health().waiters() == count
            })
            .await;
        }
        rig.at(2.0);
        first.await.unwrap();
        assert!((&mut second).now_or_never().is_none());
        assert_eq!(rig.used(&limit).await, 38);
        rig.at(4.9);
        second.await.unwrap();
        assert_eq!(rig.used(&limit).await, 38);
    }

    async fn a_rule_overdraws_too(rig) {
        let tokens = limit("1000/month");
        let rule = Rule::from_limit(tokens.clone(), key::constant(KEY)).cost_from(|_| 1_500);
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rule(rule.may_overdraw().metered());
        let layer = layer.build().unwrap();
        assert_eq!(layer.statuses(&["/404"]).await, [404]);
        let replies = join_all((0..50).map(|_| layer.send(get("/")))).await;
        assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 1);
        assert_eq!(rig.used(&tokens).await, 1_500);
    }
}

#[tokio::test]
async fn the_fallback_overdraws_its_share_once() {
    use tower_quota::test_util::FaultyBackend;
    use tower_quota::{Limiter, ManualClock, MemoryBackend, OnFailure};

    let backend = FaultyBackend::new(MemoryBackend::new().clock(ManualClock::new()));
    let limiter =
        Limiter::builder(backend.clone()).on_failure(OnFailure::local().replicas(3)).build();
    backend.fail();
    for limit in each_kind() {
        let decisions = limiter.check_each(vec![overdraft(&limit, 5_000); 9]).await;
        assert_eq!(decisions.iter().filter(|it| it.is_admitted()).count(), 1, "{limit:?}");
    }
}
