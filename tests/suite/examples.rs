//! The playground and the SaaS example, run as processes.

use futures_util::{StreamExt, future::join_all, stream};
use http::Request;
use tonic::Code;

use crate::sockets::grpc_check;
use crate::support::{ALGORITHMS, Cluster, Example, Port, Reply, Server, seconds, send, until};

async fn statuses(example: &Example, paths: &[&str], headers: &[(&str, &str)]) -> Vec<u16> {
    stream::iter(paths).then(async |path| example.get(path, headers).await.status).collect().await
}

#[tokio::test]
async fn the_playground_prints_a_curl_line_that_soon_gets_a_429() {
    let mut playground = Example::playground("");
    assert!(playground.next_line().ends_with(&format!("curl -i http://{}/\n", playground.address)));
    let paths = ["/", "/status/404", "/status/x", "/any/thing", "/", "/", "/healthz"];
    assert_eq!(statuses(&playground, &paths, &[]).await, [200, 404, 400, 200, 200, 429, 200]);
    assert_eq!(grpc_check(&playground.address, "", "").await, Code::ResourceExhausted);
}

#[tokio::test]
async fn the_playgrounds_retry_after_is_true() {
    let playground = Example::playground("--quota 1/2s");
    let mut wait = String::new();
    until("a denial", async || {
        wait = playground.get("/", &[]).await.header("retry-after");
        !wait.is_empty()
    })
    .await;
    tokio::time::sleep(seconds(wait.parse().unwrap())).await;
    assert_eq!(playground.get("/", &[]).await.body, "ok");
}

#[tokio::test]
async fn three_playgrounds_on_one_redis_admit_exactly_one_quota() {
    let server = Server::start();
    for algorithm in ALGORITHMS {
        let flags = format!(
            "--quota 100/366d --algorithm {algorithm} --on-failure reject --redis {}",
            server.url()
        );
        let playgrounds = [(); 3].map(|()| Example::playground(&flags));
        let requests =
            stream::iter(0..600).map(async |n| playgrounds[n % 3].get("/", &[]).await.status);
        let statuses: Vec<_> = requests.buffer_unordered(24).collect().await;
        let count = |code| statuses.iter().filter(|&&status| status == code).count();
        assert_eq!([count(200), count(429)], [100, 500], "{algorithm}");
    }
}

#[tokio::test]
async fn the_playgrounds_flags_do_what_they_say() {
    let (closed, node) = (Port::free(), Cluster::shared().nodes[0].url());
    let numbers = [("n", "3"), ("cf-connecting-ip", "203.0.113.7")];
    for (flags, expected) in [
        ("--quota 9/h --quota 2/day --key global", [200, 500, 429]),
        ("--quota 1/h --key Header:N --max-keys 5", [200, 429, 429]),
        (
            "--quota 1/h --trust-proxy 127.0.0.0/8 --forwarded-header CF-Connecting-IP",
            [200, 429, 429],
        ),
        ("--quota 7/h --cost-header n", [200, 500, 429]),
        ("--quota 3/h --settle-header n", [200, 429, 429]),
        ("--quota 1/h --count failures", [200, 500, 429]),
        ("--quota 2/h --count successes", [200, 500, 200]),
        ("--quota 0/h --shadow", [200, 500, 200]),
        (&format!("--quota 1/h --redis {}", closed.url()), [200, 429, 429]),
        (&format!("--quota 1/h --redis {} --on-failure allow", closed.url()), [200, 500, 200]),
        (&format!("--quota 1/h --redis {} --on-failure reject", closed.url()), [503; 3]),
    ] {
        let playground = Example::playground(flags);
        assert_eq!(
            statuses(&playground, &["/", "/status/500", "/"], &numbers).await,
            expected,
            "{flags}"
        );
    }

    let playground = Example::playground("--quota 0/h --quota 1/h --headers draft12 --lockout 2H");
    assert_eq!(
        playground.get("/", &[]).await.header("ratelimit-policy"),
        r#""q0";q=0;w=3600, "q1";q=1;w=3600"#
    );
    let playground = Example::playground("--quota 1/h --lockout 2H");
    playground.get("/", &[]).await;
    assert_eq!(playground.get("/", &[]).await.header("retry-after"), "7200");
    let playground = Example::playground(&format!(
        "--on-failure reject --redis-cluster {node} --redis-cluster {node}"
    ));
    until("the cluster counts", async || playground.get("/", &[]).await.status == 429).await;
}

#[test]
fn the_playground_refuses_bad_flags_by_name() {
    for (flags, advice) in [
        (&["--quota", "1,000/hour"][..], "1000/hour"),
        (&["--quota", "1/h burst 5", "--algorithm", "sliding-log"], "only a token bucket"),
        (&["--algorithm", "leaky"], "token-bucket"),
        (&["--key", "cookie"], "header:x-api-key"),
        (&["--trust-proxy", "10.0.0.0/99"], "10.0.0.0/8"),
        (&["--redis", "localhost"], "redis://"),
        (&["--postgres", "mysql://db.invalid"], "postgres://"),
        (&["--lockout", "soon"], "2s"),
        (&["--lockout", "30500568904943w7h15s1000ms"], "2s"),
    ] {
        let output = Example::command("playground").args(flags).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.contains(flags[1]) && message.contains(advice),
            "{message}"
        );
    }
}

/// Two replicas, which requests reach in turn as if through a load balancer.
struct Saas {
    replicas: [Example; 2],
    grpc: [String; 2],
    turn: std::cell::Cell<usize>,
    _redis: Server,
}

impl Saas {
    fn start() -> Self {
        let redis = Server::start();
        let settings = [
            ("REDIS_URL", &*redis.url()),
            ("HTTP_ADDR", "127.0.0.1:0"),
            ("GRPC_ADDR", "127.0.0.1:0"),
        ];
        let mut replicas =
            [(); 2].map(|()| Example::start(Example::command("saas").envs(settings)));
        let grpc = replicas.each_mut().map(Example::next_address);
        Self { replicas, grpc, turn: 0.into(), _redis: redis }
    }

    async fn send(&self, path: &str, key: &str, client: &str, body: &str) -> Reply {
        let request = if body.is_empty() { Request::get(path) } else { Request::post(path) };
        let request = request
            .header("authorization", format!("Bearer {key}"))
            .header("x-forwarded-for", client);
        let replica = &self.replicas[self.turn.replace(self.turn.get() + 1) % 2];
        send(
            &replica.address,
            request.header("content-type", "application/json").body(body.into()).unwrap(),
        )
        .await
    }

    /// How many reports the account gets before its hourly allowance ends, up to 25.
    async fn reports(&self, key: &str, client: &str) -> usize {
        let mut admitted = 0;
        until("the reports end", async || {
            let reply = self.send("/reports", key, client, "").await;
            assert!([200, 429].contains(&reply.status), "{}: {}", reply.status, reply.body);
            admitted += usize::from(reply.status == 200);
            admitted == 25 || reply.body.contains("hourly")
        })
        .await;
        admitted
    }

    async fn login(&self, account: &str, password: &str, client: &str) -> Reply {
        let body = serde_json::json!({ "account": account, "password": password });
        self.send("/login", "", client, &body.to_string()).await
    }
}

#[tokio::test]
async fn the_saas_sells_plans_across_replicas_and_protocols() {
    let mut saas = Saas::start();
    let keys = ["free-key", "lapsed-key", "boosted-key", "pro-key", "enterprise-key"];
    let clients = ["203.0.113.1", "203.0.113.2", "203.0.113.3", "203.0.113.4", "203.0.113.5"];
    let reports =
        join_all(keys.iter().zip(clients).map(|(key, client)| saas.reports(key, client))).await;
    assert_eq!(reports, [20, 20, 25, 25, 25]);

    for grpc in &saas.grpc {
        assert_eq!(grpc_check(grpc, "", "Bearer free-key").await, Code::ResourceExhausted);
        until("gRPC serves a paid plan", async || {
            grpc_check(grpc, "", "Bearer pro-key").await == Code::Ok
        })
        .await;
    }
    assert_eq!(saas.send("/healthz", "free-key", clients[0], "").await.status, 200);
    assert_eq!(saas.reports("free-key", "10.20.0.9").await, 25);

    let burst =
        join_all((0..60).map(|_| saas.send("/reports", "enterprise-key", clients[4], ""))).await;
    assert!(burst.iter().any(|reply| reply.body.contains(r#"["burst"]"#)));
    assert!(saas.replicas[0].next_line().starts_with("reports would have denied "));
}

#[tokio::test]
async fn the_saas_locks_out_failed_logins_by_account_and_by_address() {
    let saas = Saas::start();
    for _ in 0..15 {
        assert_eq!(saas.login("ada", "correct horse", "203.0.113.1").await.status, 200);
    }
    let guess = async |n: usize| {
        saas.login(["ada", " ADA"][n % 2], "wrong", &format!("198.51.100.{n}")).await.status
    };
    let guesses = join_all((0..20).map(guess)).await;
    assert_eq!([401, 429].map(|code| guesses.iter().filter(|&&it| it == code).count()), [5, 15]);
    let locked_out = saas.login("ada", "correct horse", "203.0.113.1").await;
    assert!((870..=900).contains(&locked_out.header("retry-after").parse().unwrap()));

    for n in 0..11 {
        let reply = saas.login(&format!("user{n}"), "wrong", "203.0.113.2").await;
        assert_eq!(
            (reply.status, reply.body.contains("logins-by-address")),
            (if n < 10 { 401 } else { 429 }, n == 10)
        );
    }
}

#[tokio::test]
async fn the_saas_settles_the_true_token_count_when_a_stream_ends() {
    let saas = Saas::start();
    let complete = async |words| {
        saas.send("/complete", "pro-key", "203.0.113.1", &"word ".repeat(words)).await
    };
    // The estimates alone would have ended the day's 2,500 after two of these.
    for _ in 0..5 {
        assert_eq!(complete(3).await.body, "word\n".repeat(3));
    }
    assert_eq!(complete(3_000).await.status, 200);
    until("the debt shows", async || complete(1).await.body.contains("tokens")).await;
}
