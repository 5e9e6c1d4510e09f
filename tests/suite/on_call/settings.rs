//! What does not depend on the backend. `conformance/settings.rs` has the rest.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::FutureExt;
use http::Request;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Allowance, Charge, Key, Limiter, ManualClock, MemoryBackend, Mode, OnFailure};
use tower_quota::{OnMissingKey, PaceLayer, RateLimitLayer, Rule, Settings, Verdict, key};

use super::{in_memory, json};
use crate::layer::{Tester, get, request};
use crate::support::{Logs, limit, named, quota, seconds};

fn by_tenant(text: &str) -> Rule {
    Rule::new("api", quota(text), key::header("x-tenant"))
}

fn layer(rule: Rule) -> RateLimitLayer {
    RateLimitLayer::builder(in_memory().0.build()).rule(rule).build().unwrap()
}

#[tokio::test]
async fn an_override_beats_a_plan_which_beats_the_settings_which_beat_the_code_also_after_new_rules()
 {
    let plan = |head: &http::request::Parts, _: &Key| {
        head.headers.get("plan")?.to_str().ok()?.parse::<Allowance>().ok()
    };
    let layer = layer(by_tenant("1/day").quota_from(plan));
    let id = Key::header("x-tenant", "secret").id();
    let settings = json(&format!(
        r#"{{"api": {{"quota": "2/day", "overrides": [
            {{"key": "header:x-tenant:acme", "quota": "4/day"}}, {{"key": "id:{id}", "quota": "unlimited"}}]}}}}"#
    ));
    assert_eq!(layer.limiter().apply(&settings).unwrap(), [""; 0]);
    layer.replace_rules([by_tenant("9/day").quota_from(plan)]).unwrap();

    for (tenant, plan, expected) in [
        ("other", "default", "2"),
        ("other", "3/day", "3"),
        ("other", "unlimited", ""),
        ("acme", "3/day", "4"),
        ("acme", "unlimited", "4"),
        ("secret", "3/day", ""),
    ] {
        let request = || request("/", &[("x-tenant", tenant), ("plan", plan)]);
        assert_eq!(layer.send(request()).await.header("x-ratelimit-limit"), expected);
        let explained = layer.explain(&request().into_parts().0).await.unwrap();
        assert_eq!(
            String::from_iter(explained.outcomes().iter().map(|it| it.quota().limit().to_string())),
            expected
        );
    }
    let in_code = named("api", "1/day");
    for (limit, tenant, expected) in [
        (in_code.clone(), "other", 2),
        (in_code.clone().with_quota(quota("3/day")), "other", 3),
        (in_code.clone().with_quota(quota("3/day")), "acme", 4),
    ] {
        let usage = layer.limiter().usage(&limit, Key::header("x-tenant", tenant)).await.unwrap();
        assert_eq!((usage.quota().limit(), usage.used()), (expected, 2));
    }

    layer.limiter().apply(&Settings::default()).unwrap();
    assert_eq!(
        layer.send(request("/", &[("x-tenant", "acme")])).await.header("x-ratelimit-limit"),
        "9"
    );
}

#[tokio::test]
async fn a_rule_on_a_limit_that_came_from_with_quota_still_follows_the_settings() {
    let layer = layer(
        Rule::from_limit(limit("1/day").with_quota(quota("9/day")), key::constant(1))
            .max_wait(seconds(1.0)),
    );
    layer.limiter().apply(&json(r#"{"limit": {"quota": "1/day"}}"#)).unwrap();
    assert_eq!(layer.statuses(&["/", "/"]).await, [200, 429]);
}

#[tokio::test]
async fn a_shadow_counts_and_an_off_does_not_and_neither_refuses_for_a_missing_key() {
    let layer = layer(by_tenant("2/day").on_missing_key(OnMissingKey::Reject).shadow());
    for (mode, with_key, without) in
        [("off", [200; 3], 200), ("shadow", [200; 3], 200), ("enforce", [429; 3], 400)]
    {
        layer.limiter().apply(&json(&format!(r#"{{"api": {{"mode": "{mode}"}}}}"#))).unwrap();
        for status in with_key {
            assert_eq!(layer.send(request("/", &[("x-tenant", "acme")])).await.status, status);
        }
        assert_eq!(layer.send(get("/")).await.status, without);
        let usage =
            layer.limiter().usage(&named("api", "2/day"), Key::header("x-tenant", "acme")).await;
        assert_eq!(usage.unwrap().used(), if mode == "off" { 0 } else { 2 });
    }
}

#[tokio::test]
async fn every_direct_call_and_a_paced_one_follow_a_ban_and_an_off() {
    let (limiter, limit) = (in_memory().0.build(), limit("9/day"));
    let pace = PaceLayer::new(limiter.clone(), limit.clone()).key(key::constant(1));
    let charges = || [Charge::new(&limit, 1)];
    for (text, is_admitted) in
        [(r#"{"limit": {"quota": "0/s"}}"#, false), (r#"{"limit": {"mode": "off"}}"#, true)]
    {
        assert_eq!(limiter.apply(&json(text)).unwrap(), [""; 0]);
        let paced = pace.admit(Request::get("/")).await;
        if let Ok(call) = &paced {
            call.report(http::StatusCode::TOO_MANY_REQUESTS, &Default::default()).await;
        }
        let answers = [
            limiter.check(&limit, 1).await.is_admitted(),
            limiter.check_sync(&limit, 1).unwrap().is_admitted(),
            limiter.check_all(charges()).await.is_admitted(),
            limiter.check_all_sync(charges()).unwrap().is_admitted(),
            limiter.check_each(charges()).await[0].is_admitted(),
            limiter.peek(&limit, 1).await.is_admitted(),
            limiter.reserve(charges()).await.is_ok(),
            limiter.acquire(charges(), seconds(1.0)).await.is_ok(),
            limiter.hold(&limit, 1).await.is_ok(),
            !limiter.usage(&limit, 1).await.unwrap().is_denied(),
            paced.is_ok(),
        ];
        assert_eq!(answers, [is_admitted; 11]);
    }
    limiter.charge(&limit, 1, 5).await;
    limiter.apply(&Settings::default()).unwrap();
    assert_eq!(limiter.peek(&limit, 1).await.remaining(), Some(9));
}

#[tokio::test]
async fn a_reset_and_a_pause_reach_the_fresh_counter_that_requests_use() {
    let (limiter, limit) = (in_memory().0.build(), limit("9/minute"));
    limiter.apply(&json(r#"{"limit": {"quota": "1/hour"}}"#)).unwrap();
    limiter.pause(&limit, 1, seconds(5.0)).await.unwrap();
    assert!(!limiter.check(&limit, 1).await.is_admitted());
    limiter.reset(&limit, 1).await.unwrap();
    assert_eq!(limiter.check(&limit, 1).await.remaining(), Some(0));
}

#[test]
fn what_will_not_do_as_meant_is_returned_and_logged_and_a_sound_document_is_silent() {
    let (logs, jobs) = (Logs::capture(), named("jobs", "5/hour sliding-log"));
    let limiter = in_memory().0.direct_limits([&jobs]).build();
    let _layer =
        RateLimitLayer::builder(limiter.clone()).rule(by_tenant("5/minute")).build().unwrap();
    let sound = r#"{"jobs": {"quota": "9/hour sliding-log", "mode": "off"}, "api": {"overrides": [
        {"key": "header:x-tenant:a", "quota": "0/hour"}, {"key": "missing", "quota": "1/minute", "until": "2020-01-01"}]}}"#;
    assert_eq!(limiter.apply(&json(sound)).unwrap(), [""; 0]);
    assert_eq!(
        (logs.lines_with("WARN"), logs.lines_with(r#"overrides: 2; "jobs" is off"#)),
        (0, 1)
    );

    for (text, expected) in [
        (r#"{"API\n": {}, "Api": {}}"#, r#"name "Api", but the limiter's limits are [api, jobs]"#),
        (
            r#"{"api": {"quota": "200/hour"}}"#,
            "200/hour has another period or algorithm than 5/minute",
        ),
        (
            r#"{"jobs": {"overrides": [{"key": "text:secret", "quota": "9/hour"}]}}"#,
            "starts a fresh counter",
        ),
        (
            r#"{"api": {"overrides": [{"key": "text:secret", "quota": "9/minute"}]}}"#,
            "that the rule never gives",
        ),
        (r#"{"jobs": {"overrides": [{"key": "text:secret"}]}}"#, "has no quota"),
        (
            r#"{"jobs": {"overrides": [{"key": "text:secret", "quota": "0/day until 2030-01-02"}]}}"#,
            "never ends",
        ),
    ] {
        let before = logs.lines_with(expected);
        assert!(limiter.apply(&json(text)).unwrap().last().unwrap().contains(expected), "{text}");
        drop(limiter.check_sync(&jobs, "secret"));
        assert_eq!(logs.lines_with(expected), before + 1);
    }
    assert_eq!(logs.lines_with("secret"), 0);

    // Only a request can show that a plan's period is not the override's.
    limiter
        .apply(&json(
            r#"{"jobs": {"overrides": [{"key": "number:1", "quota": "9/hour sliding-log"}]}}"#,
        ))
        .unwrap();
    (0..3).for_each(|_| drop(limiter.check_sync(&jobs.clone().with_quota(quota("7/day")), 1)));
    assert_eq!(logs.lines_with("than 7/day"), 1);
}

#[test]
fn a_ban_that_no_request_could_meet_is_reported() {
    let by_network = || key::client_network(key::Proxies::none(), 56);
    let either = || key::header("x-k").or(key::peer_ip()).and(key::path());
    for (extractor, sound, hopeless) in [
        (by_network(), "2001:db8::/56", "2001:db8::1"),
        (by_network(), "192.0.2.1", "text:192.0.2.1"),
        (key::peer_ip(), "2001:db8::1", "2001:db8::/48"),
        (key::header("X-K"), "header:x-k:acme", "header:x_k:acme"),
        (key::query("a"), "query:a:1", "query:a:1 + path:/"),
        (either(), "header:x-k:acme + path:/", "header:x-k:acme"),
        (either(), "192.0.2.1 + path:/", "192.0.2.1 + method:GET"),
        (key::constant((1, 2)).and(key::path()), "number:1 + number:2 + path:/", "path:/"),
    ] {
        let layer = layer(Rule::new("api", quota("9/day"), extractor));
        let warnings = |key: &str| {
            let ban = Settings::default().override_key(
                "api",
                key.parse::<Key>().unwrap(),
                quota("0/day"),
                None,
            );
            layer.limiter().apply(&ban).unwrap().len()
        };
        assert_eq!([warnings(sound), warnings(hopeless)], [0, 1], "{sound}, {hopeless}");
    }
}

#[test]
fn a_quota_that_drops_a_small_burst_is_reported() {
    let layer = layer(by_tenant("600/minute burst 10"));
    let warnings =
        |text| layer.limiter().apply(&Settings::default().quota("api", quota(text))).unwrap();
    assert!(warnings("300/minute")[0].ends_with(r#"as in "300/minute burst 10""#));
    for sound in ["300/minute burst 20", "10/minute", "0/minute"] {
        assert_eq!(warnings(sound), [""; 0]);
    }
}

#[tokio::test]
async fn an_exempt_key_can_be_banned_and_no_other_setting_touches_it() {
    let internal = Key::header("x-tenant", "internal");
    let layer = layer(by_tenant("9/day").exempt_keys([&internal]));
    let closed = Settings::default().quota("api", quota("0/day"));
    for (settings, status) in
        [(closed.clone(), 200), (closed.override_key("api", &internal, quota("0/day"), None), 429)]
    {
        layer.limiter().apply(&settings).unwrap();
        assert_eq!(layer.send(request("/", &[("x-tenant", "internal")])).await.status, status);
    }
}

#[test]
fn the_fallback_allows_its_share_of_an_override_forgives_its_end_and_keeps_a_ban_under_every_policy()
 {
    for policy in [
        OnFailure::local(),
        OnFailure::local().carry_over(),
        OnFailure::allow(),
        OnFailure::reject(),
    ] {
        let clock = ManualClock::new();
        let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
        let (limiter, limit) = (
            Limiter::builder(backend.clone()).on_failure(policy.replicas(2)).build(),
            limit("10/day"),
        );
        let check = |key| limiter.check(&limit, key).now_or_never().unwrap();
        let admitted = |key| (0..99).filter(|_| check(key).is_admitted()).count();
        assert_eq!(admitted("raised"), 10);

        backend.fail();
        let until = Some(clock.now() + seconds(1.0));
        let settings = Settings::default().override_key("limit", "raised", quota("100/day"), until);
        limiter.apply(&settings.override_key("limit", "banned", quota("0/s"), None)).unwrap();
        assert_eq!(check("banned").verdict(), Verdict::Never);
        let seen = check("other");
        assert!(
            limiter
                .unblock(seen.outcomes(), &[])
                .now_or_never()
                .unwrap()
                .unwrap_err()
                .is_unavailable()
        );
        if [OnFailure::allow(), OnFailure::reject()].contains(&policy) {
            continue;
        }
        assert_eq!(admitted("raised"), if policy == OnFailure::local() { 50 } else { 45 });
        clock.advance(seconds(1.0));
        assert!(check("raised").retry_after().unwrap() <= seconds(86_400.0 / 5.0));
    }
}

#[test]
fn a_reload_under_traffic_is_atomic_drops_no_request_and_admits_no_extra() {
    let (limiter, limits) = (in_memory().0.build(), [named("a", "1/day"), named("b", "1/day")]);
    let both = |text| Settings::default().quota("a", quota(text)).quota("b", quota(text));
    let with_others =
        (1..200).fold(both("3000/day"), |it, key| it.override_key("a", key, quota("9/day"), None));
    let (documents, is_done) = (
        [both("3000/day burst 2999"), with_others.mode("b", Mode::Enforce)],
        AtomicBool::new(false),
    );
    limiter.apply(&documents[0]).unwrap();
    let ask = || {
        let decision = limiter.check_all_sync(limits.iter().map(|it| Charge::new(it, 0))).unwrap();
        let [a, b] = decision.outcomes() else { panic!("{decision:?}") };
        assert_eq!(a.quota(), b.quota());
        decision.is_admitted()
    };
    let admitted: usize = std::thread::scope(|scope| {
        scope.spawn(|| {
            let documents = documents.iter().cycle().take_while(|_| !is_done.load(SeqCst));
            documents.for_each(|it| drop(limiter.apply(it).unwrap()));
        });
        let callers = [(); 2].map(|()| scope.spawn(|| (0..10_000).filter(|_| ask()).count()));
        let counts = callers.map(|caller| caller.join());
        is_done.store(true, SeqCst);
        counts.into_iter().map(Result::unwrap).sum()
    });
    limiter.apply(&documents[1]).unwrap();
    assert_eq!(admitted + (0..9).filter(|_| ask()).count(), 3_000);
}
