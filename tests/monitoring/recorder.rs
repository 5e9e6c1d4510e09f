use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder};

pub(crate) fn exporter() -> Result<PrometheusBuilder, BuildError> {
    let named = |name: &str| Matcher::Full(format!("tower_quota_{name}"));
    PrometheusBuilder::new()
        .set_buckets_for_metric(named("used_ratio"), &[0.1, 0.25, 0.5, 0.8, 0.9, 1.0, 2.0])?
        .set_buckets_for_metric(named("backend_seconds"), &[0.001, 0.003, 0.01, 0.03, 0.1, 0.3])?
        .set_buckets_for_metric(named("wait_seconds"), &[0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0])
}
