//! What prefetching costs and says. `conformance::prefetch` has its totals on every backend.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, OnFailure, RedisBackend};
use tower_quota::{PostgresBackend, Verdict};

use crate::support::{Example, Logs, Port, Postgres, Relay, Server};
use crate::support::{limit, patient, patient_on, postgres_url, until};

const LIFETIME: Duration = Duration::from_millis(100);

fn on_faulty_backend() -> (Limiter, FaultyBackend, ManualClock) {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    (Limiter::new(backend.clone()), backend, clock)
}

async fn admitted(limiter: &Limiter, limit: &Limit, requests: usize) -> u64 {
    let decisions = limiter.check_each(vec![Charge::new(limit, "ada"); requests]).await;
    decisions.iter().filter(|decision| decision.is_admitted()).count() as u64
}

#[tokio::test]
async fn a_bucket_holds_back_a_lifetime_of_refill_and_at_most_a_tenth() {
    for (text, millis, usable) in [
        ("1000/s", 100, 900),
        ("1000/s", 20, 980),
        ("1000/s", 5_000, 900),
        ("1000/hour", 100, 999),
        ("1000/s burst 100", 100, 90),
        ("10000/s burst 500", 100, 500),
        ("99/s", 100, 99),
        ("1000/s", 0, 1_000),
        ("1000/s fixed-window", 100, 1_000),
    ] {
        let (limiter, ..) = on_faulty_backend();
        let limit = limit(text).prefetch(Duration::from_millis(millis));
        let ask = |cost| limiter.peek_all([Charge::new(&limit, "ada").cost(cost)]);
        assert_eq!(ask(usable + 1).await.verdict(), Verdict::Never, "{text}");
        assert_eq!(admitted(&limiter, &limit, 1_001).await, usable, "{text}, {millis} ms");
    }
}

#[tokio::test]
async fn a_denial_under_a_held_back_burst_gives_the_true_wait() {
    let (limiter, _, clock) = on_faulty_backend();
    let limit = limit("100/s").prefetch(LIFETIME);
    admitted(&limiter, &limit, 90).await;
    // The second is the denial cache's.
    for _ in 0..2 {
        let denied = limiter.check(&limit, "ada").await;
        assert_eq!((denied.remaining(), denied.retry_after()), (Some(0), Some(LIFETIME / 10)));
        assert_eq!(denied.outcomes()[0].quota(), limit.quota());
    }
    clock.advance(LIFETIME / 10);
    assert!(limiter.check(&limit, "ada").await.is_admitted());
}

#[tokio::test]
async fn a_quiet_key_takes_no_lot() {
    let (limiter, _, clock) = on_faulty_backend();
    let limit = limit("1000/month").prefetch(LIFETIME);
    for requests in 1..50 {
        assert!(limiter.check(&limit, "ada").await.is_admitted());
        assert_eq!(limiter.usage(&limit, "ada").await.unwrap().used(), requests);
        clock.advance(LIFETIME / 4);
    }
}

#[tokio::test]
async fn a_cost_that_lacks_only_this_replicas_lot_fits_when_it_is_asked_again() {
    let (limiter, ..) = on_faulty_backend();
    let limit = limit("1000/month").prefetch(LIFETIME);
    admitted(&limiter, &limit, 10).await;
    let the_rest = || limiter.check_all([Charge::new(&limit, "ada").cost(990)]);
    assert!(!the_rest().await.is_admitted());
    assert!(the_rest().await.is_admitted());
}

#[tokio::test]
async fn in_an_outage_a_lot_serves_until_it_dies_and_then_the_policy_decides() {
    let (limiter, backend, clock) = on_faulty_backend();
    let limit = limit("1000/month").prefetch(LIFETIME).on_failure(OnFailure::reject());
    admitted(&limiter, &limit, 10).await;
    backend.fail();
    assert!(limiter.check(&limit, "ada").await.is_admitted());
    clock.advance(LIFETIME);
    assert_eq!(limiter.check(&limit, "ada").await.verdict(), Verdict::Unavailable);
}

#[tokio::test]
async fn the_fallback_carries_over_from_the_latest_lot() {
    let (limiter, backend, _) = on_faulty_backend();
    let policy = OnFailure::local().carry_over();
    let limit = limit("1000/day fixed-window").prefetch(LIFETIME).on_failure(policy);
    admitted(&limiter, &limit, 600).await;
    backend.fail();
    assert_eq!(admitted(&limiter, &limit, 600).await, 400);
}

#[tokio::test]
async fn a_limit_that_cannot_prefetch_works_as_before_and_says_so_once() {
    for (limit, cause) in [
        (limit("200/day sliding-log"), "choose sliding-window"),
        (limit("200 in flight"), "units in flight"),
        (limit("200/day").lockout(LIFETIME), "a lockout"),
        (limit("50/day"), "at least 100 units"),
    ] {
        let (logs, (limiter, ..)) = (Logs::capture(), on_faulty_backend());
        let (limit, mut kept) = (limit.prefetch(LIFETIME), Vec::new());
        for _ in 0..30 {
            kept.push(limiter.reserve([Charge::new(&limit, "ada")]).await.unwrap());
        }
        assert_eq!(limiter.usage(&limit, "ada").await.unwrap().used(), 30);
        assert_eq!((logs.lines_with("not prefetched"), logs.lines_with(cause)), (1, 1), "{cause}");
    }
}

#[tokio::test]
async fn with_the_default_settings_a_far_redis_is_asked_for_few_of_a_busy_keys_requests() {
    let server = Server::start();
    let relay = Relay::start(Port::free(), server.port.number);
    relay.set_round_trip(Duration::from_millis(20));
    let limiter = Limiter::new(RedisBackend::connect(relay.port.url()).await.unwrap());
    let limit = limit("1000000/month").prefetch(Duration::from_secs(60));
    until("a thousand requests in a row make hardly a call", async || {
        let before = server.calls("evalsha");
        for _ in 0..1_000 {
            assert!(limiter.check(&limit, "ada").await.is_admitted());
        }
        server.calls("evalsha") - before < 10
    })
    .await;
    assert!(server.calls("evalsha") > 0);
}

/// Lots die and are renewed by the real clock here, while one replica does not prefetch.
#[tokio::test]
async fn far_replicas_on_the_servers_own_clock_get_one_quota_and_leave_no_lot_charged() {
    let ports = [&Server::shared().port, &Postgres::shared().port];
    let [redis, postgres] = ports.map(|port| Relay::start(Port::free(), port.number));
    [&redis, &postgres].iter().for_each(|it| it.set_round_trip(Duration::from_millis(4)));
    let on_redis = || patient(RedisBackend::builder(redis.port.url()).prefix("far-lots"));
    let on_postgres =
        || patient_on(PostgresBackend::builder(postgres_url(&postgres.port)).prefix("far-lots"));
    for replicas in [
        join_all([(); 3].map(|()| on_redis())).await,
        join_all([(); 3].map(|()| on_postgres())).await,
    ] {
        let plain = limit("3000/day fixed-window");
        let prefetching = plain.clone().prefetch(LIFETIME);
        let caller = async |number: usize| {
            let (limit, mut admitted) = (if number % 3 == 2 { &plain } else { &prefetching }, 0);
            while replicas[number % 3].check(limit, "ada").await.is_admitted() {
                admitted += 1;
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            admitted
        };
        let admitted: u64 = join_all((0..30).map(caller)).await.into_iter().sum();
        assert!(admitted <= 3_000, "{admitted}");
        until("every lot has gone back", async || {
            replicas[0].usage(&plain, "ada").await.unwrap().used() == admitted
        })
        .await;
    }
}

#[tokio::test]
async fn the_playground_prefetches_and_gives_its_lots_back_as_it_stops() {
    let server = Server::start();
    let flags =
        format!("--redis {} --quota 1000/month --key global --on-failure reject", server.url());
    let mut prefetching = Example::playground(&format!("{flags} --prefetch 1m"));
    let (plain, mut requests) = (Example::playground(&flags), 0);
    let used = async || {
        let reply = plain.get("/", &[]).await;
        reply.header("x-ratelimit-remaining").parse().map(|left: u64| 1_000 - left).unwrap()
    };
    until("it has paid ahead", async || {
        assert_eq!(prefetching.get("/", &[]).await.header("x-ratelimit-limit"), "1000");
        requests += 2;
        used().await > requests
    })
    .await;
    prefetching.terminate();
    assert!(prefetching.wait().success());
    assert_eq!(used().await, requests + 1);
}
