//! One suite, run in memory, on one Redis server, on Redis Cluster, on Postgres and on the example store.

/// Makes five tests of each function, one for each backend.
macro_rules! on_every_backend {
    ($(async fn $name:ident($rig:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            use crate::conformance::{Kind, Rig};

            async fn run($rig: Rig) $body

            #[tokio::test]
            async fn memory() {
                run(Rig::new(Kind::Memory)).await;
            }

            #[tokio::test]
            async fn redis() {
                run(Rig::new(Kind::Redis)).await;
            }

            #[tokio::test]
            async fn cluster() {
                run(Rig::new(Kind::Cluster)).await;
            }

            #[tokio::test]
            async fn postgres() {
                run(Rig::new(Kind::Postgres)).await;
            }

            #[tokio::test]
            async fn sqlite() {
                run(Rig::new(Kind::Sqlite)).await;
            }
        }
    )*};
}

mod algorithms;
mod calendar;
mod direct_calls;
mod in_flight;
mod model;
mod overdrawing;
mod prefetch;
mod properties;
mod settings;
mod settling;
mod through_the_layer;
mod waiting;
mod ways;
mod worked_examples;

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tower_quota::{Charge, Decision, Limit, Limiter, LimiterBuilder, ManualClock, MemoryBackend};
use tower_quota::{Receipt, StoreBackend};

use crate::support::{Cluster, PATIENCE, Postgres, Server, SqliteStore, seconds};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Memory,
    Redis,
    Cluster,
    Postgres,
    Sqlite,
}

impl Kind {
    /// It shares no counter with any other.
    fn limiter(self, clock: Option<ManualClock>) -> LimiterBuilder {
        static PREFIXES: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("test-{}", PREFIXES.fetch_add(1, Relaxed));
        self.replica(&prefix, Path::new(":memory:"), clock)
    }

    /// Remote backends with one prefix share counters, if on SQLite they also share a file.
    fn replica(self, prefix: &str, file: &Path, clock: Option<ManualClock>) -> LimiterBuilder {
        macro_rules! on {
            ($builder:expr) => {{
                let builder =
                    clock.into_iter().fold($builder, |builder, clock| builder.clock(clock));
                Limiter::builder(builder.prefix(prefix).deadline(PATIENCE).connect_lazy().unwrap())
            }};
        }
        match self {
            Self::Memory => {
                Limiter::builder(clock.into_iter().fold(MemoryBackend::new(), MemoryBackend::clock))
            }
            Self::Redis => on!(Server::shared().backend()),
            Self::Cluster => on!(Cluster::shared().backend()),
            Self::Postgres => on!(Postgres::shared().backend()),
            Self::Sqlite => on!(StoreBackend::builder(SqliteStore::open(file).unwrap())),
        }
        .on_decision(|decision| assert!(!decision.is_fallback(), "{decision:?}"))
    }
}

/// A limiter with its default settings, on a manual clock. Times are seconds from its start.
struct Rig {
    kind: Kind,
    limiter: Limiter,
    clock: ManualClock,
    start: SystemTime,
}

const KEY: &str = "ada";

impl Rig {
    fn new(kind: Kind) -> Self {
        let clock = ManualClock::new();
        Self { kind, limiter: kind.limiter(Some(clock.clone())).build(), start: clock.now(), clock }
    }

    fn at(&self, time: f64) -> &Self {
        self.clock.set(self.start + seconds(time));
        self
    }

    async fn ask(&self, limit: &Limit, cost: u64) -> Decision {
        self.limiter.check_all([Charge::new(limit, KEY).cost(cost)]).await
    }

    async fn spend(&self, limit: &Limit, cost: u64) {
        assert!(self.ask(limit, cost).await.is_admitted());
    }

    async fn wait(&self, limit: &Limit, cost: u64) -> Duration {
        self.ask(limit, cost).await.retry_after().expect("a denial with a wait")
    }

    async fn admitted(&self, limit: &Limit, requests: usize) -> usize {
        let decisions = self.limiter.check_each(vec![Charge::new(limit, KEY); requests]).await;
        decisions.iter().filter(|decision| decision.is_admitted()).count()
    }

    async fn reserve(&self, limit: &Limit, cost: u64) -> Receipt {
        let admission = self.limiter.reserve([Charge::new(limit, KEY).cost(cost)]).await.unwrap();
        admission.take_receipt(limit.name()).unwrap()
    }

    async fn used(&self, limit: &Limit) -> u64 {
        self.limiter.peek(limit, KEY).await.outcomes()[0].used()
    }
}

/// `rate` under each algorithm.
fn each_algorithm(rate: &str) -> impl Iterator<Item = Limit> {
    crate::support::ALGORITHMS.iter().map(move |it| crate::support::limit(&format!("{rate} {it}")))
}
