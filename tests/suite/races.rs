//! Threads that race one charge at a time, which takes a shorter path than several together.

use std::sync::Barrier;

use tower_quota::{Key, Limit, Limiter, ManualClock, MemoryBackend};

use crate::support::{ALGORITHMS, Server, limit, patient};

const THREADS: usize = 4;

/// How many calls were admitted, with all threads starting together.
fn race(calls_each: usize, is_admitted: impl Fn(usize) -> bool + Sync) -> usize {
    let start = Barrier::new(THREADS);
    let run = || {
        start.wait();
        (0..calls_each).filter(|&call| is_admitted(call)).count()
    };
    std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(run));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

fn in_memory() -> impl Fn(&Limit, Key) -> bool {
    let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    move |limit, key| limiter.check_sync(limit, key).unwrap().is_admitted()
}

#[test]
fn one_key_admits_exactly_its_quota() {
    for algorithm in ALGORITHMS {
        let (check, limit) = (in_memory(), limit(&format!("30000/hour {algorithm}")));
        assert_eq!(race(10_000, |_| check(&limit, "ada".into())), 30_000, "{algorithm}");
    }
}

#[test]
fn each_new_key_admits_one_while_the_table_grows() {
    for algorithm in ALGORITHMS {
        let (check, limit) = (in_memory(), limit(&format!("1/hour {algorithm}")));
        assert_eq!(race(10_000, |call| check(&limit, call.into())), 10_000, "{algorithm}");
    }
}

#[test]
fn one_key_on_redis_admits_exactly_its_quota() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let redis = Server::shared().backend().prefix("races").clock(ManualClock::new());
    let limiter = runtime.block_on(patient(redis));
    for algorithm in ALGORITHMS {
        let limit = limit(&format!("300/hour {algorithm}"));
        let admitted = race(100, |_| runtime.block_on(limiter.check(&limit, "ada")).is_admitted());
        assert_eq!(admitted, 300, "{algorithm}");
    }
}
