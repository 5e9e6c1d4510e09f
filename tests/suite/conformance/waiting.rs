//! Waiting for room. Times are seconds, and the usual quota is spent at 0.

use std::time::Duration;

use tokio::task::JoinHandle;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_quota::{Admission, Charge, Denial, Limit, RateLimitLayer, Rule, Verdict, key};

use super::{KEY, Rig, each_algorithm};
use crate::layer::{Tester, get, request, status_service};
use crate::support::{PATIENCE, limit, named, seconds, until};

type Waiter = JoinHandle<Result<Admission, Denial>>;

impl Rig {
    async fn spent(&self) -> Limit {
        let limit = limit("10/s burst 2");
        self.spend(&limit, 2).await;
        limit
    }

    pub(super) async fn has_waiters(&self, count: usize) {
        until("the waiters are as many", async || self.limiter.health().waiters() == count).await;
        // A request has its place while it still asks. Its answer comes before this one's.
        for _ in 0..3 {
            self.used(&limit("1/s")).await;
            tokio::task::yield_now().await;
        }
    }

    /// Returns once the request is in its queue.
    pub(super) async fn queue(&self, charges: impl Into<Vec<Charge>>, max_wait: f64) -> Waiter {
        let (limiter, charges) = (self.limiter.clone(), charges.into());
        let before = limiter.health().waiters();
        let waiter = tokio::spawn(async move { limiter.acquire(charges, seconds(max_wait)).await });
        self.has_waiters(before + 1).await;
        waiter
    }

    pub(super) async fn is_admitted_at(&self, time: f64, waiter: Waiter) -> Admission {
        let waiters = self.limiter.health().waiters();
        self.at(time - 1e-6).has_waiters(waiters).await;
        self.at(time);
        let admission = finish(waiter).await.unwrap();
        assert_eq!(admission.decision().time(), self.start + seconds(time));
        admission
    }

    /// The verdict on a request that is refused without the clock moving.
    async fn refusal(&self, charges: impl Into<Vec<Charge>>, max_wait: f64) -> Verdict {
        let asked = self.limiter.acquire(charges.into(), seconds(max_wait));
        tokio::time::timeout(PATIENCE, asked).await.unwrap().unwrap_err().decision().verdict()
    }

    pub(super) fn waiting_layer(&self, limit: Limit, max_wait: f64) -> RateLimitLayer {
        let rule = Rule::from_limit(limit, key::constant(KEY)).max_wait(seconds(max_wait));
        RateLimitLayer::builder(self.limiter.clone()).rule(rule).build().unwrap()
    }
}

pub(super) async fn finish<T>(task: JoinHandle<T>) -> T {
    tokio::time::timeout(PATIENCE, task).await.expect("it was left asleep").unwrap()
}

pub(super) fn cost(limit: &Limit, cost: u64) -> [Charge; 1] {
    [Charge::new(limit, KEY).cost(cost)]
}

fn retry_after(time: f64) -> Verdict {
    Verdict::RetryAfter(seconds(time))
}

on_every_backend! {
    async fn a_waiter_is_admitted_as_soon_as_it_fits_and_says_how_long_it_waited(rig) {
        let limit = rig.spent().await;
        let first = rig.is_admitted_at(0.2, rig.queue(cost(&limit, 2), 5.0).await).await;
        let second = rig.is_admitted_at(0.4, rig.at(0.3).queue(cost(&limit, 2), 5.0).await).await;
        let third = rig.at(9.0).limiter.acquire(cost(&limit, 2), seconds(5.0)).await.unwrap();
        assert_eq!([first, second, third].map(|it| it.decision().waited()), [0.2, 0.1, 0.0].map(seconds));
    }

    async fn a_cost_that_never_fits_is_refused_at_once_even_behind_a_queue(rig) {
        let limit = rig.spent().await;
        assert_eq!(rig.refusal(cost(&limit, 3), 5.0).await, Verdict::Never);
        let _ahead = rig.queue(cost(&limit, 1), 5.0).await;
        assert_eq!(rig.refusal(cost(&limit, 3), 5.0).await, Verdict::Never);
    }

    async fn a_dropped_waiter_has_used_nothing_and_wakes_the_next(rig) {
        let limit = rig.spent().await;
        let dropped = rig.queue(cost(&limit, 2), 5.0).await;
        let next = rig.at(0.1).queue(cost(&limit, 2), 5.0).await;
        dropped.abort();
        rig.has_waiters(1).await;
        rig.is_admitted_at(0.2, next).await;
    }

    async fn one_that_cannot_make_it_is_refused_at_once_with_a_wait_that_counts_those_ahead(rig) {
        let limit = rig.spent().await;
        let first = rig.queue(cost(&limit, 1), 0.1).await;
        assert_eq!(rig.refusal(cost(&limit, 1), 0.1).await, retry_after(0.2));
        rig.is_admitted_at(0.1, first).await;
    }

    async fn the_wait_behind_a_queue_is_true_for_every_algorithm(rig) {
        for (round, limit) in each_algorithm("2/10s").enumerate() {
            let start = 1_000.0 * round as f64;
            rig.at(start).spend(&limit, 2).await;
            let mut waiters = Vec::new();
            for _ in 0..5 {
                let Verdict::RetryAfter(wait) = rig.refusal(cost(&limit, 1), 1.0).await else { panic!() };
                waiters.push((start + wait.as_secs_f64(), rig.queue(cost(&limit, 1), 60.0).await));
            }
            let mut last = start;
            for (promised, waiter) in waiters {
                if promised > last + 1e-3 {
                    rig.at(promised - 1e-3).has_waiters(rig.limiter.health().waiters()).await;
                }
                // A sliding window's count falls one microsecond after the instant that is estimated.
                last = promised + 1e-6;
                rig.at(last);
                let admitted = finish(waiter).await.unwrap().decision().time();
                assert!(admitted >= rig.start + seconds(promised), "{limit:?}");
            }
        }
    }

    async fn a_cheap_newcomer_does_not_overtake(rig) {
        let limit = rig.spent().await;
        let dear = rig.queue(cost(&limit, 2), 5.0).await;
        let cheap = rig.at(0.15).queue(cost(&limit, 1), 5.0).await;
        rig.is_admitted_at(0.2, dear).await;
        rig.is_admitted_at(0.3, cheap).await;
    }

    async fn those_held_by_a_second_limit_are_not_released_together(rig) {
        let (paced, gate) = (named("paced", "1/s burst 1"), named("gate", "9/10s fixed-window"));
        rig.spend(&gate, 9).await;
        let mut waiters = Vec::new();
        for _ in 0..3 {
            waiters.push(rig.queue([Charge::new(&paced, KEY), Charge::new(&gate, KEY)], 60.0).await);
        }
        for (time, waiter) in [10.0, 11.0, 12.0].into_iter().zip(waiters) {
            rig.is_admitted_at(time, waiter).await;
        }
    }

    async fn a_key_that_waits_holds_up_no_other_under_a_shared_limit(rig) {
        let (shared, own) = (named("shared", "100/s"), rig.spent().await);
        let charges = |key| [Charge::new(&shared, KEY), Charge::new(&own, key)];
        let _held = rig.queue(charges(KEY), 5.0).await;
        let other = rig.limiter.acquire(charges("bob"), seconds(5.0)).await.unwrap();
        assert_eq!(other.decision().waited(), Duration::ZERO);
    }

    async fn a_refund_or_a_reset_wakes_the_first(rig) {
        for limit in each_algorithm("1/1h") {
            let receipt = rig.reserve(&limit, 1).await;
            let waiters = [rig.queue(cost(&limit, 1), 1e6).await, rig.queue(cost(&limit, 1), 1e6).await];
            let [first, second] = waiters;
            receipt.settle(0);
            finish(first).await.unwrap();
            rig.limiter.reset(&limit, KEY).await.unwrap();
            finish(second).await.unwrap();
        }
    }

    async fn a_pause_is_waited_out_and_turns_away_at_once_those_who_cannot(rig) {
        let limit = rig.spent().await;
        let (patient, hasty) = (rig.queue(cost(&limit, 1), 60.0).await, rig.queue(cost(&limit, 1), 1.0).await);
        rig.limiter.pause(&limit, KEY, seconds(30.0)).await.unwrap();
        assert_eq!(finish(hasty).await.unwrap_err().retry_after(), Some(seconds(30.0)));
        rig.is_admitted_at(30.0, patient).await;
    }

    async fn the_latest_pause_wins_and_no_refund_lifts_it(rig) {
        for lockout in [0.0, 30.0] {
            for limit in each_algorithm(&format!("9/{}s", 60.0 + lockout)) {
                let limit = limit.lockout(seconds(lockout));
                let receipt = rig.reserve(&limit, 1).await;
                for pause in [2.0, 30.0, 2.0] {
                    rig.limiter.pause(&limit, KEY, seconds(pause)).await.unwrap();
                }
                receipt.cancel().await.unwrap();
                assert_eq!(rig.wait(&limit, 1).await, seconds(30.0), "{limit:?}");
                rig.clock.advance(seconds(30.0));
                rig.spend(&limit, 1).await;
            }
        }
        rig.limiter.pause(&limit("1/s"), KEY, Duration::MAX).await.unwrap();
        assert_eq!(rig.wait(&limit("1/s"), 1).await, seconds(366.0 * 86_400.0));
    }

    async fn waiting_starts_no_lockout_but_a_refusal_does_and_that_is_not_waited_out(rig) {
        let limit = rig.spent().await.lockout(seconds(1.0));
        rig.is_admitted_at(0.1, rig.queue(cost(&limit, 1), 5.0).await).await;
        assert_eq!(rig.refusal(cost(&limit, 1), 0.05).await, retry_after(1.0));
        assert_eq!(rig.refusal(cost(&limit, 1), 5.0).await, retry_after(1.0));
    }

    async fn a_request_waits_only_if_every_rule_that_denies_it_allows(rig) {
        let rule = |name, text| Rule::from_limit(named(name, text), key::constant(KEY));
        let rules = [rule("smooth", "1/s").max_wait(seconds(5.0)), rule("hard", "2/1h")];
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rules(rules).build().unwrap();
        assert_eq!(layer.statuses(&["/"]).await, [200]);
        let waiter = tokio::spawn(layer.layer(status_service()).oneshot(get("/")));
        rig.has_waiters(1).await;
        rig.at(1.0);
        assert_eq!(finish(waiter).await.unwrap().status(), 200);
        assert_eq!(layer.send(get("/")).await.header("retry-after"), "1799");
    }

    async fn a_grpc_request_does_not_wait_past_its_timeout(rig) {
        let layer = rig.waiting_layer(rig.spent().await, 5.0);
        let call = |timeout| request("/", &[("content-type", "application/grpc"), ("grpc-timeout", timeout)]);
        for timeout in ["99m", "99999u", "99999999n", "0S"] {
            assert_eq!(layer.send(call(timeout)).await.header("grpc-retry-pushback-ms"), "100");
        }
        let mut waiters = Vec::new();
        for timeout in ["100m", "1S", "1M", "99999999H", "soon"] {
            waiters.push(tokio::spawn(layer.layer(status_service()).oneshot(call(timeout))));
            rig.has_waiters(waiters.len()).await;
        }
        for (tenths, waiter) in (1..).zip(waiters) {
            rig.at(f64::from(tenths) / 10.0);
            assert!(!finish(waiter).await.unwrap().headers().contains_key("grpc-status"));
        }
    }

    async fn a_timeout_of_nothing_does_not_pass_the_queue(rig) {
        let limit = rig.spent().await;
        let layer = rig.waiting_layer(limit.clone(), 5.0);
        let dear = rig.queue(cost(&limit, 2), 5.0).await;
        rig.at(0.1);
        let call = |kind| request("/", &[("content-type", kind), ("grpc-timeout", "0S")]);
        assert_eq!(layer.send(call("application/grpc")).await.header("grpc-status"), "8");
        let plain = tokio::spawn(layer.layer(status_service()).oneshot(call("text/plain")));
        rig.has_waiters(2).await;
        rig.is_admitted_at(0.2, dear).await;
        rig.at(0.3);
        assert_eq!(finish(plain).await.unwrap().status(), 200);
    }

    async fn a_waiter_that_is_not_polled_is_passed_over_and_keeps_its_seniority(rig) {
        let limit = limit("1/m");
        rig.spend(&limit, 1).await;
        let mut neglected = Box::pin(rig.limiter.acquire(cost(&limit, 1), seconds(600.0)));
        tokio::select! {
            _ = &mut neglected => panic!("it did not wait"),
            () = rig.has_waiters(1) => {}
        }
        let (next, last) = (rig.queue(cost(&limit, 1), 600.0).await, rig.queue(cost(&limit, 1), 600.0).await);
        rig.at(60.0);
        until("the next is admitted", async || {
            rig.clock.advance(seconds(0.005));
            next.is_finished()
        })
        .await;
        assert!(finish(next).await.is_ok());
        tokio::select! {
            _ = &mut neglected => panic!("there is no room"),
            () = rig.has_waiters(2) => {}
        }
        rig.at(170.0);
        assert!(tokio::time::timeout(PATIENCE, neglected).await.unwrap().is_ok() && !last.is_finished());
    }

    async fn a_longest_wait_holds_when_an_older_request_moves_in_ahead(rig) {
        let (rate, slots) = (rig.spent().await, named("slots", "1 in flight"));
        let _held = rig.limiter.hold(&slots, KEY).await.unwrap();
        let older = rig.queue([Charge::new(&rate, KEY), Charge::new(&slots, KEY)], 60.0).await;
        let hasty = rig.queue(cost(&slots, 1), 1.0).await;
        rig.at(0.5).has_waiters(2).await;
        rig.at(1.0);
        assert!(finish(hasty).await.is_err() && !older.is_finished());
    }

    async fn a_raised_plan_is_not_held_behind_the_old_one(rig) {
        for (old, raised) in [("1/m", "600/m"), ("1 in flight", "10 in flight")] {
            let layer = rig.waiting_layer(limit(old), 90.0);
            let _first = rig.limiter.hold(&limit(old), KEY).await.unwrap();
            let waiter = tokio::spawn(layer.layer(status_service()).oneshot(get("/")));
            rig.has_waiters(1).await;
            layer.replace_rules([Rule::from_limit(limit(raised), key::constant(KEY)).max_wait(seconds(90.0))]).unwrap();
            assert_eq!(tokio::time::timeout(PATIENCE, layer.statuses(&["/"])).await.unwrap(), [200]);
            waiter.abort();
            rig.has_waiters(0).await;
        }
    }

    async fn background_work_under_a_smaller_burst_leaves_headroom(rig) {
        let (users, background) = (limit("10/s burst 10"), limit("10/s burst 4"));
        assert_eq!(rig.admitted(&background, 10).await, 4);
        let job = rig.queue(cost(&background, 1), 60.0).await;
        let user = rig.limiter.acquire(cost(&users, 6), seconds(60.0)).await.unwrap();
        assert_eq!(user.decision().waited(), Duration::ZERO);
        rig.at(0.1).has_waiters(1).await;
        rig.is_admitted_at(0.7, job).await;
    }

    async fn a_sleeper_holds_no_permit_of_the_inner_service(rig) {
        let limited = ServiceBuilder::new().concurrency_limit(1).buffer(1).concurrency_limit(1);
        let inner = limited.service(status_service());
        let mut service = rig.waiting_layer(rig.spent().await, 5.0).layer(inner.clone());
        let mut waiters = Vec::new();
        for count in 1..=3 {
            let ready = tokio::time::timeout(PATIENCE, service.ready()).await.expect("a permit is held");
            waiters.push(tokio::spawn(ready.unwrap().call(get("/"))));
            rig.has_waiters(count).await;
        }
        assert_eq!(finish(tokio::spawn(inner.oneshot(get("/")))).await.unwrap().status(), 200);
        for (tenths, waiter) in (1..).zip(waiters) {
            rig.at(f64::from(tenths) / 10.0);
            assert_eq!(finish(waiter).await.unwrap().status(), 200);
        }
    }
}
