//! The steps of `docs/runbook.md`, on two replicas.

use std::time::{Duration, SystemTime};

use http::Request;
use serde_json::{Value, json};
use tower_quota::Key;

use super::{Backend, Gateway, error};
use crate::support::{Example, send, until};

const TOKEN: &str = "a-long-secret";

fn start(mut backend: Backend) -> (Gateway, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("settings.json");
    std::fs::write(&file, "{}").unwrap();
    backend.admin_token = Some(TOKEN);
    (Gateway::with(backend, &["--settings", file.to_str().unwrap()], &[]), directory)
}

async fn call(replica: &Example, token: &str, what: &str, body: &Value) -> (u16, Value) {
    let (method, path) = what.split_once(' ').unwrap();
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("authorization", format!("Bearer {token}"));
    let reply = send(&replica.address, request.body(body.to_string()).unwrap()).await;
    (reply.status, serde_json::from_str(&reply.body).unwrap_or_default())
}

impl Gateway {
    async fn admin(&self, replica: usize, what: &str, body: Value) -> Value {
        let (status, reply) = call(self.replica(replica), TOKEN, what, &body).await;
        assert_eq!(status, 200, "{what}: {reply}");
        reply
    }

    async fn status(&self, replica: usize, key: &str) -> u16 {
        self.count(replica, key, 0, 0).await.status
    }

    async fn until_limit(&self, replica: usize, limit: u64) {
        let has_it = async || self.usage(replica, "free-key").await["requests"]["limit"] == limit;
        until("the replica has the settings", has_it).await;
    }
}

on_backends! {
    [redis, postgres]
    async fn find_raise_shadow_and_unblock(backend) {
        let (gateway, _directory) = start(backend);
        let mut refusals = [0; 2];
        for replica in [0, 1].into_iter().cycle() {
            refusals[replica] += u64::from(gateway.status(replica, "free-key").await == 429);
            if refusals.iter().all(|&count| count > 1) {
                break;
            }
        }
        let top = gateway.admin(1, "GET /admin/top", Value::Null).await;
        assert_eq!(top[0], json!({"limit": "requests", "key": "number:1", "id": Key::from(1).id().to_string(), "refused": refusals[1], "share_used": 1.0}));

        let tomorrow = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(86_400));
        let raise = json!({"key": top[0]["key"], "quota": "500/minute", "until": tomorrow.to_string()});
        let raised = json!({"requests": {"overrides": [raise]}});
        assert_eq!(gateway.admin(0, "PUT /admin/settings", raised.clone()).await, json!({"warnings": []}));
        let (status, why) = call(gateway.replica(0), TOKEN, "PUT /admin/settings", &json!({"requests": {"mod": "off"}})).await;
        assert!(status == 400 && why.to_string().contains("unknown field"), "{why}");
        gateway.until_limit(1, 500).await;
        assert_eq!(gateway.admin(1, "GET /admin/settings", Value::Null).await, raised);
        assert_eq!([gateway.status(0, "free-key").await, gateway.status(1, "free-key").await], [200; 2]);

        // A day's quota, so that nothing refills however slow this test is.
        let lowered = |mode| json!({"requests": {"mode": mode, "overrides": [{"key": "number:1", "quota": "2/day"}]}});
        let warnings = gateway.admin(1, "PUT /admin/settings", lowered("shadow")).await;
        assert!(warnings["warnings"][0].as_str().unwrap().contains("fresh counter"));
        gateway.until_limit(0, 2).await;
        for replica in 0..4 {
            assert_eq!(gateway.status(replica, "free-key").await, 200);
        }
        gateway.admin(0, "PUT /admin/settings", lowered("enforce")).await;
        until("both enforce", async || gateway.status(1, "free-key").await == 429).await;
        error(&gateway.count(0, "free-key", 0, 0).await, 429, "rate_limited");

        let budget = gateway.used(0, "free-key", "budget").await;
        let done = gateway.admin(1, "POST /admin/unblock/1", Value::Null).await;
        assert_eq!((&done["requests"], &done["budget"]), (&json!("reset"), &json!("not refusing")));
        assert!(budget > 0 && gateway.used(0, "free-key", "budget").await == budget);
        until("the other replica sees the reset", async || gateway.status(0, "free-key").await == 200).await;
        assert_eq!(gateway.admin(1, "POST /admin/unblock/2", Value::Null).await["requests"], "nothing found");
    }

    async fn one_notice_is_sent_however_often_estimates_cross_the_mark(backend) {
        let (mut gateway, _directory) = start(backend);
        let notices = async |gateway: &Gateway| {
            let tops = [0, 1].map(|replica| gateway.admin(replica, "GET /admin/top", Value::Null));
            let tops = futures_util::future::join_all(tops).await;
            tops.iter().any(|top| top.to_string().contains("budget-notice"))
        };
        assert_eq!(gateway.count(0, "thrifty-key", 1, 150).await.status, 200);
        gateway.until_used("thrifty-key", "budget", 4).await;
        assert!(!notices(&gateway).await, "153 of 200 is under the mark");
        for (replica, used) in [(0, 8), (1, 12), (0, 16), (1, 20)] {
            assert_eq!(gateway.count(replica, "thrifty-key", 1, 170).await.status, 200);
            gateway.until_used("thrifty-key", "budget", used).await;
        }
        until("the flag is set", async || notices(&gateway).await).await;

        let mut lines = Vec::new();
        for replica in &mut gateway.replicas {
            replica.terminate();
            lines.extend(std::iter::repeat_with(|| replica.next_line()).take_while(|it| !it.is_empty()));
        }
        lines.retain(|line| line.starts_with("notice"));
        assert_eq!(lines, ["notice: number:3 has used 80% of its budget\n"]);
    }
}

#[tokio::test]
async fn a_spent_budget_is_reset_only_when_it_is_named() {
    let (gateway, _directory) = start(Backend::memory());
    let small = json!({"budget": {"overrides": [{"key": "number:3", "quota": "3/month"}]}});
    gateway.admin(0, "PUT /admin/settings", small).await;
    assert_eq!(
        [gateway.status(0, "thrifty-key").await, gateway.status(0, "thrifty-key").await],
        [200, 429]
    );
    let kept = gateway.admin(0, "POST /admin/unblock/3", Value::Null).await;
    assert!(kept["budget"].as_str().unwrap().contains("only by name"));
    assert_eq!(gateway.status(0, "thrifty-key").await, 429);
    assert_eq!(
        gateway.admin(0, "POST /admin/unblock/3?calendar=budget", Value::Null).await["budget"],
        "reset"
    );
    assert_eq!(gateway.status(0, "thrifty-key").await, 200);
}

#[tokio::test]
async fn the_admin_routes_need_the_token_and_without_one_are_not_there() {
    let (with_token, _directory) = start(Backend::memory());
    let (plain, blank) = (
        Gateway::start(Backend::memory()),
        Gateway::start(Backend { admin_token: Some(" "), ..Backend::memory() }),
    );
    for what in
        ["GET /admin/top", "GET /admin/settings", "PUT /admin/settings", "POST /admin/unblock/1"]
    {
        for token in ["", "free-key", "a-long-secre"] {
            assert_eq!(call(with_token.replica(0), token, what, &json!({})).await.0, 401);
        }
        for without in [&plain, &blank] {
            assert_eq!(call(without.replica(0), "", what, &json!({})).await.0, 404);
        }
    }
}
