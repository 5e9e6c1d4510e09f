//! Calendar quotas on every backend.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tower_quota::{Charge, HeaderStyle, Limit, Quota, RateLimitLayer, Rule, key};

use super::{KEY, Rig};
use crate::calendar::{DAY, HOUR, TICK, any_calendar, any_period, any_time, between, utc};
use crate::layer::{Tester, get, request};
use crate::support::{limit, named, quota, seconds, seeds, until};

impl Rig {
    fn on(&self, time: &str) -> &Self {
        self.clock.set(utc(time));
        self
    }

    async fn period(&self, limit: &Limit) -> Range<SystemTime> {
        self.limiter.usage(limit, KEY).await.unwrap().period().unwrap()
    }

    /// Spends the whole limit now, and is refused until exactly `end`.
    async fn is_spent_until(&self, limit: &Limit, end: SystemTime) {
        self.spend(limit, limit.quota().limit()).await;
        assert_eq!(self.clock.now() + self.wait(limit, 1).await, end, "{limit:?}");
        self.clock.set(end - TICK);
        assert_eq!(self.wait(limit, 1).await, TICK, "{limit:?}");
        self.clock.set(end);
    }
}

on_every_backend! {
    async fn months_are_counted_from_the_anchor(rig) {
        let limit = limit("10/month from 2027-01-31");
        rig.on("2027-01-31");
        for end in ["2027-02-28", "2027-03-31", "2027-04-30"] {
            rig.is_spent_until(&limit, utc(end)).await;
        }
        rig.on("2028-02-01").is_spent_until(&limit, utc("2028-02-29")).await;
    }

    async fn a_window_that_was_guessed_runs_to_the_exact_end_that_comes_later(rig) {
        for (name, before) in [("unheard", 0), ("busy", 4), ("spent", 9)] {
            let until = |date| named(name, &format!("10/month until {date}"));
            let (old, new) = (until("2027-02-28"), until("2027-03-31"));
            rig.on("2027-02-28T00:01").spend(&old, 1).await;
            assert_eq!(rig.on("2027-03-01").admitted(&new, before).await, before);
            assert_eq!(rig.on("2027-03-29").period(&new).await, between("2027-02-28", "2027-03-31"));
            assert_eq!(rig.admitted(&new, 20).await, 9 - before);
            assert_eq!(rig.wait(&new, 1).await, 2 * DAY);
            assert_eq!(rig.on("2027-03-31").admitted(&until("2027-04-30"), 20).await, 10);
        }
    }

    async fn a_guess_that_proves_right_ends_on_time(rig) {
        let until = |date| limit(&format!("10/month until {date}"));
        rig.on("2027-02-28T00:01").spend(&until("2027-02-28"), 10).await;
        assert_eq!(rig.on("2027-03-28").admitted(&until("2027-04-28"), 20).await, 10);
    }

    async fn each_change_of_anchor_can_open_a_short_window_with_the_whole_quota(rig) {
        let mut admitted = 0;
        for hour in 0..12 {
            let limit = limit(&format!("10/day from 2027-01-01T{:02}:00Z", hour + 1));
            admitted += rig.on(&format!("2027-03-01T{hour:02}:00")).admitted(&limit, 11).await;
        }
        assert_eq!(admitted, 120);
    }

    async fn a_month_spent_on_the_first_is_still_spent_on_the_last(rig) {
        let limit = limit("10/month");
        assert_eq!(rig.on("2027-01-01").admitted(&limit, 12).await, 10);
        assert_eq!(rig.on("2027-01-31").wait(&limit, 1).await, DAY);
        assert_eq!(rig.on("2027-02-01").admitted(&limit, 12).await, 10);
    }

    async fn days_and_months_follow_the_local_clock(rig) {
        for (index, (text, start, hours)) in [
            ("day in America/Sao_Paulo", "2018-11-04T03:00", 23),
            ("day in America/Havana", "2025-11-02T04:00", 25),
            ("day in America/New_York", "2026-03-08T05:00", 23),
            ("month in Asia/Tokyo", "2026-07-31T15:00", 31 * 24),
            ("day in America/New_York", "2026-11-01T04:00", 25),
        ]
        .into_iter()
        .enumerate()
        {
            let (limit, start) = (named(&index.to_string(), &format!("3/{text}")), utc(start));
            rig.clock.set(start - HOUR);
            rig.is_spent_until(&limit, start).await;
            assert_eq!(rig.period(&limit).await, start..start + hours * HOUR);
            rig.is_spent_until(&limit, start + hours * HOUR).await;
        }
    }

    async fn usage_gives_a_billing_page_even_for_an_unused_key(rig) {
        let limit = limit("1000/month from 2026-01-31T09:30:00Z");
        let period = between("2027-02-28T09:30", "2027-03-31T09:30");
        rig.on("2027-03-30T09:30");
        for used in [0, 300] {
            let usage = rig.limiter.usage(&limit, KEY).await.unwrap();
            assert_eq!((usage.used(), usage.remaining()), (used, 1_000 - used));
            assert_eq!((usage.period(), usage.reset_after()), (Some(period.clone()), DAY));
            rig.spend(&limit, 300).await;
        }
        assert_eq!(rig.limiter.usage(&named("plain", "9/day"), KEY).await.unwrap().period(), None);
    }

    async fn a_change_of_plan_zone_or_anchor_keeps_the_count_and_its_end(rig) {
        rig.on("2027-01-20").spend(&limit("10/month"), 10).await;
        for changed in ["10/month in Pacific/Kiritimati", "10/month from 2027-01-25", "5/month until 2027-01-26"] {
            assert_eq!(rig.on("2027-01-31T12:00").wait(&limit(changed), 1).await, 12 * HOUR);
            assert_eq!(rig.period(&limit(changed)).await, between("2027-01-01", "2027-02-01"));
        }
        let upgraded = limit("100/month from 2027-01-25");
        assert_eq!(rig.ask(&upgraded, 1).await.remaining(), Some(89));
        rig.on("2027-02-01").is_spent_until(&upgraded, utc("2027-02-25")).await;
    }

    async fn an_exact_end_holds_however_far_it_is(rig) {
        let limit = limit("999999999999999/month until 2105-12-31T23:59:59Z");
        rig.on("1971-01-01").is_spent_until(&limit, utc("2105-12-31T23:59:59")).await;
        rig.is_spent_until(&limit, utc("2106-01-31T23:59:59")).await;
    }

    async fn a_refund_belongs_to_its_window_and_an_extra_to_the_present_one(rig) {
        let (old, new) = (limit("100/month"), limit("100/month from 2027-01-15"));
        rig.on("2027-01-31").reserve(&old, 30).await.settle(10).await.unwrap();
        assert_eq!(rig.used(&old).await, 10);
        let mut receipts = vec![];
        for _ in 0..3 {
            receipts.push(rig.reserve(&old, 20).await);
        }

        rig.on("2027-02-01");
        receipts.pop().unwrap().settle(0).await.unwrap();
        // This window began before those charges were made.
        rig.spend(&new, 50).await;
        receipts.pop().unwrap().settle(0).await.unwrap();
        assert_eq!(rig.used(&new).await, 50);
        receipts.pop().unwrap().settle(120).await.unwrap();
        assert_eq!((rig.used(&new).await, rig.wait(&new, 1).await), (150, 14 * DAY));
        assert_eq!(rig.on("2027-02-15").used(&new).await, 0);
    }

    async fn a_lockout_or_a_pause_outlasts_the_window_and_a_reset_ends_all(rig) {
        let limit = limit("2/month").lockout(2 * DAY);
        assert_eq!(rig.on("2027-01-31").admitted(&limit, 3).await, 2);
        assert_eq!(rig.on("2027-02-01").wait(&limit, 1).await, DAY);
        assert_eq!(rig.on("2027-02-02").admitted(&limit, 3).await, 2);
        assert_eq!(rig.wait(&limit, 1).await, 27 * DAY);

        rig.limiter.reset(&limit, KEY).await.unwrap();
        rig.limiter.pause(&limit, KEY, HOUR).await.unwrap();
        assert_eq!(rig.wait(&limit, 1).await, HOUR);
        assert_eq!(rig.on("2027-02-03").admitted(&limit, 3).await, 2);
    }

    async fn a_clock_that_goes_back_grants_nothing(rig) {
        let limit = limit("2/month");
        let receipt = rig.on("2027-01-10").reserve(&limit, 2).await;
        assert_eq!(rig.on("2026-06-01").admitted(&limit, 3).await, 0);
        // The last write is now months past the window, and then the clock is months before it.
        rig.on("2027-06-10");
        receipt.settle(1).await.unwrap();
        assert_eq!(rig.on("2027-01-10").admitted(&limit, 5).await, 2);
        assert_eq!(rig.admitted(&limit, 5).await, 0);
    }

    async fn a_denial_by_a_month_or_beside_it_charges_neither(rig) {
        let (month, day) = (named("month", "3/month"), named("day", "2/day in Asia/Tokyo"));
        let limits = [month.clone(), named("pace", "9/s"), day.clone()];
        let ask = async || rig.limiter.check_all(limits.iter().map(|it| Charge::new(it, KEY))).await;
        rig.on("2027-01-10");
        assert!(ask().await.is_admitted() && ask().await.is_admitted());
        assert_eq!((ask().await.retry_after(), rig.used(&month).await), (Some(15 * HOUR), 2));
        rig.on("2027-01-11");
        assert!(ask().await.is_admitted());
        assert_eq!((ask().await.retry_after(), rig.used(&day).await), (Some(21 * DAY), 1));
    }

    async fn waiters_are_admitted_as_each_window_opens(rig) {
        let limit = limit("1/month");
        rig.on("2027-01-31").spend(&limit, 1).await;
        let acquire = |max_wait| {
            let (limiter, charge) = (rig.limiter.clone(), Charge::new(&limit, KEY));
            tokio::spawn(async move { limiter.acquire([charge], max_wait).await })
        };
        let mut waiters = vec![];
        for count in 1..=2 {
            waiters.push(acquire(30 * DAY));
            until("it waits", async || rig.limiter.health().waiters() == count).await;
        }
        let refused = acquire(30 * DAY).await.unwrap().unwrap_err();
        assert_eq!(refused.retry_after(), Some((1 + 28 + 31) * DAY));

        let mut second = waiters.pop().unwrap();
        rig.on("2027-02-01");
        assert_eq!(waiters.remove(0).await.unwrap().unwrap().decision().time(), utc("2027-02-01"));
        assert!((&mut second).now_or_never().is_none());
        rig.on("2027-03-01");
        assert_eq!(second.await.unwrap().unwrap().decision().waited(), 29 * DAY);
    }

    async fn every_header_style_tells_the_true_reset_and_length(rig) {
        rig.on("2027-02-28");
        for (style, name, value, policy) in [
            (HeaderStyle::XRateLimit, "x-ratelimit-reset", "1803859200", ""),
            (HeaderStyle::XRateLimitRelative, "x-ratelimit-reset", "86400", ""),
            (HeaderStyle::Draft6, "ratelimit-reset", "86400", "1;w=2419200"),
            (HeaderStyle::Draft11, "ratelimit", "\"api\";r=0;t=86400", "\"api\";q=1;w=2419200"),
            (HeaderStyle::Draft12, "ratelimit", "\"api\";a=0;w=86400", "\"api\";q=1;w=2419200"),
        ] {
            let rule = Rule::new("api", Quota::per_month(1), key::constant(style.to_string()));
            let layer = RateLimitLayer::builder(rig.limiter.clone()).headers(style).rule(rule);
            let layer = layer.build().unwrap();
            for (status, wait) in [(200, ""), (429, "86400")] {
                let reply = layer.send(get("/")).await;
                assert_eq!((reply.status, &*reply.header("retry-after")), (status, wait));
                assert_eq!([reply.header(name), reply.header("ratelimit-policy")], [value, policy]);
            }
        }
    }

    async fn each_key_has_its_own_zone_and_anchor(rig) {
        let (ada, bob) = (quota("1/month in Asia/Tokyo"), quota("1/month from 2026-05-20"));
        let rule = Rule::new("api", Quota::per_month(1), key::header("user"))
            .quota_from(move |head, _| if head.headers["user"] == "ada" { ada } else { bob });
        let layer = RateLimitLayer::builder(rig.limiter.clone()).rule(rule).build().unwrap();
        rig.on("2027-01-19");
        for (user, wait) in [("ada", 12 * DAY + 15 * HOUR), ("bob", DAY)] {
            assert_eq!(layer.send(request("/", &[("user", user)])).await.status, 200);
            let reply = layer.send(request("/", &[("user", user)])).await;
            assert_eq!(reply.header("retry-after"), wait.as_secs().to_string());
        }
    }

    // The model knows only what an unused key's window is, which `calendar::windows` tests.
    async fn seeded_histories_match_a_model(rig) {
        let unused = Rig::new(Kind::Memory);
        for seed in seeds(40) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (most, name) = ([7, 70_000_000, 999_999_999_999_999][rng.usize(..3)], seed.to_string());
            let rate = format!("{most}/{}", any_period(rng));
            let mut limit = Limit::new(&name, any_calendar(&rate, rng)).unwrap();
            let (mut now, mut open, mut used) = (any_time(rng), None::<Range<SystemTime>>, 0);
            for _ in 0..25 {
                now = match (rng.u8(..6), &open) {
                    (0, Some(window)) => window.end,
                    (1, Some(window)) => window.end - TICK,
                    (2, _) => now + limit.quota().period().mul_f64(rng.f64() / 4.0),
                    _ => now,
                };
                if rng.u8(..5) == 0 {
                    limit = limit.with_quota(any_calendar(&rate, rng));
                }
                [&rig, &unused].iter().for_each(|it| it.clock.set(now));
                now = rig.clock.now();
                let window = match open.filter(|window| now < window.end) {
                    Some(window) => window,
                    None => {
                        used = 0;
                        unused.period(&limit).await
                    }
                };

                let cost = rng.u64(1..=most / 2);
                let decision = rig.ask(&limit, cost).await;
                let wait = (used + cost > most).then(|| window.end.duration_since(now).unwrap());
                used += if wait.is_none() { cost } else { 0 };
                let outcome = &decision.outcomes()[0];
                open = Some(window);
                let told = (outcome.retry_after(), outcome.used(), outcome.period());
                assert_eq!(told, (wait, used, open.clone()), "seed {seed}: {limit:?}");
            }
        }
    }

    async fn a_limit_sets_the_wait_of_a_denial_in_flight(rig) {
        let rule = Rule::new("slots", Quota::in_flight(1), key::constant(KEY));
        let layer = RateLimitLayer::builder(rig.limiter.clone())
            .rule(rule.in_flight_retry_after(seconds(20.0)))
            .build()
            .unwrap();
        let plain = named("slots", "1 in flight");
        let _running = rig.limiter.reserve([Charge::new(&plain, KEY)]).await.unwrap();
        assert_eq!(layer.send(get("/")).await.header("retry-after"), "20");

        for (set, told) in [(None, seconds(1.0)), (Some(seconds(0.25)), seconds(0.25)), (Some(Duration::ZERO), seconds(0.001)), (Some(Duration::MAX), DAY)] {
            let limit = set.into_iter().fold(plain.clone(), Limit::in_flight_retry_after);
            let denial = rig.limiter.reserve([Charge::new(&limit, KEY)]).await.unwrap_err();
            assert_eq!(denial.retry_after(), Some(told));
        }
    }
}
