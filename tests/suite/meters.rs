use std::collections::BTreeMap;

use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limiter, MemoryBackend, OnFailure};

use crate::support::{PATIENCE, Server, block_until, named, seconds};

#[test]
fn metrics_count_by_limit_and_outcome_and_never_by_key() {
    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, || {
        let backend = FaultyBackend::new(MemoryBackend::new());
        let limiter = Limiter::builder(backend.clone()).fallback_max_keys(1).build();
        let check =
            |charges: &[Charge]| drop(limiter.check_all(charges.to_vec()).now_or_never().unwrap());
        let limits =
            [named("narrow", "1/day"), named("wide", "9/day"), named("trial", "0/day").shadow()];
        let charges = limits.each_ref().map(|limit| Charge::new(limit, "secret"));
        check(&charges);
        check(&charges);
        backend.fail();
        check(&[Charge::new(&limits[1], 1)]);
        check(&[Charge::new(&limits[1], 2)]);
        check(&[Charge::new(&limits[0].clone().on_failure(OnFailure::reject()), 1)]);
        check(&[Charge::new(&limits[2].clone().on_failure(OnFailure::reject()), 1)]);
    });

    let mut found = BTreeMap::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels = key.key().labels().map(|label| format!(" {}={}", label.key(), label.value()));
        let count = match value {
            DebugValue::Counter(count) => count,
            DebugValue::Histogram(samples) => samples.len() as u64,
            other => panic!("{other:?}"),
        };
        found.insert(format!("{}{}", key.key().name(), labels.collect::<String>()), count);
    }
    let expected = [
        ("tower_quota_backend_seconds", 2),
        ("tower_quota_decisions_total limit=narrow outcome=admitted", 1),
        ("tower_quota_decisions_total limit=narrow outcome=denied", 1),
        ("tower_quota_decisions_total limit=narrow outcome=unavailable", 1),
        ("tower_quota_decisions_total limit=trial outcome=would_deny", 3),
        ("tower_quota_decisions_total limit=wide outcome=admitted", 3),
        ("tower_quota_decisions_total limit=wide outcome=denied_by_other", 1),
        ("tower_quota_evictions_total", 1),
        ("tower_quota_fallbacks_total limit=narrow", 1),
        ("tower_quota_fallbacks_total limit=trial", 1),
        ("tower_quota_fallbacks_total limit=wide", 2),
        ("tower_quota_used_ratio limit=narrow", 2),
        ("tower_quota_used_ratio limit=trial", 2),
        ("tower_quota_used_ratio limit=wide", 4),
    ];
    assert_eq!(found, expected.map(|(name, count)| (name.to_owned(), count)).into());
}

#[test]
fn a_series_that_an_exporter_dropped_as_idle_comes_back_with_its_help() {
    let exporter = PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(seconds(0.05)));
    let recorder = exporter.build_recorder();
    let page = || recorder.handle().render();
    metrics::with_local_recorder(&recorder, || {
        let limiter = Limiter::builder(FaultyBackend::new(MemoryBackend::new()));
        let (limiter, limit) = (limiter.denial_cache(seconds(0.0)).build(), named("api", "0/day"));
        for _ in 0..2 {
            assert!(!limiter.check(&limit, 1).now_or_never().unwrap().is_admitted());
            let exported = page();
            for line in [
                r#"tower_quota_decisions_total{limit="api",outcome="denied"} 1"#,
                "# HELP tower_quota_decisions_total Decisions",
                "# HELP tower_quota_backend_seconds The backend",
            ] {
                assert!(exported.contains(line), "{exported}");
            }
            block_until("the series are dropped", || !page().contains("tower_quota"));
        }
    });
}

#[test]
fn overload_and_lost_settlements_are_counted_and_every_metric_has_a_unit() {
    let (recorder, server, limit) =
        (DebuggingRecorder::new(), Server::start(), named("api", "9/day"));
    metrics::with_local_recorder(&recorder, || {
        server.signal("STOP");
        let backend = server.backend().queue_length(1).deadline(PATIENCE).connect_lazy().unwrap();
        let limiter = Limiter::new(backend);
        let answered = (0..4).filter_map(|key| limiter.check(&limit, key).now_or_never());
        assert_eq!(answered.count(), 3);

        let backend = FaultyBackend::new(MemoryBackend::new());
        let limiter = Limiter::new(backend.clone());
        let admission = limiter.reserve([Charge::new(&limit, 1)]).now_or_never().unwrap().unwrap();
        backend.fail();
        drop(admission.take_receipt("api").unwrap().settle(0));
    });

    let metrics = recorder.snapshotter().snapshot().into_vec();
    assert!(metrics.iter().all(|(_, unit, help, _)| unit.is_some() && help.is_some()));
    for (name, count) in [("tower_quota_shed_total", 3), ("tower_quota_lost_settlements_total", 1)]
    {
        let found = metrics.iter().find(|(key, ..)| key.key().name() == name).unwrap();
        assert_eq!(found.3, DebugValue::Counter(count));
    }
}
