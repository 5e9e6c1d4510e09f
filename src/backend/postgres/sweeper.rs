//! The task that deletes expired rows, on a connection of its own.
//!
//! It walks the primary key round and round. An index on the expiry would find the rows sooner, but
//! every charge would then have to write to both indexes.
//!
//! It rests while the backend is idle, so that a serverless Postgres can sleep.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::connection::last_row;
use super::sql::Table;
use super::target::{Session, Target};
use crate::backend::StoreError;
use crate::backend::remote::reporter;

/// A few milliseconds of work, which is as long as a decision can be held up.
const ROWS_PER_STEP: usize = 1_000;
/// Looking at four rows for each new one keeps the expired rows to about a quarter of the table.
const NEW_ROWS_PER_STEP: usize = ROWS_PER_STEP / 4;
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// After this many steps with no batch and little to delete, the sweeper rests until the next batch.
const IDLE_STEPS_TO_REST: usize = 10;
/// After a step that found much to delete, the sweeper rests for this many times as long as the step took.
const REST_FACTOR: u32 = 4;
const STEP_TIME_LIMIT: Duration = Duration::from_secs(5);
/// A few failures are an outage, which is logged elsewhere.
const FAILURES_TO_WARN: u32 = 60;

/// A handle to the task, which ends when this is dropped.
pub(super) struct Sweeper {
    demand: Arc<Demand>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Demand {
    /// The new rows that no step has yet made up for.
    new_rows: AtomicUsize,
    is_due: Notify,
    steps_since_batch: AtomicUsize,
}

struct Walk {
    target: Target,
    table: Table,
    session: Option<Session>,
    last_key: String,
}

impl Sweeper {
    /// Keys are digests, so starting at any one spreads the replicas over the table.
    pub(super) fn start(target: Target, table: Table, first_key: &str) -> Self {
        let (demand, mut task) = (Arc::<Demand>::default(), JoinSet::new());
        let walk = Walk { target, table, session: None, last_key: first_key.into() };
        task.spawn(walk.run(demand.clone()));
        Self { demand, _task: task }
    }

    pub(super) fn note_batch(&self, new_rows: usize) {
        let may_be_resting = self.demand.steps_since_batch.swap(0, Relaxed) >= IDLE_STEPS_TO_REST;
        let new_rows = self.demand.new_rows.fetch_add(new_rows, Relaxed) + new_rows;
        if may_be_resting || new_rows >= NEW_ROWS_PER_STEP {
            self.demand.is_due.notify_one();
        }
    }
}

impl Demand {
    async fn wait_for_next_step(&self) {
        if self.steps_since_batch.fetch_add(1, Relaxed) < IDLE_STEPS_TO_REST {
            let _due_or_idle = timeout(IDLE_INTERVAL, self.is_due.notified()).await;
        } else {
            self.is_due.notified().await;
        }
    }
}

impl Walk {
    async fn run(mut self, demand: Arc<Demand>) {
        let (mut failures, mut has_found_much) = (0, false);
        loop {
            if !has_found_much && demand.new_rows.load(Relaxed) < NEW_ROWS_PER_STEP {
                demand.wait_for_next_step().await;
            }
            let made_up = demand.new_rows.load(Relaxed).min(NEW_ROWS_PER_STEP);
            demand.new_rows.fetch_sub(made_up, Relaxed);

            let started = Instant::now();
            let step = timeout(STEP_TIME_LIMIT, self.step()).await;
            match step.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(deleted) => (failures, has_found_much) = (0, deleted > ROWS_PER_STEP / 4),
                Err(error) => {
                    (failures, has_found_much) = (failures + 1, false);
                    if failures == FAILURES_TO_WARN {
                        let target = self.target.to_string();
                        reporter().report(move || {
                            tracing::warn!(target: "tower_quota", %error, "expired rows are not being deleted from {target}");
                        });
                    }
                    demand.new_rows.store(0, Relaxed);
                    sleep(IDLE_INTERVAL).await;
                    continue;
                }
            }
            if has_found_much && demand.new_rows.load(Relaxed) < NEW_ROWS_PER_STEP {
                sleep(IDLE_INTERVAL.min(started.elapsed() * REST_FACTOR)).await;
            }
        }
    }

    /// Returns how many rows it deleted.
    async fn step(&mut self) -> Result<usize, StoreError> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.target.connect().await?,
        };
        let sweep = self.table.sweep(session.begin, &self.last_key, ROWS_PER_STEP);
        let [last_key, seen, deleted] = last_row(&mut session.run(&sweep).await?)?;
        self.session = Some(session);
        let is_at_the_end = seen.parse::<usize>()? < ROWS_PER_STEP;
        self.last_key = if is_at_the_end { String::new() } else { last_key };
        Ok(deleted.parse()?)
    }
}
