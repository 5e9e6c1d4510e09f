use std::collections::BTreeMap;

use futures_util::FutureExt;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limiter, MemoryBackend, OnFailure};

use crate::support::named;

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
        ("tower_quota_decisions_total limit=trial outcome=would_deny", 2),
        ("tower_quota_decisions_total limit=wide outcome=admitted", 3),
        ("tower_quota_decisions_total limit=wide outcome=denied_by_other", 1),
        ("tower_quota_evictions_total", 1),
        ("tower_quota_fallbacks_total limit=narrow", 1),
        ("tower_quota_fallbacks_total limit=wide", 2),
    ];
    assert_eq!(found, expected.map(|(name, count)| (name.to_owned(), count)).into());
}
