//! Many waiters on one key, beside governor and leaky-bucket. A binary of its own, since it counts
//! allocations and its process's CPU.

#[allow(dead_code, reason = "the main binary uses the rest")]
#[path = "../table.rs"]
mod table;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use futures_util::future::{BoxFuture, FutureExt};
use table::{Unit, medians};
use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};

const PER_SECOND: u32 = 20_000;
/// A twentieth of a second's worth, so that a late timer loses nothing.
const BURST: u32 = 1_000;
const ROUNDS: usize = 3;

/// Each contender starts empty.
type Acquire = Box<dyn Fn() -> BoxFuture<'static, ()>>;

fn ours() -> Acquire {
    let limiter = Limiter::builder(MemoryBackend::new()).max_waiting(100_000, 100_000).build();
    let quota = Quota::per_second(PER_SECOND.into()).with_burst(BURST.into());
    let shared = Arc::new((limiter, Limit::new("api", quota).unwrap()));
    assert!(shared.0.check_all_sync([Charge::new(&shared.1, 1).cost(BURST.into())]).is_ok());
    Box::new(move || {
        let shared = shared.clone();
        let wait = Duration::from_secs(60);
        async move { drop(shared.0.acquire([Charge::new(&shared.1, 1)], wait).await.unwrap()) }
            .boxed()
    })
}

fn governor() -> Acquire {
    let [rate, burst] = [PER_SECOND, BURST].map(|it| NonZeroU32::new(it).unwrap());
    let limiter =
        governor::RateLimiter::direct(governor::Quota::per_second(rate).allow_burst(burst));
    limiter.check_n(burst).unwrap().unwrap();
    let limiter = Arc::new(limiter);
    Box::new(move || {
        let limiter = limiter.clone();
        async move { _ = limiter.until_ready().await }.boxed()
    })
}

fn leaky_bucket() -> Acquire {
    let mut builder = leaky_bucket::RateLimiter::builder();
    builder.initial(0).max(BURST as usize).refill(PER_SECOND as usize / 1_000);
    let limiter = Arc::new(builder.interval(Duration::from_millis(1)).build());
    Box::new(move || limiter.clone().acquire_owned(1).boxed())
}

struct Run {
    cpu_nanos_each: f64,
    share_of_rate: f64,
    peak_megabytes: f64,
}

/// A task for each waiter, on one thread.
fn run(contender: fn() -> Acquire, waiters: u32) -> Run {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _context = runtime.enter();
    let acquire = contender();
    let (started, cpu) = (Instant::now(), ProcessTime::now());
    let memory = allocation_counter::measure(|| {
        let tasks: Vec<_> = (0..waiters).map(|_| tokio::spawn(acquire())).collect();
        runtime.block_on(async {
            for task in tasks {
                task.await.unwrap();
            }
        });
    });
    Run {
        cpu_nanos_each: cpu.elapsed().as_nanos() as f64 / f64::from(waiters),
        share_of_rate: f64::from(waiters) / f64::from(PER_SECOND) / started.elapsed().as_secs_f64(),
        peak_megabytes: memory.bytes_max as f64 / 1e6,
    }
}

fn main() {
    let cpu = |contender, waiters| run(contender, waiters).cpu_nanos_each;
    let [few, governors, leaky, many] = medians(
        ROUNDS,
        [
            &mut || cpu(ours, 10_000),
            &mut || cpu(governor, 10_000),
            &mut || cpu(leaky_bucket, 10_000),
            &mut || cpu(ours, 100_000),
        ],
    );
    let [share] = medians(ROUNDS, [&mut || run(ours, 10_000).share_of_rate]);
    let [small, large] = [10_000, 100_000].map(|waiters| run(ours, waiters).peak_megabytes);

    table::comparison();
    let rate = f64::from(PER_SECOND);
    table::row(
        "10,000 waiters, admitted",
        Unit::PerSecond,
        share * rate,
        ("the quota", rate),
        0.99,
    );
    table::row("10,000 waiters, CPU each", Unit::Nanos, few, ("governor", governors), 1.0);
    table::row("10,000 waiters, CPU each", Unit::Nanos, few, ("leaky-bucket", leaky), 0.5);
    table::row("100,000 waiters, CPU each", Unit::Nanos, many, ("10,000 of ours", few), 1.0);
    let tenfold = ("ten times 10,000 of ours", 10.0 * small);
    table::row("100,000 waiters, memory", Unit::Megabytes, large, tenfold, 1.0);
}
