//! The gateway example, end to end: two replicas on Redis and on Postgres, and one with no server.

/// Runs each test with no server, on Redis and on Postgres, or on the backends that are listed.
macro_rules! on_backends {
    ($(async fn $test:ident($backend:ident) $body:block)*) => {
        on_backends!([memory, redis, postgres] $(async fn $test($backend) $body)*);
    };
    ($backends:tt $(async fn $test:ident($backend:ident) $body:block)*) => {$(
        async fn $test($backend: Backend) $body
        on_backends!(@each $test $backends);
    )*};
    (@each $test:ident [$($kind:ident),*]) => {
        mod $test {$(
            #[tokio::test]
            async fn $kind() {
                super::$test(super::Backend::$kind()).await;
            }
        )*}
    };
}

mod endings;
mod limits;
mod model;
mod recipes;
mod runbook;

use std::process::Command;

use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};

use crate::support::{Example, Postgres, Reply, Server, send, until};

/// The tokens in "count to 5".
const PROMPT: u64 = 3;

/// Somewhere to count that no other test uses.
struct Backend {
    flags: Vec<String>,
    admin_token: Option<&'static str>,
    _redis: Option<Server>,
}

impl Backend {
    fn memory() -> Self {
        Self { flags: Vec::new(), admin_token: None, _redis: None }
    }

    fn redis() -> Self {
        let server = Server::start();
        let backend = Self::at("--redis", server.url());
        Self { _redis: Some(server), ..backend }
    }

    fn postgres() -> Self {
        let (server, database) = (Postgres::shared(), format!("gateway_{}", fastrand::u64(..)));
        server.run(&format!("CREATE DATABASE {database}"));
        Self::at("--postgres", format!("{}?dbname={database}", server.url()))
    }

    /// With a deadline so long that a busy machine is never taken for an outage.
    fn at(flag: &str, url: String) -> Self {
        let flags = [flag, &url, "--replicas", "2", "--deadline", "30s"];
        Self { flags: flags.map(String::from).into(), admin_token: None, _redis: None }
    }

    fn command(&self) -> Command {
        let mut command = Example::command("gateway");
        command.args(["--listen", "127.0.0.1:0"]).args(&self.flags);
        command
            .env_remove("ADMIN_TOKEN")
            .envs(self.admin_token.map(|token| ("ADMIN_TOKEN", token)));
        command
    }
}

/// The first replica runs the model, and the second calls it. With no server there is only the first.
struct Gateway {
    replicas: Vec<Example>,
    _backend: Backend,
}

impl Gateway {
    fn start(backend: Backend) -> Self {
        Self::with(backend, &[], &[])
    }

    fn with(backend: Backend, flags: &[&str], mock_flags: &[&str]) -> Self {
        let mut replicas = vec![Example::start(backend.command().args(flags).args(mock_flags))];
        if !backend.flags.is_empty() {
            let model = format!("http://{}", replicas[0].next_address());
            replicas.push(Example::start(backend.command().args(flags).args(["--model", &model])));
        }
        Self { replicas, _backend: backend }
    }

    /// Numbers take the replicas in turn.
    fn replica(&self, number: usize) -> &Example {
        &self.replicas[number % self.replicas.len()]
    }

    fn request(&self, replica: usize, key: &str, body: &Value) -> Request<String> {
        Request::post(format!("http://{}/v1/completions", self.replica(replica).address))
            .header("authorization", format!("Bearer {key}"))
            .header("content-type", "application/json")
            .body(body.to_string())
            .unwrap()
    }

    async fn post(&self, replica: usize, key: &str, body: &Value) -> Reply {
        send(&self.replica(replica).address, self.request(replica, key, body)).await
    }

    /// The whole answer, which costs `PROMPT + to` after an estimate of `PROMPT + max_tokens`.
    async fn count(&self, replica: usize, key: &str, to: u64, max_tokens: u64) -> Reply {
        self.post(replica, key, &prompt(to, max_tokens)).await
    }

    /// An answer that has begun, and goes on for a tenth of a second for each token.
    async fn stream(&self, replica: usize, key: &str, to: u64) -> Stream {
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = client.request(self.request(replica, key, &prompt(to, to))).await.unwrap();
        assert_eq!(response.status(), 200);
        Stream { body: response.into_body(), tokens: 0 }
    }

    async fn usage_reply(&self, replica: usize, key: &str) -> Reply {
        self.replica(replica).get("/v1/usage", &[("authorization", &format!("Bearer {key}"))]).await
    }

    async fn usage(&self, replica: usize, key: &str) -> Value {
        let reply = self.usage_reply(replica, key).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        serde_json::from_str(&reply.body).unwrap()
    }

    async fn used(&self, replica: usize, key: &str, limit: &str) -> u64 {
        self.usage(replica, key).await[limit]["used"].as_u64().unwrap()
    }

    /// A settlement or a release reaches the backend just after its response has ended.
    async fn until_used(&self, key: &str, limit: &str, expected: u64) {
        let what = format!("{key} has used {expected} of {limit}");
        until(&what, async || self.used(0, key, limit).await == expected).await;
    }
}

fn prompt(to: u64, max_tokens: u64) -> Value {
    json!({ "prompt": format!("count to {to}"), "max_tokens": max_tokens })
}

/// Dropping it is a client that leaves.
struct Stream {
    body: Incoming,
    tokens: u64,
}

impl Stream {
    /// Reads until it has this many tokens or the stream ends, and returns how many it has.
    async fn read(&mut self, at_least: u64) -> u64 {
        while self.tokens < at_least
            && let Some(Ok(frame)) = self.body.frame().await
        {
            let data = frame.into_data().unwrap();
            self.tokens += data.iter().filter(|&&byte| byte == b'\n').count() as u64;
        }
        self.tokens
    }
}

/// Checks that the reply is the gateway's own error, and returns its message.
#[track_caller]
fn error(reply: &Reply, status: u16, code: &str) -> String {
    assert_eq!(reply.status, status, "{reply:?}");
    assert_eq!(reply.header("content-type"), "application/json", "{reply:?}");
    let body: Value = serde_json::from_str(&reply.body).unwrap();
    assert_eq!(body["error"]["code"], code, "{reply:?}");
    body["error"]["message"].as_str().unwrap().to_owned()
}

#[track_caller]
fn number(reply: &Reply, header: &str) -> u64 {
    reply.header(header).parse().unwrap_or_else(|_| panic!("no {header} in {reply:?}"))
}
