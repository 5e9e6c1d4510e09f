//! Pauses that grow, pauses that a hook chooses, and pauses that the backend fails to store.

use std::convert::Infallible;
use std::future::ready;

use futures_util::FutureExt;
use http::Request;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Denial, Limiter, ManualClock, MemoryBackend, OnFailure, PaceLayer, Rule, key};

use super::{exchange, get, pause_of, reply, start};
use crate::support::{limit, named, seconds};

#[test]
fn a_refusal_that_names_no_wait_pauses_for_longer_each_time_until_a_call_is_served() {
    let (pace, limiter, clock) = start("100/s");
    let pause_after = |status| {
        exchange(&pace, get("http://a/"), reply(status, &[])).unwrap();
        let pause = pause_of(&limiter, &limit("100/s"), "a");
        clock.advance(seconds(pause));
        pause
    };
    let is_near = |pause: f64, step: f64| (0.75 * step..=step).contains(&pause);
    let steps = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0, 60.0];
    let pauses = steps.map(|_| pause_after(429));
    assert!(pauses.iter().zip(steps).all(|(&pause, step)| is_near(pause, step)), "{pauses:?}");
    assert_ne!(pauses, steps, "there is no jitter");

    assert_eq!(pause_after(500), 0.0);
    assert!(is_near(pause_after(429), 60.0));
    assert_eq!(pause_after(200), 0.0);
    assert!(is_near(pause_after(429), 1.0));
    clock.advance(seconds(600.0));
    assert!(is_near(pause_after(429), 1.0));
}

#[test]
fn calls_that_were_under_way_together_count_as_one_refusal() {
    let (pace, limiter, clock) = start("100/s");
    let admit = || pace.admit(Request::get("http://a/")).now_or_never().unwrap().unwrap();
    let pause = || pause_of(&limiter, &limit("100/s"), "a");
    for (call, status) in [admit(), admit(), admit(), admit()].iter().zip([429, 429, 429, 200]) {
        call.report(status.try_into().unwrap(), &Default::default()).now_or_never().unwrap();
    }
    assert!((0.75..=1.0).contains(&pause()));

    clock.advance(seconds(1.0));
    exchange(&pace, get("http://a/"), reply(429, &[])).unwrap();
    assert!((1.5..=2.0).contains(&pause()), "the late success ended the back-off");
}

#[test]
fn with_no_longest_pause_nothing_pauses() {
    let (pace, limiter, _) = start("100/s");
    let pace = pace.max_pause(seconds(0.0));
    exchange(&pace, get("http://a/"), reply(429, &[])).unwrap();
    exchange(&pace, get("http://a/"), reply(429, &[("retry-after", "5")])).unwrap();
    assert_eq!(pause_of(&limiter, &limit("100/s"), "a"), 0.0);
}

#[test]
fn a_hook_reads_other_headers_and_chooses_the_limit_within_the_cap() {
    let (host, route) = (limit("100/s"), named("route", "100/s"));
    let pauses_after = |headers: &[(&str, &str)]| {
        let (pace, limiter, _) = start("100/s");
        let pace = pace.rules([Rule::from_limit(route.clone(), key::constant("one"))]).unwrap();
        let pace = pace.pause_from(|response, limit, pause| {
            let own = response.headers().get(format!("pause-{limit}"));
            own.map(|it| seconds(it.to_str().unwrap().parse().unwrap())).or(pause)
        });
        exchange(&pace, get("http://a/"), reply(503, headers)).unwrap();
        [pause_of(&limiter, &host, "a"), pause_of(&limiter, &route, "one")]
    };
    assert_eq!(pauses_after(&[("retry-after", "5")]), [0.0, 5.0]);
    assert_eq!(pauses_after(&[("retry-after", "5"), ("pause-route", "0")]), [0.0, 0.0]);
    assert_eq!(pauses_after(&[("pause-limit", "9"), ("pause-route", "9999")]), [9.0, 600.0]);
}

struct Faulty {
    backend: FaultyBackend,
    clock: ManualClock,
    pace: PaceLayer,
}

impl Faulty {
    fn new(quota: &str) -> Self {
        let clock = ManualClock::new();
        let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
        let limiter = Limiter::builder(backend.clone()).denial_cache(seconds(0.0)).build();
        Self { pace: PaceLayer::new(limiter, limit(quota)), backend, clock }
    }

    /// The backend is down only for the call that would store the pause.
    fn lose_a_pause(&self, length: &str) {
        let (backend, response) = (self.backend.clone(), reply(429, &[("retry-after", length)]));
        let upstream = service_fn(move |_| {
            backend.fail();
            ready(Ok::<_, Infallible>(response.clone()))
        });
        self.pace.layer(upstream).oneshot(get("http://a/")).now_or_never().unwrap().unwrap();
        self.backend.recover();
    }
}

#[test]
fn a_pause_that_was_not_stored_is_waited_out_all_the_same() {
    let faulty = Faulty::new("100/s");
    faulty.lose_a_pause("30");
    let mut next = Box::pin(faulty.pace.admit(Request::get("http://a/")));
    for _ in 0..3 {
        assert!((&mut next).now_or_never().is_none());
        faulty.clock.advance(seconds(10.0));
    }
    let call = next.now_or_never().unwrap().unwrap();
    assert_eq!(call.admission().decision().waited(), seconds(30.0));
}

#[test]
fn a_call_that_waits_out_such_a_pause_follows_the_settings() {
    let mut faulty = Faulty::new("100/s");
    let limiter = Limiter::new(faulty.backend.clone());
    faulty.pace = PaceLayer::new(limiter.clone(), limit("100/s"));
    faulty.lose_a_pause("30");
    let mut next = Box::pin(faulty.pace.admit(Request::get("http://a/")));
    assert!((&mut next).now_or_never().is_none());
    limiter.apply(&tower_quota::Settings::default().mode("limit", tower_quota::Mode::Off)).unwrap();
    faulty.clock.advance(seconds(0.1));
    assert!(next.now_or_never().expect("it still waits").is_ok());
}

#[test]
fn a_long_pause_that_was_not_stored_refuses_only_its_own_key() {
    let faulty = Faulty::new("100/s");
    faulty.lose_a_pause("300");
    let call = |url| exchange(&faulty.pace, get(url), reply(200, &[]));
    let denial = call("http://a/").unwrap_err().downcast::<Denial>().unwrap();
    assert_eq!(denial.retry_after(), Some(seconds(300.0)));
    assert!(call("http://b/").is_ok());
    faulty.clock.advance(seconds(300.0));
    assert!(call("http://a/").is_ok());
}

#[test]
fn such_a_pause_holds_under_every_policy_in_an_outage_and_after_it() {
    for policy in [OnFailure::allow(), OnFailure::local(), OnFailure::local().carry_over()] {
        let mut faulty = Faulty::new("100/s");
        let limiter = Limiter::builder(faulty.backend.clone()).on_failure(policy).build();
        faulty.pace = PaceLayer::new(limiter.clone(), limit("100/s"));
        let is_paused = || exchange(&faulty.pace, get("http://a/"), reply(200, &[])).is_err();
        faulty.lose_a_pause("300");
        faulty.backend.fail();
        assert!(is_paused());
        faulty.backend.recover();
        limiter.reset(&limit("100/s"), "a").now_or_never().unwrap().unwrap();
        assert!(is_paused());
    }
}

#[test]
fn a_call_that_was_waiting_as_a_pause_was_lost_gives_its_units_back() {
    let faulty = Faulty::new("1/10s");
    let admit = || Box::pin(faulty.pace.admit(Request::get("http://a/")));
    let (first, mut second) = (admit().now_or_never().unwrap().unwrap(), admit());
    assert!((&mut second).now_or_never().is_none());
    faulty.backend.fail();
    let refusal = reply(429, &[("retry-after", "15")]);
    first.report(refusal.status(), refusal.headers()).now_or_never().unwrap();
    faulty.backend.recover();

    faulty.clock.advance(seconds(10.0));
    assert!((&mut second).now_or_never().is_none());
    faulty.clock.advance(seconds(5.0));
    assert!(second.now_or_never().expect("its first unit is still charged").is_ok());
}

#[test]
fn another_replicas_reset_lifts_a_pause_that_was_stored() {
    let faulty = Faulty::new("100/s");
    exchange(&faulty.pace, get("http://a/"), reply(429, &[("retry-after", "300")])).unwrap();
    let other = Limiter::new(faulty.backend.clone());
    other.reset(&limit("100/s"), "a").now_or_never().unwrap().unwrap();
    assert!(exchange(&faulty.pace, get("http://a/"), reply(200, &[])).is_ok());
}
