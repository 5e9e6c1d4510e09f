//! The dashboard and the alert rules ask only for what is exported. `scripts/check-monitoring` checks their syntax.
//!
//! It is a binary of its own because some metrics come from the crate's threads, which need a global recorder.
#![cfg(feature = "metrics")]

mod recorder;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, OnFailure, RedisBackend};

const PATIENCE: Duration = Duration::from_secs(30);

fn named(name: &str, quota: &str) -> Limit {
    Limit::new(name, quota.parse().unwrap()).unwrap()
}

/// Admissions, denials, a wait, an outage and an overload.
fn a_bad_day(silent_server: &TcpListener) -> [Limiter; 2] {
    let (clock, api) = (ManualClock::new(), named("api", "1/20s"));
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    let limiter = Limiter::builder(backend.clone()).fallback_max_keys(1).build();
    let check = |limit, key: u8| drop(limiter.check(limit, key).now_or_never().unwrap());
    let (trial, strict) =
        (named("trial", "0/s").shadow(), api.clone().on_failure(OnFailure::reject()));
    [&api, &api, &trial].into_iter().for_each(|limit| check(limit, 1));
    let mut waiter = Box::pin(limiter.acquire([Charge::new(&api, 1)], PATIENCE));
    assert!(waiter.as_mut().now_or_never().is_none());
    clock.advance(Duration::from_secs(20));
    let admission = waiter.now_or_never().unwrap().unwrap();

    backend.fail();
    drop(admission.take_receipt("api").unwrap().settle(0));
    [(&api, 2), (&api, 3), (&strict, 4)].into_iter().for_each(|(limit, key)| check(limit, key));

    let redis =
        || RedisBackend::builder(format!("redis://{}", silent_server.local_addr().unwrap()));
    let overloaded =
        Limiter::new(redis().queue_length(1).deadline(PATIENCE).connect_lazy().unwrap());
    (0..3).for_each(|key| drop(overloaded.check(&api, key).now_or_never()));
    let down = Limiter::new(redis().connect_lazy().unwrap());
    (0..1_000).for_each(|key| drop(down.charge(&api, key, 1).now_or_never()));
    [overloaded, down]
}

#[test]
fn every_metric_and_outcome_that_the_dashboard_and_the_alerts_name_is_exported() {
    assert!(include_str!("../../docs/runbook.md").contains(include_str!("recorder.rs")));
    let (exporter, started) =
        (recorder::exporter().unwrap().install_recorder().unwrap(), Instant::now());
    let silent_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let _limiters = a_bad_day(&silent_server);
    let dashboard: serde_json::Value =
        serde_json::from_str(include_str!("../../monitoring/dashboard.json")).unwrap();
    let asked =
        dashboard.to_string().replace("\\\"", "\"") + include_str!("../../monitoring/alerts.yml");
    let words = asked.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics = BTreeSet::from_iter(words.filter(|word| word.starts_with("tower_quota_")));
    assert_eq!(metrics.len(), 10, "{metrics:?}");
    for metric in metrics {
        let is_its_line = |line: &str| line.split(['{', ' ']).next() == Some(metric);
        while !exporter.render().lines().any(is_its_line) {
            assert!(started.elapsed() < PATIENCE, "{metric} is not in\n{}", exporter.render());
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    let page = exporter.render();
    for outcome in asked.split("outcome=\"").skip(1).filter_map(|it| it.split('"').next()) {
        assert!(page.contains(&format!("outcome=\"{outcome}\"")), "{outcome}");
    }
}

#[test]
fn the_share_used_is_a_histogram_by_limit_and_a_flood_is_sampled() {
    let recorder = recorder::exporter().unwrap().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        let clock = ManualClock::new();
        let limiter = Limiter::builder(MemoryBackend::new().clock(clock.clone()));
        let (limiter, few, flooded) =
            (limiter.build(), named("few", "4/day"), named("flooded", "1/day"));
        (0..5).for_each(|_| drop(limiter.check_sync(&few, "secret")));
        clock.advance(Duration::from_millis(1));
        (0..500).for_each(|_| drop(limiter.check_sync(&flooded, "secret")));
    });
    let page = recorder.handle().render();
    for line in [
        r#"tower_quota_used_ratio_bucket{limit="few",le="0.5"} 2"#,
        r#"tower_quota_used_ratio_bucket{limit="few",le="1"} 5"#,
        r#"tower_quota_used_ratio_count{limit="flooded"} 100"#,
    ] {
        assert!(page.contains(line) && !page.contains("secret"), "{page}");
    }
}
