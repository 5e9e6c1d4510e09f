//! The playground, run as a process.

use futures_util::{StreamExt, stream};
use tonic::Code;

use crate::sockets::grpc_check;
use crate::support::{ALGORITHMS, Cluster, Example, Port, Server, seconds, until};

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
