use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_quota::{Admission, Charge, Denial, Limit, Verdict};

use super::KEY;
use crate::support::{limit, named, quota, seconds, until};

impl super::Rig {
    async fn hold(&self, limit: &Limit, cost: u64) -> Result<Admission, Denial> {
        self.limiter.reserve([Charge::new(limit, KEY).cost(cost)]).await
    }
}

on_every_backend! {
    async fn costs_are_held_until_they_are_dropped_whatever_the_time(rig) {
        let five = limit("5 in flight");
        let (three, two) = (rig.hold(&five, 3).await.unwrap(), rig.hold(&five, 2).await.unwrap());
        assert_eq!((three.decision().remaining(), two.decision().remaining()), (Some(2), Some(0)));
        assert!(three.take_receipt("limit").is_none());

        let denial = rig.at(86_400.0).hold(&five, 1).await.unwrap_err();
        assert_eq!(denial.retry_after(), Some(Duration::from_secs(1)));
        assert_eq!(rig.hold(&five, 6).await.unwrap_err().decision().verdict(), Verdict::Never);
        assert!(rig.hold(&five, u64::MAX).await.is_err() && rig.hold(&five, 0).await.is_ok());

        drop(two);
        assert_eq!(rig.used(&five).await, 3);
        assert!(rig.hold(&five, 3).await.is_err() && rig.hold(&five, 2).await.is_ok());
        drop(three);
        assert_eq!(rig.used(&five).await, 0);
    }

    async fn a_refusal_for_a_slot_spends_no_rate_and_one_for_rate_takes_no_slot(rig) {
        let (rate, slots) = (named("rate", "2/minute"), named("slots", "1 in flight"));
        // The second pair has two keys, which a cluster charges one after the other.
        for (rate_key, slot_key) in [(1, 1), (2, 3)] {
            let ask = || rig.limiter.reserve([Charge::new(&slots, slot_key), Charge::new(&rate, rate_key)]);
            let first = ask().await.unwrap();
            assert_eq!(ask().await.unwrap_err().to_string(), "quota exceeded: slots");
            drop(first);
            drop(ask().await.unwrap());
            let denial = ask().await.unwrap_err();
            assert_eq!(denial.to_string(), "quota exceeded: rate");
            assert_eq!(denial.decision().outcomes()[0].used(), 0);
            assert!(rig.limiter.hold(&slots, slot_key).await.is_ok());
        }
    }

    async fn a_crowd_gets_exactly_the_limit_each_time(rig) {
        let slots = limit("7 in flight");
        for _ in 0..3 {
            let holds = join_all((0..300).map(|_| rig.limiter.hold(&slots, KEY))).await;
            assert_eq!(holds.iter().flatten().count(), 7);
        }
    }

    async fn two_charges_on_one_counter_must_fit_together(rig) {
        let slots = limit("3 in flight");
        let ask = |cost| rig.limiter.reserve([Charge::new(&slots, KEY).cost(2), Charge::new(&slots, KEY).cost(cost)]);
        assert!(ask(2).await.is_err());
        let both = ask(1).await.unwrap();
        assert_eq!(rig.used(&slots).await, 3);
        drop(both);
        assert_eq!(rig.used(&slots).await, 0);
    }

    async fn a_change_of_plan_keeps_what_is_held(rig) {
        let (free, paid) = (limit("1 in flight"), limit("3 in flight"));
        let _held = rig.hold(&paid, 2).await.unwrap();
        assert_eq!(rig.hold(&free, 1).await.unwrap_err().decision().outcomes()[0].used(), 2);
        assert!(rig.hold(&free.with_quota(quota("3 in flight")), 1).await.is_ok());
    }

    async fn a_shadow_holds_only_what_it_would_have_admitted(rig) {
        let trial = limit("1 in flight").shadow();
        let (first, second) = (rig.hold(&trial, 1).await.unwrap(), rig.hold(&trial, 1).await.unwrap());
        assert!(second.decision().outcomes()[0].is_denied());
        drop(second);
        assert_eq!(rig.used(&trial).await, 1);
        drop(first);
        assert_eq!(rig.used(&trial).await, 0);
    }

    async fn a_hold_from_before_a_reset_neither_counts_nor_frees(rig) {
        let slots = limit("2 in flight");
        let (old, _stuck) = (rig.hold(&slots, 1).await.unwrap(), rig.hold(&slots, 1).await.unwrap());
        rig.limiter.reset(&slots, KEY).await.unwrap();
        assert_eq!(rig.used(&slots).await, 0);
        let new = rig.hold(&slots, 2).await.unwrap();
        drop(old);
        assert_eq!(rig.used(&slots).await, 2);
        drop(new);
        assert_eq!(rig.used(&slots).await, 0);
    }

    async fn a_lockout_or_a_pause_outlasts_the_holds(rig) {
        let slots = limit("1 in flight").lockout(seconds(60.0));
        let held = rig.hold(&slots, 1).await.unwrap();
        assert_eq!(rig.hold(&slots, 1).await.unwrap_err().retry_after(), Some(seconds(60.0)));
        drop(held);
        rig.limiter.flush().await.unwrap();
        assert_eq!(rig.at(59.5).hold(&slots, 1).await.unwrap_err().retry_after(), Some(seconds(0.5)));
        assert!(rig.at(60.0).hold(&slots, 1).await.is_ok());

        rig.limiter.pause(&slots, KEY, seconds(5.0)).await.unwrap();
        assert_eq!(rig.hold(&slots, 1).await.unwrap_err().retry_after(), Some(seconds(5.0)));
        rig.limiter.reset(&slots, KEY).await.unwrap();
        assert!(rig.hold(&slots, 1).await.is_ok());
    }

    async fn a_call_that_could_hold_nothing_is_denied_and_spends_nothing(rig) {
        let (rate, slots) = (named("rate", "2/minute"), named("slots", "1 in flight"));
        assert_eq!(rig.limiter.check(&slots, KEY).await.verdict(), Verdict::Never);
        let both = [Charge::new(&rate, KEY), Charge::new(&slots, KEY).afterwards()];
        assert_eq!(rig.limiter.check_all(both.clone()).await.verdict(), Verdict::Never);
        assert!(rig.limiter.charge(&slots, KEY, 1).await.is_denied());
        assert!(!rig.limiter.check_sync(&slots, KEY).is_ok_and(|it| it.is_admitted()));
        assert!(!rig.limiter.check_all_sync(both.clone()).is_ok_and(|it| it.is_admitted()));
        assert_eq!((rig.used(&rate).await, rig.used(&slots).await), (0, 0));

        let _held = rig.limiter.reserve(both).await.unwrap();
        assert_eq!(rig.used(&slots).await, 1);
    }

    async fn waiters_get_a_released_slot_in_order_and_each_leaves_at_its_own_deadline(rig) {
        let slots = limit("1 in flight");
        #[allow(clippy::async_yields_async, reason = "the task is awaited later")]
        let acquire = async |wait| {
            let (limiter, charge) = (rig.limiter.clone(), Charge::new(&slots, KEY));
            let before = limiter.health().waiters();
            let task = tokio::spawn(async move { limiter.acquire([charge], seconds(wait)).await });
            until("it waits", async || rig.limiter.health().waiters() > before).await;
            task
        };
        let held = rig.hold(&slots, 1).await.unwrap();
        let (first, hasty, last) = (acquire(9.0).await, acquire(0.5).await, acquire(9.0).await);
        let mut last = pin!(last);

        rig.at(0.5);
        assert!(hasty.await.unwrap().is_err());
        drop(held);
        let first = first.await.unwrap().unwrap();
        assert!(last.as_mut().now_or_never().is_none());
        rig.at(9.0);
        assert!(last.await.unwrap().is_err());
        drop(first);
        assert_eq!(rig.used(&slots).await, 0);
    }
}
