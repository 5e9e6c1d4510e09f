//! Waiting: its caps, its observers, real time and several replicas.

mod edges;
mod histories;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_quota::test_util::FaultyBackend;
use tower_quota::{Charge, Limiter, ManualClock, MemoryBackend, OnFailure};

use crate::support::{Example, PATIENCE, Server, limit, seconds, until};

#[test]
fn waiters_are_capped_for_each_key_and_in_all() {
    let clock = ManualClock::new();
    let limiter =
        Limiter::builder(MemoryBackend::new().clock(clock.clone())).max_waiting(2, 3).build();
    let limit = limit("1/s");
    let mut asleep = Vec::new();
    let mut ask = |key| {
        let mut waiter = Box::pin(limiter.acquire([Charge::new(&limit, key)], Duration::MAX));
        let result = (&mut waiter).now_or_never();
        asleep.push(waiter);
        result.map(|result| result.map(drop).map_err(|denial| denial.retry_after().unwrap()))
    };
    assert_eq!([1; 4].map(&mut ask), [Some(Ok(())), None, None, Some(Err(seconds(3.0)))]);
    assert_eq!([2; 3].map(&mut ask), [Some(Ok(())), None, Some(Err(seconds(2.0)))]);
    assert_eq!([3; 2].map(&mut ask), [Some(Ok(())), Some(Err(seconds(1.0)))]);
    assert_eq!(limiter.health().waiters(), 3);
    drop(asleep);
    assert_eq!(limiter.health().waiters(), 0);
}

#[test]
fn a_hook_hears_of_each_waiter_once() {
    let (clock, heard) = (ManualClock::new(), Arc::new(Mutex::new(Vec::new())));
    let record = heard.clone();
    let limiter = Limiter::builder(MemoryBackend::new().clock(clock.clone()))
        .on_decision(move |it| record.lock().unwrap().push((it.is_admitted(), it.waited())))
        .build();
    let limit = limit("1/s");
    let mut all = join_all((0..4).map(|_| limiter.acquire([Charge::new(&limit, 1)], seconds(2.0))));
    while (&mut all).now_or_never().is_none() {
        clock.advance(seconds(0.5));
    }
    let expected = [(true, 0.0), (false, 0.0), (true, 1.0), (true, 2.0)];
    assert_eq!(
        *heard.lock().unwrap(),
        expected.map(|(admitted, waited)| (admitted, seconds(waited)))
    );
}

#[test]
fn in_an_outage_a_request_waits_for_the_local_share_or_is_rejected_at_once() {
    let clock = ManualClock::new();
    let backend = FaultyBackend::new(MemoryBackend::new().clock(clock.clone()));
    backend.fail();
    let limiter = Limiter::builder(backend).on_failure(OnFailure::local().replicas(2)).build();
    let acquire = |limit| Box::pin(limiter.acquire([Charge::new(&limit, 1)], seconds(60.0)));

    let strict = limit("2/s").on_failure(OnFailure::reject());
    assert!(acquire(strict).now_or_never().unwrap().unwrap_err().is_unavailable());
    assert!(acquire(limit("2/s")).now_or_never().unwrap().is_ok());
    let mut waiter = acquire(limit("2/s"));
    for is_admitted in [false, false, true] {
        assert_eq!((&mut waiter).now_or_never().map(|it| it.is_ok()), is_admitted.then_some(true));
        clock.advance(seconds(0.5));
    }
}

#[test]
fn in_an_outage_a_waiter_sleeps_on_an_earlier_denial_of_another_cost() {
    let backend = FaultyBackend::new(MemoryBackend::new().clock(ManualClock::new()));
    let (limiter, log) = (Limiter::new(backend.clone()), limit("5/m sliding-log"));
    drop(limiter.check_each(vec![Charge::new(&log, 1); 6]).now_or_never());
    backend.fail();
    let acquire =
        |cost| limiter.acquire([Charge::new(&log, 1).cost(cost)], seconds(90.0)).now_or_never();
    assert!(acquire(3).is_none());
    assert_eq!(acquire(6).unwrap().unwrap_err().retry_after(), None);
}

#[cfg(feature = "metrics")]
#[test]
fn metrics_show_waiters_and_waits() {
    use std::collections::HashMap;

    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let (recorder, clock) = (DebuggingRecorder::new(), ManualClock::new());
    // Each snapshot empties the recorder.
    let read = || {
        let all = recorder.snapshotter().snapshot().into_vec().into_iter();
        HashMap::<_, _>::from_iter(all.map(|(key, .., value)| (key.key().name().to_owned(), value)))
    };
    metrics::with_local_recorder(&recorder, || {
        let (limiter, limit) =
            (Limiter::new(MemoryBackend::new().clock(clock.clone())), limit("1/s"));
        let mut both =
            join_all([0; 2].map(|_| limiter.acquire([Charge::new(&limit, 1)], seconds(9.0))));
        assert!((&mut both).now_or_never().is_none());
        let values = read();
        // The gauge is the whole process's, so other tests may add to it.
        assert!(matches!(values["tower_quota_waiters"], DebugValue::Gauge(it) if *it >= 1.0));
        assert_eq!(values.get("tower_quota_wait_seconds"), None, "the first has not waited");
        clock.advance(seconds(1.0));
        assert!(both.now_or_never().is_some());
    });
    assert_eq!(read()["tower_quota_wait_seconds"], DebugValue::Histogram(vec![1.0.into()]));
}

#[tokio::test]
async fn two_replicas_share_a_rate_each_in_its_own_order_with_few_calls() {
    let (server, limit) = (Server::start(), limit("50/s burst 1"));
    let connect =
        async || Limiter::new(server.backend().deadline(PATIENCE).connect().await.unwrap());
    let replicas = [connect().await, connect().await];
    let turns = [AtomicUsize::new(0), AtomicUsize::new(0)];
    // The key is paused until all have queued. Before there is a queue, any first question may find the room.
    replicas[0].pause(&limit, 1, PATIENCE).await.unwrap();
    server.run("CONFIG RESETSTAT");

    let begin = async {
        until("all wait", async || replicas.iter().all(|it| it.health().waiters() == 100)).await;
        let started = Instant::now();
        for replica in &replicas {
            replica.reset(&limit, 1).await.unwrap();
        }
        started
    };
    let call = async |number: usize| {
        replicas[number % 2].acquire([Charge::new(&limit, 1)], 2 * PATIENCE).await.unwrap();
        assert_eq!(turns[number % 2].fetch_add(1, SeqCst), number / 2, "out of order");
    };
    let (_, started) = tokio::join!(join_all((0..200).map(call)), begin);
    // Each reset frees one unit.
    assert!(started.elapsed() >= seconds(198.0 / 50.0));
    assert!(server.calls("evalsha") <= 5 * 200, "{}", server.calls("evalsha"));
}

#[tokio::test]
async fn paced_calls_in_a_buffer_end_though_each_result_makes_another_call() {
    use futures_util::{StreamExt, stream};

    let (limiter, limit) = (Limiter::new(MemoryBackend::new()), limit("200/s burst 1"));
    let call =
        async |()| limiter.acquire([Charge::new(&limit, 1)], 2 * PATIENCE).await.map(drop).unwrap();
    let calls = stream::iter([(); 8]).map(call).buffered(3).then(call);
    assert_eq!(tokio::time::timeout(PATIENCE, calls.count()).await, Ok(8));
}

#[tokio::test]
async fn a_release_wakes_the_waiters_of_every_limiter_on_a_backend() {
    let backend = Server::shared().backend().prefix("two-limiters").clock(ManualClock::new());
    let backend = backend.deadline(PATIENCE).connect().await.unwrap();
    let (one, other, slots) =
        (Limiter::new(backend.clone()), Limiter::new(backend), limit("1 in flight"));
    let held = one.hold(&slots, 1).await.unwrap();
    let release = async {
        until("it waits", async || other.health().waiters() == 1).await;
        drop(held);
    };
    // The clock stands still, so no poll can find the slot.
    let waiter = tokio::time::timeout(PATIENCE, other.acquire([Charge::new(&slots, 1)], PATIENCE));
    assert!(tokio::join!(waiter, release).0.unwrap().is_ok());
}

#[tokio::test]
async fn a_pause_holds_on_every_replica() {
    let (server, clock, limit) = (Server::start(), ManualClock::new(), limit("100/s"));
    let connect = async || {
        Limiter::new(
            server.backend().clock(clock.clone()).deadline(PATIENCE).connect().await.unwrap(),
        )
    };
    let replicas = [connect().await, connect().await];
    for (replica, pause) in [(0, 2.0), (1, 30.0), (0, 2.0)] {
        replicas[replica].pause(&limit, 1, seconds(pause)).await.unwrap();
    }
    for replica in replicas {
        assert_eq!(replica.check(&limit, 1).await.retry_after(), Some(seconds(30.0)));
    }
}

#[tokio::test]
async fn the_playground_holds_requests_up_to_its_cap_and_forgets_those_who_leave() {
    let playground = Example::playground("--quota 2/s --max-wait 10S");
    let started = Instant::now();
    let replies = join_all((0..4).map(|_| playground.get("/", &[]))).await;
    assert!(replies.iter().all(|reply| reply.status == 200) && started.elapsed() >= seconds(0.99));

    let playground =
        Example::playground("--quota 1/h --max-wait 9h --max-waiting 2 --key header:k");
    let get = |key| playground.get("/", key);
    assert_eq!(get(&[("k", "a")]).await.status, 200);
    let three = [(); 3].map(|()| Box::pin(get(&[("k", "a")])));
    let (refused, _, waiting) = futures_util::future::select_all(three).await;
    assert_eq!(refused.status, 429);
    // The first refusal may not count a request that was asking just then, on another thread.
    until("a refusal counts both waiters", async || {
        let refused = get(&[("k", "a")]).await;
        (10_700..=10_800).contains(&refused.header("retry-after").parse().unwrap())
    })
    .await;
    assert_eq!(get(&[("k", "b")]).await.status, 200);

    drop(waiting);
    let grpc = [("k", "a"), ("content-type", "application/grpc"), ("grpc-timeout", "1M")];
    until("nobody is ahead", async || {
        let pushback = playground.get("/", &grpc).await.header("grpc-retry-pushback-ms");
        pushback.parse::<u64>().unwrap() <= 3_600_000
    })
    .await;
}
