//! The state that a backend's handles and workers share, and one script call on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{fmt, pin::pin, time::Duration};

use arc_swap::ArcSwap;
use futures_util::future::poll_immediate;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::job::Job;
use super::lane::Lane;
use super::lanes::Lanes;
use super::link::{Attempt, Connected, Link};
use super::reply::{self, Reply};
use super::wire::Request;
use super::worker;
use crate::backend::{Failure, PendingAnswer, RemoteStore};
use crate::clock::Clock;
use crate::counter::Check;
use crate::error::Error;
use crate::identity::{Key, KeyId};

#[derive(Debug)]
pub(super) struct Settings {
    pub(super) prefix: String,
    pub(super) deadline: Duration,
    pub(super) queue_length: usize,
    pub(super) supplied_clock: Option<Clock>,
}

impl Default for Settings {
    fn default() -> Self {
        let deadline = Duration::from_millis(200);
        Self { prefix: "quota".into(), deadline, queue_length: 8_192, supplied_clock: None }
    }
}

pub(super) struct RedisStore {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) settings: Settings,
    clock: Clock,
    link: Link,
    lanes: ArcSwap<Lanes>,
    has_logged_outage: AtomicBool,
    /// Tasks hold this, so that they end with the last handle.
    this: Weak<Self>,
}

impl RedisStore {
    pub(super) fn new(endpoint: Endpoint, settings: Settings) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            endpoint: Arc::new(endpoint),
            clock: settings.supplied_clock.clone().unwrap_or_else(Clock::system),
            settings,
            link: Link::default(),
            lanes: ArcSwap::default(),
            has_logged_outage: AtomicBool::new(false),
            this: this.clone(),
        })
    }

    pub(super) async fn connection(&self) -> Connected {
        match self.link.current() {
            Some(connection) => Ok(connection),
            None => self.reconnect().await,
        }
    }

    fn dial(&self) -> impl Future<Output = Connected> + use<> {
        let endpoint = self.endpoint.clone();
        async move { endpoint.connect().await.map(Arc::new).map_err(|cause| endpoint.failed(cause)) }
    }

    fn reconnect(&self) -> Attempt {
        let (dial, this) = (self.dial(), self.this.clone());
        self.link.attempt(async move {
            let connection = dial.await?;
            if let Some(store) = this.upgrade() {
                store.adopt(&connection);
            }
            Ok(connection)
        })
    }

    fn adopt(&self, connection: &Arc<Connection>) {
        self.link.install(connection.clone());
        #[cfg(feature = "redis-cluster")]
        if let Connection::Cluster(connections) = &**connection
            && let Some(lanes) = self.lanes.load().regrouped(&connections.shards)
        {
            self.lanes.store(Arc::new(lanes));
            self.log_change_of_state();
        }
        #[cfg(feature = "redis-sentinel")]
        if let Connection::Primary(_, address) = &**connection {
            let (this, endpoint) = (self.this.clone(), self.endpoint.clone());
            let (address, connection) = (address.clone(), Arc::downgrade(connection));
            tokio::spawn(async move {
                if let super::endpoint::Deployment::Sentinel(sentinels) = &endpoint.deployment {
                    sentinels.failover(address, &connection).await;
                }
                if let (Some(store), Some(connection)) = (this.upgrade(), connection.upgrade()) {
                    store.link.discard(&connection);
                }
            });
        }
    }

    /// Any failure may mean that the address now leads elsewhere. A cluster's connection goes on
    /// serving the healthy shards until its successor is ready.
    fn replace(&self, failed: &Arc<Connection>) {
        if !self.endpoint.is_cluster() {
            self.link.discard(failed);
        } else if self.link.is_current(failed) {
            drop(self.reconnect());
        }
    }

    /// Makes one script call for the jobs. Those that are no longer wanted are removed first.
    pub(super) async fn call(&self, jobs: &mut Vec<Job>) -> Result<Option<Reply>, Failure> {
        let patience = self.settings.deadline;
        let deadline = Instant::now() + patience;
        let mut may_try_again = true;
        loop {
            let connected = timeout_at(deadline, self.connection()).await;
            let connected = connected.unwrap_or_else(|_| Err(self.endpoint.silent(patience)));
            let connection = connected.map_err(Failure::Down)?;
            let now = Instant::now();
            jobs.retain(|job| job.is_wanted(now));
            if jobs.is_empty() {
                return Ok(None);
            }
            let request = Request::new(jobs, self.settings.supplied_clock.as_ref());
            let mut run = pin!(self.run(&connection, &request, jobs, deadline, patience));
            match poll_immediate(&mut run).await {
                // A connection that was closed while idle fails at once, before anything is sent.
                Some(Err(_)) if may_try_again && !request.has_refund => {
                    self.link.discard(&connection);
                    may_try_again = false;
                }
                Some(result) => return result.map(Some),
                None => return run.await.map(Some),
            }
        }
    }

    /// Proves, on a new connection, that the server which holds `tag` takes a write in time.
    ///
    /// The connection is shared only if it does, because a cluster client that is looking for a
    /// dead node holds up every other request.
    pub(super) async fn probe(&self, tag: KeyId, patience: Duration) -> Result<(), Error> {
        let private = Link::default();
        let connection = private.attempt(self.dial()).await?;
        let mut jobs = vec![Job::probe(&self.settings.prefix, tag)];
        if !self.endpoint.is_cluster() {
            // A cluster node that is taken for a lone server refuses two slots in one call.
            jobs.push(Job::probe(&self.settings.prefix, Key::from("probe").id()));
        }
        let request = Request::new(&jobs, self.settings.supplied_clock.as_ref());
        self.run(&connection, &request, &jobs, Instant::now() + patience, patience).await?;
        self.adopt(&connection);
        Ok(())
    }

    async fn run(
        &self,
        connection: &Arc<Connection>,
        request: &Request<'_>,
        jobs: &[Job],
        deadline: Instant,
        patience: Duration,
    ) -> Result<Reply, Failure> {
        let endpoint = &self.endpoint;
        let result = match timeout_at(deadline, connection.run(request)).await {
            Ok(Ok(bytes)) => reply::parse(&bytes, jobs)
                .ok_or_else(|| Error::unavailable(format!("{endpoint} sent an unreadable reply"))),
            Ok(Err(cause)) if cause.code() == Some("TRYAGAIN") => return Err(Failure::Scattered),
            Ok(Err(cause)) => Err(endpoint.failed(cause)),
            Err(_) => Err(endpoint.silent(patience)),
        };
        result.inspect_err(|_| self.replace(connection)).map_err(Failure::Down)
    }

    fn start(&self, lane: &Lane) {
        lane.ensure_worker(self.settings.queue_length, |queue| {
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(worker::serve(self.this.clone(), lane.breaker.clone(), queue));
            }
        });
    }

    fn first_outage(&self) -> Option<Error> {
        self.lanes.load().iter().find_map(|lane| lane.breaker.outage())
    }

    pub(super) fn log_change_of_state(&self) {
        let outage = self.first_outage();
        match (self.has_logged_outage.swap(outage.is_some(), Relaxed), outage) {
            (false, Some(error)) => {
                tracing::warn!(target: "tower_quota", %error, "Redis is out of use, and the failure policy decides");
            }
            (true, None) => {
                tracing::info!(target: "tower_quota", "decisions are back on {}", self.endpoint);
            }
            _ => {}
        }
    }
}

impl RemoteStore for RedisStore {
    fn submit(
        &self,
        checks: &[Check<'_>],
        is_settlement: bool,
        deadline: Instant,
    ) -> Result<PendingAnswer, Failure> {
        let (job, pending) = Job::new(&self.settings.prefix, checks, is_settlement, deadline);
        let lanes = self.lanes.load();
        let lane = lanes.of(job.tag);
        self.start(lane);
        lane.push(job).map(|()| pending)
    }

    fn blame_silence(&self, key: &Key) -> Failure {
        if self.lanes.load().of(key.id()).breaker.has_heard_within(self.settings.deadline) {
            return Failure::Overloaded;
        }
        Failure::Down(self.endpoint.silent(self.settings.deadline))
    }

    fn patience(&self) -> Duration {
        self.settings.deadline
    }

    fn is_atomic_across_keys(&self) -> bool {
        !self.endpoint.is_cluster()
    }

    fn clock(&self) -> &Clock {
        &self.clock
    }

    /// A replica that reports itself unready gets no traffic, so asking must be enough to probe.
    fn outage(&self) -> Option<Error> {
        self.lanes.load().iter().for_each(|lane| self.start(lane));
        self.first_outage()
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.endpoint, self.settings)
    }
}
