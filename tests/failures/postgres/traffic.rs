//! Steady traffic on Postgres, and what must hold of it through any fault.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower_quota::{Limit, Limiter, PostgresBuilder};

use crate::support::{named, until};

/// Above the default, so that a busy machine does not pass for a fault.
const DEADLINE: Duration = Duration::from_millis(600);
const CLIENTS: u64 = 3;
/// Each client may wait once for each failed call that it takes to open the breaker, and once more for
/// the call under way.
const FIRST_FEW: u64 = 4 * CLIENTS;

#[derive(Default)]
struct Record {
    on_postgres: u64,
    fallbacks: u64,
}

pub(super) struct Traffic {
    limiter: Limiter,
    record: Arc<Mutex<Record>>,
    stop: watch::Sender<bool>,
    clients: JoinSet<()>,
}

fn meter() -> Limit {
    named("meter", "1000000000/366d fixed-window")
}

impl Traffic {
    /// Its clients run on the runtime's workers, so the test itself may block.
    pub(super) fn start(postgres: PostgresBuilder) -> Self {
        let limiter = Limiter::new(postgres.deadline(DEADLINE).connect_lazy().unwrap());
        let (record, stop) = (Arc::<Mutex<Record>>::default(), watch::Sender::new(false));
        let clients =
            (0..CLIENTS).map(|_| client(limiter.clone(), record.clone(), stop.subscribe()));
        Self { clients: clients.collect(), limiter, record, stop }
    }

    async fn pass(&self, count: impl Fn(&Record) -> u64, more: u64) {
        let now = || count(&self.record.lock().unwrap());
        let goal = now() + more;
        until("the traffic passes", async || now() >= goal).await;
    }

    pub(super) async fn run_on_postgres(&self) {
        self.pass(|record| record.on_postgres, 60).await;
        until("it is well", async || !self.limiter.health().is_degraded()).await;
    }

    pub(super) fn has_fallen_back(&self) -> bool {
        self.record.lock().unwrap().fallbacks > 0
    }

    /// Lets traffic run through an outage, until its error holds `cause`.
    pub(super) async fn endure(&self, cause: &str) {
        self.pass(|record| record.fallbacks, 300).await;
        let error = || self.limiter.health().last_error().expect("an outage").to_string();
        until(&format!("{:?} names {cause:?}", error()), async || error().contains(cause)).await;
        let at_once = self.limiter.peek(&meter(), "ada").now_or_never();
        assert!(at_once.is_some_and(|it| it.is_fallback()), "a request still waits for Postgres");
    }

    /// Call it once Postgres can serve, after one outage.
    pub(super) async fn finish(self) {
        self.run_on_postgres().await;
        self.stop.send_replace(true);
        self.clients.join_all().await;

        let counted = self.limiter.usage(&meter(), "ada").await.unwrap().used();
        let on_postgres = self.record.lock().unwrap().on_postgres;
        // Every admitted charge is kept. Only one whose reply was lost may have counted without saying so.
        let possible = on_postgres..=on_postgres + FIRST_FEW;
        assert!(possible.contains(&counted), "{counted} counted for {on_postgres}");
    }
}

async fn client(limiter: Limiter, record: Arc<Mutex<Record>>, stop: watch::Receiver<bool>) {
    while !*stop.borrow() {
        let is_fallback = limiter.check(&meter(), "ada").await.is_fallback();
        {
            let mut record = record.lock().unwrap();
            *if is_fallback { &mut record.fallbacks } else { &mut record.on_postgres } += 1;
        }
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
}
