//! Settings, overrides that end, and unblocking. Times are seconds.

use tower_quota::{
    Allowance, Charge, Key, Mode, RateLimitLayer, Rule, Settings, Unblocked, Verdict, key,
};

use super::waiting::{cost, finish};
use super::{KEY, Rig, each_algorithm};
use crate::layer::{Tester, get};
use crate::support::{limit, named, quota, seconds};

const DAY: f64 = 86_400.0;

impl Rig {
    fn apply(&self, settings: Settings) -> &Self {
        self.limiter.apply(&settings).unwrap();
        self
    }

    /// Settings in which the usual key has this quota under the usual limit.
    fn raised(&self, text: &str, until: Option<f64>) -> Settings {
        let until = until.map(|time| self.start + seconds(time));
        Settings::default().override_key("limit", KEY, text.parse::<Allowance>().unwrap(), until)
    }
}

on_every_backend! {
    async fn a_raise_keeps_what_was_used_and_is_seen_at_once_past_a_cached_denial(rig) {
        for limit in each_algorithm("3/hour") {
            assert_eq!(rig.apply(Settings::default()).admitted(&limit, 5).await, 3);
            let raised = format!("5/hour {}", limit.quota().algorithm());
            assert_eq!(rig.apply(rig.raised(&raised, None)).admitted(&limit, 5).await, 2, "{raised}");
            assert_eq!(rig.limiter.usage(&limit, KEY).await.unwrap().quota(), quota(&raised));
            assert_eq!(rig.limiter.usage(&limit, "other").await.unwrap().quota(), limit.quota());
        }
    }

    async fn an_override_that_ends_leaves_no_longer_a_wait_than_a_spent_plan(rig) {
        for (round, limit) in each_algorithm("1000/day").enumerate() {
            let (algorithm, end) = (limit.quota().algorithm(), (10.0 * round as f64 + 1.5) * DAY);
            rig.at(end - DAY).apply(rig.raised(&format!("10000/day {algorithm}"), Some(end)));
            rig.at(end - 1e-6).spend(&limit, 10_000).await;
            rig.limiter.charge(&limit, "on the plan", 1_000).await;

            let wait = rig.at(end).wait(&limit, 1).await;
            let spent = rig.limiter.peek(&limit, "on the plan").await.retry_after().unwrap();
            assert!(wait <= spent, "{algorithm}: {wait:?} against {spent:?}");
            assert!(round > 0 || wait < seconds(87.0));
            let then = end + wait.as_secs_f64();
            assert_eq!(rig.at(then - 1e-6).admitted(&limit, 1).await, 0, "{algorithm}");
            let admitted = rig.at(then).admitted(&limit, 2).await;
            // A window or a log comes back whole, and the others a unit at a time.
            assert_eq!(admitted, if [0, 3].contains(&round) { 1 } else { 2 }, "{algorithm}");
        }
    }

    async fn after_an_override_the_plan_holds_and_a_debt_is_not_forgiven(rig) {
        let limit = limit("1000/day");
        rig.apply(rig.raised("10000/day", None)).spend(&limit, 10_000).await;
        rig.apply(Settings::default()).at(9.0).spend(&limit, 1).await;
        assert!(rig.wait(&limit, 1).await > seconds(80.0));
        rig.limiter.charge(&limit, KEY, 1_000).await;
        assert!(rig.wait(&limit, 1).await > seconds(DAY));
    }

    async fn an_override_is_forgiven_however_it_ends_and_whatever_is_applied_next(rig) {
        let by_id = Settings::default().override_key("limit", Key::from(KEY).id(), quota("2000/day"), None);
        let endings = [Settings::default(), rig.raised("2000/day", None), by_id, rig.raised("10000/day", Some(0.0))];
        for ending in endings {
            let limit = limit("1000/day");
            rig.limiter.reset(&limit, KEY).await.unwrap();
            rig.apply(rig.raised("10000/day", None)).spend(&limit, 10_000).await;
            rig.apply(ending.clone()).apply(ending.clone().mode("other", Mode::Off));
            assert!(rig.wait(&limit, 1).await < seconds(87.0), "{ending:?}");
        }
    }

    async fn a_process_that_starts_after_an_override_has_ended_forgives_it_too(rig) {
        let limit = limit("1000/day");
        rig.spend(&limit.clone().with_quota(quota("10000/day")), 10_000).await;
        rig.at(5.0).apply(rig.raised("10000/day", Some(1.0)));
        assert!(rig.wait(&limit, 1).await < seconds(87.0));
    }

    async fn a_larger_burst_that_ends_is_forgiven_once(rig) {
        let limit = limit("1000/day");
        rig.apply(rig.raised("1000/day burst 10000", Some(10.0))).spend(&limit, 10_000).await;
        assert_eq!(rig.at(10.0).wait(&limit, 1).await, seconds(76.4));
        rig.at(86.4).spend(&limit, 1).await;
        rig.limiter.charge(&limit, KEY, 1_000).await;
        assert!(rig.wait(&limit, 1).await > seconds(DAY));
    }

    async fn a_stream_that_settles_after_its_override_has_ended_leaves_no_long_wait(rig) {
        let limit = limit("1000/day");
        let receipt = rig.apply(rig.raised("10000/day", Some(10.0))).reserve(&limit, 100).await;
        rig.at(60.0);
        receipt.settle(9_000).await.unwrap();
        assert!(rig.wait(&limit, 1).await < seconds(87.0));
    }

    async fn a_stream_from_between_two_raises_erases_nothing_of_the_second(rig) {
        for limit in [limit("1000/day"), limit("1000/day sliding-window")] {
            let raised = format!("10000/day {}", limit.quota().algorithm());
            for again in [rig.raised(&raised, None), Settings::default().quota("limit", quota(&raised))] {
                rig.apply(rig.raised(&raised, None)).limiter.reset(&limit, KEY).await.unwrap();
                let stream = [Charge::new(&limit, KEY).afterwards()];
                let admission = rig.apply(Settings::default()).limiter.reserve(stream).await.unwrap();
                rig.apply(again).spend(&limit, 9_000).await;
                admission.take_receipt("limit").unwrap().settle(5).await.unwrap();
                assert_eq!(rig.used(&limit).await, 9_005, "{raised}");
            }
        }
    }

    async fn a_stream_from_before_an_upgrade_erases_nothing_of_the_new_plan(rig) {
        for algorithm in ["token-bucket", "sliding-window"] {
            let free = limit(&format!("1000/day {algorithm}")).forgive_larger_plans();
            let paid = free.clone().with_quota(quota(&format!("100000/day {algorithm}")));
            let receipt = rig.reserve(&free, 10).await;
            rig.spend(&paid, 90_000).await;
            receipt.settle(11).await.unwrap();
            assert_eq!(rig.used(&paid).await, 90_011, "{algorithm}");
        }
    }

    async fn a_stream_from_before_a_throttle_refills_nothing_at_the_old_rate(rig) {
        let limit = limit("6000/minute");
        let receipt = rig.reserve(&limit, 1).await;
        assert_eq!(rig.apply(rig.raised("60/minute", None)).admitted(&limit, 60).await, 59);
        rig.at(3.0);
        receipt.settle(2).await.unwrap();
        assert_eq!(rig.at(4.0).admitted(&limit, 60).await, 3);
    }

    async fn no_refund_lifts_a_pause_that_began_under_a_ban(rig) {
        let limit = limit("9/day").lockout(seconds(60.0));
        let receipt = rig.reserve(&limit, 1).await;
        rig.apply(rig.raised("0/day", None)).limiter.pause(&limit, KEY, seconds(900.0)).await.unwrap();
        rig.apply(Settings::default());
        receipt.cancel().await.unwrap();
        assert_eq!(rig.wait(&limit, 1).await, seconds(900.0));
    }

    async fn a_refund_from_under_the_override_frees_nothing_of_the_plan(rig) {
        for limit in [limit("10/100s"), limit("10/100s sliding-window")] {
            let raised = format!("100/100s {}", limit.quota().algorithm());
            let receipt = rig.at(0.0).apply(rig.raised(&raised, None)).reserve(&limit, 100).await;
            let wait = rig.apply(Settings::default()).wait(&limit, 1).await;
            rig.at(wait.as_secs_f64()).spend(&limit, 1).await;
            receipt.settle(50).await.unwrap();
            assert_eq!(rig.used(&limit).await, 10, "{raised}");
        }
    }

    async fn taking_an_override_away_and_giving_it_back_grants_nothing(rig) {
        let limit = limit("10/hour");
        assert_eq!(rig.apply(rig.raised("20/hour", None)).admitted(&limit, 30).await, 20);
        assert_eq!(rig.apply(Settings::default()).admitted(&limit, 3).await, 0);
        assert_eq!(rig.apply(rig.raised("20/hour", None)).admitted(&limit, 3).await, 0);
    }

    async fn a_lowered_plan_is_forgiven_only_on_request_and_a_smaller_burst_never_erases(rig) {
        let (plain, forgiving) = (named("plain", "1000/day"), named("kind", "1000/day").forgive_larger_plans());
        for (limit, expected) in [(&plain, 77_768.64), (&forgiving, 8.64)] {
            rig.spend(&limit.clone().with_quota(quota("10000/day")), 10_000).await;
            assert_eq!(rig.wait(limit, 1).await, seconds(expected));
        }
        let shared = named("shared", "100/hour").forgive_larger_plans();
        rig.spend(&shared, 100).await;
        assert_eq!(rig.used(&shared.with_quota(quota("100/hour burst 20"))).await, 100);
    }

    async fn a_raised_month_keeps_its_billing_day(rig) {
        let limit = limit("100/month from 2026-01-15");
        let before = rig.limiter.usage(&limit, KEY).await.unwrap().period();
        let raised = rig.apply(rig.raised("500/month", None)).ask(&limit, 400).await;
        assert_eq!((raised.remaining(), raised.outcomes()[0].period()), (Some(100), before));
    }

    async fn a_ban_refuses_for_good_and_leaves_the_count_and_no_lockout(rig) {
        let limit = limit("5/minute sliding-window").lockout(seconds(900.0));
        rig.spend(&limit, 2).await;
        assert_eq!(rig.apply(rig.raised("0/hour", None)).ask(&limit, 1).await.verdict(), Verdict::Never);
        assert_eq!(rig.apply(Settings::default()).admitted(&limit, 3).await, 3);
    }

    async fn a_waiter_follows_a_raise_a_shadow_an_off_and_a_ban_at_once(rig) {
        let limit = limit("1/hour");
        rig.spend(&limit, 1).await;
        let mode = |mode| Settings::default().mode("limit", mode);
        for (settings, is_admitted, outcomes) in [
            (mode(Mode::Shadow), true, 1),
            (mode(Mode::Off), true, 0),
            (rig.raised("unlimited", None), true, 0),
            (rig.raised("0/hour", None), false, 1),
            (Settings::default().quota("limit", quota("2/hour")), true, 1),
        ] {
            let waiter = rig.apply(Settings::default()).queue(cost(&limit, 1), DAY).await;
            rig.apply(settings.clone());
            let decision = match finish(waiter).await {
                Ok(admission) => admission.decision().clone(),
                Err(denial) => denial.decision().clone(),
            };
            assert_eq!((decision.is_admitted(), decision.outcomes().len()), (is_admitted, outcomes), "{settings:?}");
        }
    }

    async fn waiters_keep_their_order_and_their_deadlines_through_a_change(rig) {
        let limit = limit("1/10s");
        rig.spend(&limit, 1).await;
        let first = rig.queue(cost(&limit, 1), 100.0).await;
        let second = rig.queue(cost(&limit, 1), 100.0).await;
        let hurried = rig.queue(cost(&limit, 1), 35.0).await;
        rig.at(5.0).apply(Settings::default().quota("limit", quota("2/10s burst 1"))).has_waiters(3).await;
        let first = finish(first).await.unwrap();
        assert_eq!(first.decision().waited(), seconds(5.0));

        // Its longest wait began at 0, and a pause now leaves too little of it.
        rig.limiter.pause(&limit, KEY, seconds(32.0)).await.unwrap();
        rig.apply(Settings::default());
        assert!(finish(hurried).await.is_err());
        rig.has_waiters(1).await;
        assert_eq!(rig.is_admitted_at(37.0, second).await.decision().waited(), seconds(37.0));
    }

    async fn a_waiter_is_not_admitted_under_an_override_that_has_ended(rig) {
        let limit = limit("1/100s fixed-window");
        rig.apply(rig.raised("2/100s fixed-window", Some(50.0))).spend(&limit, 2).await;
        let waiter = rig.queue(cost(&limit, 2), 500.0).await;
        rig.at(50.0);
        assert_eq!(finish(waiter).await.unwrap_err().decision().verdict(), Verdict::Never);
    }

    async fn a_request_that_waits_in_a_layer_follows_and_is_settled_under_its_new_limits(rig) {
        let rule = |name, text| Rule::new(name, quota(text), key::constant(KEY)).max_wait(seconds(DAY));
        let failures = rule("failures", "9/hour").count(tower_quota::Count::failures());
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rules([rule("limit", "1/hour"), failures]);
        let layer = layer.build().unwrap();
        assert_eq!(layer.send(get("/500")).await.status, 500);
        let waiting = tokio::spawn(async move { layer.send(get("/")).await });
        rig.has_waiters(1).await;
        rig.apply(Settings::default().mode("limit", Mode::Off).quota("failures", quota("50/hour")));
        assert_eq!(finish(waiting).await.header("x-ratelimit-limit"), "50");
        assert_eq!(rig.used(&named("failures", "9/hour")).await, 1);
    }

    async fn slots_that_are_held_stay_counted_through_a_change(rig) {
        let limit = limit("1 in flight");
        let _first = rig.limiter.hold(&limit, KEY).await.unwrap();
        let waiter = rig.queue(cost(&limit, 1), DAY).await;
        rig.apply(rig.raised("2 in flight", None));
        let second = finish(waiter).await.unwrap();
        assert!(rig.limiter.hold(&limit, KEY).await.is_err());
        assert_eq!(rig.apply(Settings::default()).used(&limit).await, 2);
        drop(second);
        assert_eq!(rig.used(&limit).await, 1);
    }

    async fn unblocking_touches_only_what_refuses_and_a_calendar_only_by_name(rig) {
        use Unblocked::*;
        let limits = [
            named("hourly", "5/hour"),
            named("daily", "9/day"),
            named("monthly", "5/month"),
            named("trial", "5/hour").shadow(),
            named("closed", "0/hour"),
        ];
        for limit in &limits[..4] {
            rig.limiter.charge(limit, 7, 5).await;
        }
        let unblock = async |key: Key, calendars| {
            let seen = rig.limiter.peek_all(limits.iter().map(|it| Charge::new(it, &key))).await;
            let done = rig.limiter.unblock(seen.outcomes(), calendars).await.unwrap();
            Vec::from_iter(done.into_iter().map(|(_, done)| done))
        };
        let used = async |index: usize| rig.limiter.usage(&limits[index], 7).await.unwrap().used();

        assert_eq!(unblock("7".into(), &["monthly"]).await[..4], [NothingFound; 4]);
        assert_eq!(unblock(7.into(), &[]).await, [Reset, NotRefusing, CalendarKept, NotRefusing, NeverFits]);
        assert_eq!([used(0).await, used(1).await, used(2).await, used(3).await], [0, 5, 5, 5]);
        assert_eq!(unblock(7.into(), &["monthly"]).await[..3], [NothingFound, NotRefusing, Reset]);
        assert_eq!(used(2).await, 0);
    }
}
