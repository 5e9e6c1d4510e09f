//! What the process does around the crate: log writers and recorders that block or panic, `fork`, and
//! being frozen between requests. Each test runs in a process of its own.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tower_quota::{Limiter, RedisBackend};

use crate::support::{PATIENCE, Server, limit, seconds, until};

/// Its value is the URL of a Redis, in a process that runs one test's inner part.
const INNER: &str = "TOWER_QUOTA_INNER_TEST";

fn inner(test: &str, url: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", &format!("host::{test}"), "--nocapture", "--test-threads=1"])
        .env(INNER, url);
    command
}

/// Runs `body` in a new process, with the URL of a Redis that is well.
fn in_own_process(test: &str, body: impl FnOnce(&str)) {
    if let Ok(url) = std::env::var(INNER) {
        return body(&url);
    }
    let output = inner(test, &Server::shared().url()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

fn block_on<F: Future>(future: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, future).await.expect("it hangs") })
}

fn lazy(url: &str) -> Limiter {
    Limiter::new(RedisBackend::builder(url).deadline(seconds(2.0)).connect_lazy().unwrap())
}

static MISBEHAVED: AtomicUsize = AtomicUsize::new(0);

/// A log writer, and a recorder of the metrics that no request records itself.
#[derive(Clone, Copy)]
struct Misbehaving(fn());

impl Misbehaving {
    fn misbehave(self) {
        MISBEHAVED.fetch_add(1, SeqCst);
        self.0();
    }
}

impl Write for Misbehaving {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.misbehave();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(feature = "metrics")]
mod recorder {
    use metrics::{
        Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
    };

    impl Recorder for super::Misbehaving {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
            Counter::noop()
        }

        fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
            assert_eq!(key.name(), "tower_quota_pending_settlements");
            self.misbehave();
            Gauge::noop()
        }

        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }
}

/// One backend fails and returns, while another is well.
fn survive_an_outage(url: &str) {
    block_on(async {
        let (mut failing, daily) = (Server::stopped(""), limit("1000/366d fixed-window"));
        let (well, unwell) = (lazy(url), lazy(&failing.url()));
        unwell.charge(&daily, 0, 7).await;
        until("it is reported", async || {
            unwell.health().is_degraded() && MISBEHAVED.load(SeqCst) > 0
        })
        .await;
        until("the other answers", async || !well.peek(&daily, 0).await.is_fallback()).await;
        failing.restart();
        until("the outage ends", async || {
            unwell.flush().await.is_ok() && !unwell.health().is_degraded()
        })
        .await;
        assert_eq!(unwell.usage(&daily, 0).await.unwrap().used(), 7);
    });
}

fn block() {
    std::thread::sleep(10 * PATIENCE);
}

fn log_to(writer: Misbehaving) {
    tracing_subscriber::fmt().with_writer(move || writer).init();
}

#[test]
fn a_log_writer_that_blocks_stops_no_backend() {
    in_own_process("a_log_writer_that_blocks_stops_no_backend", |url| {
        log_to(Misbehaving(block));
        survive_an_outage(url);
    });
}

#[test]
fn a_log_writer_that_panics_stops_no_backend() {
    in_own_process("a_log_writer_that_panics_stops_no_backend", |url| {
        log_to(Misbehaving(|| panic!("the pipe is closed")));
        survive_an_outage(url);
        block_on(until("it logs again", async || MISBEHAVED.load(SeqCst) > 1));
    });
}

#[cfg(feature = "metrics")]
#[test]
fn a_recorder_that_blocks_stops_no_backend() {
    in_own_process("a_recorder_that_blocks_stops_no_backend", |url| {
        metrics::set_global_recorder(Misbehaving(block)).ok().unwrap();
        survive_an_outage(url);
    });
}

#[cfg(feature = "metrics")]
#[test]
fn a_recorder_that_panics_stops_no_backend() {
    in_own_process("a_recorder_that_panics_stops_no_backend", |url| {
        metrics::set_global_recorder(Misbehaving(|| panic!("it is broken"))).ok().unwrap();
        survive_an_outage(url);
    });
}

#[test]
fn after_a_fork_a_new_backend_works_and_an_older_one_fails_over() {
    in_own_process("after_a_fork_a_new_backend_works_and_an_older_one_fails_over", |url| {
        let (older, daily) = (lazy(url), limit("1000/day"));
        let counts = async |limiter: &Limiter| {
            until("it counts", async || !limiter.peek(&daily, 0).await.is_fallback()).await
        };
        block_on(counts(&older));
        // Another thread that is caught inside a lock would leave it held in the child.
        std::thread::sleep(seconds(0.5));
        let (mut report, reporting) = io::pipe().unwrap();
        if let fork::Fork::Child = fork::fork().unwrap() {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                block_on(async {
                    counts(&lazy(url)).await;
                    assert!(
                        older.check(&daily, 0).await.is_fallback() && older.flush().await.is_err()
                    );
                    write!(&reporting, "{}", older.health().last_error().unwrap()).unwrap();
                });
            }));
            std::process::exit(0);
        }
        drop(reporting);
        assert!(io::read_to_string(&mut report).unwrap().contains("made before a fork"));
        block_on(counts(&older));
    });
}

#[test]
fn a_process_that_is_frozen_after_each_flush_loses_nothing_and_finds_its_way_back() {
    const TEST: &str =
        "a_process_that_is_frozen_after_each_flush_loses_nothing_and_finds_its_way_back";
    let daily = limit("1000/366d fixed-window");
    if let Ok(url) = std::env::var(INNER) {
        let limiter = lazy(&url);
        for _request in io::stdin().lines() {
            let outcome = block_on(limiter.charge(&daily, 0, 1));
            drop(block_on(limiter.flush()));
            println!(
                "\nanswered by the {}",
                if outcome.is_fallback() { "policy" } else { "backend" }
            );
        }
        return;
    }
    let mut redis = Server::stopped("");
    let mut child =
        inner(TEST, &redis.url()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut requests, id) = (child.stdin.take().unwrap(), child.id().to_string());
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut answers = lines.filter(|line| line.starts_with("answered"));
    let signal =
        |name| assert!(Command::new("kill").args([name, &*id]).status().unwrap().success());
    let mut is_answered_by_redis = || {
        signal("-CONT");
        writeln!(requests, "request").unwrap();
        let answer = answers.next().unwrap();
        signal("-STOP");
        answer.ends_with("backend")
    };
    assert_eq!([(); 3].map(|()| is_answered_by_redis()), [false; 3]);
    redis.restart();
    let after = [(); 4].map(|()| is_answered_by_redis());
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(after[3], "{after:?}");
    assert_eq!(block_on(async { lazy(&redis.url()).usage(&daily, 0).await }).unwrap().used(), 7);
}
