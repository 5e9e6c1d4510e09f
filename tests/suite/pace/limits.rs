//! Several limits on one call.

use futures_util::FutureExt;
use http::Request;
use tower_quota::{Admission, Count, Denial, Limit, Limiter, OnMissingKey, Refusal, Rule, key};

use super::{exchange, get, reply, start};
use crate::support::{limit, named, quota, seconds};

fn used(limiter: &Limiter, limit: &Limit, key: &str) -> u64 {
    limiter.usage(limit, key).now_or_never().unwrap().unwrap().used()
}

fn tokens() -> Limit {
    named("tokens", "1000/day")
}

fn estimate() -> Rule {
    Rule::from_limit(tokens(), key::constant("all")).cost_from(|_| 400)
}

#[test]
fn a_call_takes_from_all_of_its_limits_or_from_none() {
    let (pace, limiter, _) = start("9/day");
    let pace = pace.rules([estimate().route("/chat")]).unwrap();
    let call = |url| exchange(&pace, get(url), reply(200, &[]));
    assert!(call("http://a/chat").unwrap().extensions().is_empty());
    assert!(call("http://a/chat").is_ok());
    let denial = call("http://a/chat").unwrap_err().downcast::<Denial>().unwrap();
    assert!(denial.violations().map(|it| it.name()).eq(["tokens"]));
    assert!(call("http://a/models").is_ok());
    assert_eq!([used(&limiter, &limit("9/day"), "a"), used(&limiter, &tokens(), "all")], [3, 800]);
}

#[test]
fn an_estimate_is_corrected_from_the_response_and_refunded_after_a_failure() {
    let (pace, limiter, _) = start("9/day");
    let pace = pace.rules([estimate().metered()]).unwrap();
    let receipt_after = |status| {
        let response = exchange(&pace, get("http://a/"), reply(status, &[])).unwrap();
        response.extensions().get::<Admission>().unwrap().take_receipt("tokens")
    };
    receipt_after(200).unwrap().settle(30);
    assert_eq!(used(&limiter, &tokens(), "all"), 30);
    assert!(receipt_after(500).is_none());
    assert_eq!(used(&limiter, &tokens(), "all"), 30);
    drop(receipt_after(200));
    assert_eq!(used(&limiter, &tokens(), "all"), 430);

    let call = pace.admit(Request::get("http://a/")).now_or_never().unwrap().unwrap();
    call.admission().take_receipt("tokens").unwrap().settle(5);
    assert_eq!(used(&limiter, &tokens(), "all"), 435);
    drop(pace.admit(Request::get("http://a/")).now_or_never().unwrap().unwrap());
    assert_eq!(used(&limiter, &tokens(), "all"), 835, "a call with no response stays charged");
}

#[test]
fn the_receipts_of_an_inner_layer_reach_the_caller_too() {
    let (pace, limiter, _) = start("9/day");
    let monthly = named("monthly", "9000/month");
    let inner = pace.clone().rules([estimate().metered()]).unwrap();
    let outer =
        pace.rules([Rule::from_limit(monthly.clone(), key::constant("all")).metered()]).unwrap();
    let response = exchange(&inner, get("http://a/"), reply(200, &[])).unwrap();
    let response = exchange(&outer, get("http://a/"), response).unwrap();
    response
        .extensions()
        .get::<Admission>()
        .unwrap()
        .take_joint_meter(["tokens", "monthly"])
        .add(700);
    assert_eq!([used(&limiter, &tokens(), "all"), used(&limiter, &monthly, "all")], [700; 2]);
}

#[test]
fn a_rule_can_count_by_the_response() {
    let (pace, limiter, _) = start("9/day");
    let pace = pace.rules([estimate().count(Count::failures().afterwards())]).unwrap();
    for (status, total) in [(200, 0), (401, 400), (200, 400)] {
        exchange(&pace, get("http://a/"), reply(status, &[])).unwrap();
        assert_eq!(used(&limiter, &tokens(), "all"), total);
    }
    let status_is_in_trailers = reply(200, &[("content-type", "application/grpc")]);
    exchange(&pace, get("http://a/"), status_is_in_trailers).unwrap();
    assert_eq!(used(&limiter, &tokens(), "all"), 800);
}

#[test]
fn a_pause_falls_on_the_last_limit_that_can_hold_the_call_back() {
    let rules = [
        Rule::new("tenant", quota("100/s"), key::query("tenant"))
            .on_missing_key(OnMissingKey::Skip),
        Rule::new("search", quota("100/s"), key::constant("all")).route("/search"),
        Rule::new("trial", quota("100/s"), key::constant("all")).shadow(),
        Rule::new("free", quota("100/s"), key::constant("all")).cost_from(|_| 0),
    ];
    let urls = ["/?tenant=1", "/?tenant=2", "/search?tenant=2", "/"];
    for (refused, may_go) in [
        ("/?tenant=1", [false, true, true, true]),
        ("/search?tenant=1", [true, true, false, true]),
        ("/", [false; 4]),
    ] {
        let pace = start("100/s").0.rules(rules.clone()).unwrap();
        exchange(&pace, get(refused), reply(429, &[("retry-after", "300")])).unwrap();
        assert_eq!(urls.map(|it| exchange(&pace, get(it), reply(200, &[])).is_ok()), may_go);
    }
}

#[test]
fn a_rule_waits_as_long_as_the_layer_unless_it_has_its_own_longest_wait() {
    let waits = |rule: Rule| {
        let pace = start("100/s").0.max_wait(seconds(20.0)).rules([rule]).unwrap();
        let admit = || pace.admit(Request::get("/")).now_or_never();
        assert!(admit().unwrap().is_ok());
        admit().is_none()
    };
    let rule = |text| Rule::new("rule", quota(text), key::constant("all"));
    assert!(waits(rule("1/10s")) && !waits(rule("1/30s")));
    assert!(waits(rule("1/30s").max_wait(seconds(40.0))));
    assert!(!waits(rule("1/10s").max_wait(seconds(5.0))));
}

#[test]
fn bad_rules_and_bad_calls_are_errors() {
    let rule = |name: &str| Rule::new(name, quota("9/s"), key::header("x-tenant"));
    let with = |rules: Vec<Rule>| start("9/s").0.rules(rules);
    assert!(with(vec![rule("limit")]).unwrap_err().to_string().contains("two rules are named"));
    assert!(with(vec![rule("a").route("no-slash")]).is_err());
    let many = |count| (0..count).map(|number| rule(&format!("rule-{number}"))).collect();
    assert!(with(many(64)).is_err());
    assert!(exchange(&with(many(63)).unwrap(), get("/"), reply(200, &[])).is_ok());

    let strict = with(vec![rule("a").on_missing_key(OnMissingKey::Reject)]).unwrap();
    let error = |url| strict.admit(Request::get(url)).now_or_never().unwrap().unwrap_err();
    assert!(error("/").is::<Refusal>() && error("not a URL").is::<http::Error>());
}
