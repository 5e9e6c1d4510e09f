//! The settings of a limiter.

use std::{sync::Arc, time::Duration};

use super::waiting::{Caps, Queues};
use super::{Limiter, Observer, Remote, Shared};
use crate::backend::{Counters, DEFAULT_MAX_KEYS, MemoryBackend};
use crate::decision::Decision;
use crate::identity::Shape;
use crate::limit::{Limit, OnFailure};
use crate::settings::{KnownLimit, Tuner};
use crate::top_keys::TopKeys;

/// The settings of a [`Limiter`]. The failure policy, the fallback's cap and the denial cache
/// concern a backend that can fail, and do nothing for the memory backend.
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder {
    counters: Counters,
    on_failure: OnFailure,
    fallback_max_keys: usize,
    denial_cache: Duration,
    max_waiting: Caps,
    observer: Observer,
    keeps_top_keys: bool,
    direct_limits: Vec<KnownLimit>,
}

impl LimiterBuilder {
    pub(super) fn new(counters: Counters) -> Self {
        Self {
            counters,
            on_failure: OnFailure::local(),
            fallback_max_keys: DEFAULT_MAX_KEYS,
            denial_cache: Duration::from_secs(1),
            max_waiting: Caps::default(),
            observer: Observer::default(),
            keeps_top_keys: false,
            direct_limits: Vec::new(),
        }
    }

    /// What to do while the backend fails, for the limits that do not say.
    ///
    /// The default is [`OnFailure::local`] for one replica, under which each process allows the
    /// whole quota. Say how many replicas there are, and together they allow about the quota.
    ///
    /// ```
    /// # use tower_quota::test_util::FaultyBackend;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, OnFailure, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let backend = FaultyBackend::new(MemoryBackend::new());
    /// let limiter = Limiter::builder(backend.clone()).on_failure(OnFailure::local().replicas(4)).build();
    /// let api = Limit::new("api", Quota::per_hour(100))?;
    ///
    /// backend.fail();
    /// assert_eq!(limiter.check(&api, "ada").await.remaining(), Some(24));
    /// # Ok(())
    /// # }
    /// ```
    pub fn on_failure(mut self, policy: OnFailure) -> Self {
        self.on_failure = policy;
        self
    }

    /// The [cap](MemoryBackend::max_keys) on the counters of the local fallback.
    pub fn fallback_max_keys(mut self, max_keys: usize) -> Self {
        self.fallback_max_keys = max_keys;
        self
    }

    /// For how long at most this process repeats a shared backend's denial without asking again: 1
    /// second by default. Zero turns the cache off.
    ///
    /// A flood then costs the backend about as much as the requests that are admitted. In exchange, a
    /// refund or a reset on another replica may go unseen for this long. Whatever this is, a key
    /// that the backend last denied stays denied in the local fallback until its wait ends.
    pub fn denial_cache(mut self, at_most: Duration) -> Self {
        self.denial_cache = at_most;
        self
    }

    /// The most requests that may [wait](Limiter::acquire) in this limiter: by default 10,000 on one
    /// key's counter under one quota, and 100,000 in all. Any more are refused at once.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_quota::{Charge, Limit, Limiter, MemoryBackend, Quota};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let limiter = Limiter::builder(MemoryBackend::new()).max_waiting(0, 0).build();
    /// let api = Limit::new("api", Quota::per_minute(1))?;
    /// let acquire = || limiter.acquire([Charge::new(&api, "ada")], Duration::from_secs(90));
    ///
    /// assert!(acquire().await.is_ok());
    /// assert!(acquire().await.is_err(), "it may wait long enough, but there is no place to");
    /// # Ok(())
    /// # }
    /// ```
    pub fn max_waiting(mut self, for_each_key: usize, in_all: usize) -> Self {
        self.max_waiting = Caps { for_each_key, in_all };
        self
    }

    /// Calls `hook` with each decision of a layer, a check or a reservation, before the caller sees
    /// it. Peeks, settlements and unconditional charges are not decisions. Hooks run in the order
    /// they were added, and should be quick.
    ///
    /// ```
    /// # use std::sync::mpsc;
    /// # use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    /// let (report, reports) = mpsc::channel();
    /// let limiter = Limiter::builder(MemoryBackend::new())
    ///     .on_decision(move |decision| {
    ///         for outcome in decision.outcomes().iter().filter(|outcome| outcome.is_denied()) {
    ///             report.send(outcome.name().to_owned()).unwrap();
    ///         }
    ///     })
    ///     .build();
    ///
    /// let trial = Limit::new("trial", Quota::per_hour(0))?.shadow();
    /// assert!(limiter.check_sync(&trial, "ada")?.is_admitted());
    /// assert_eq!(reports.try_recv().as_deref(), Ok("trial"));
    /// # Ok::<(), tower_quota::Error>(())
    /// ```
    pub fn on_decision(mut self, hook: impl Fn(&Decision) + Send + Sync + 'static) -> Self {
        self.observer.add_hook(Box::new(hook));
        self
    }

    /// Keeps each limit's most refused and fullest keys, for [`Limiter::top_keys`].
    ///
    /// Some keys, which may be secrets, then stay in this process's memory.
    pub fn keep_top_keys(mut self) -> Self {
        self.keeps_top_keys = true;
        self
    }

    /// Tells the limiter of limits that direct calls use, so that [`Limiter::apply`] can tell their names from
    /// misspelt ones. It knows its layers' limits already. Settings hold for a limit whether or not it is known.
    pub fn direct_limits<'a>(mut self, limits: impl IntoIterator<Item = &'a Limit>) -> Self {
        self.direct_limits
            .extend(limits.into_iter().map(|limit| KnownLimit::new(limit, Shape::Any)));
        self
    }

    /// Makes the limiter.
    pub fn build(mut self) -> Limiter {
        let (memory, remote) = match self.counters {
            Counters::Memory(memory) => (memory, None),
            Counters::Remote(remote) => {
                let fallback = MemoryBackend::new().max_keys(self.fallback_max_keys);
                let fallback = fallback.clock(remote.clock().clone()).build().into_fallback();
                (fallback, Some(remote))
            }
        };
        self.observer.top_keys = self.keeps_top_keys.then(|| TopKeys::new(memory.clock().clone()));
        let queues = Arc::new(Queues::new(self.max_waiting, memory.clock().clone()));
        memory.listeners.add(queues.clone());
        remote.iter().for_each(|remote| remote.listeners().add(queues.clone()));
        let tuner = Tuner::default();
        Limiter(Arc::new_cyclic(|this| Shared {
            memory,
            remote: remote
                .map(|it| Remote::new(it, self.on_failure, self.denial_cache, this.clone())),
            observer: self.observer,
            mistakes: Default::default(),
            queues,
            _direct_limits: tuner.declare(self.direct_limits.into_iter()),
            tuner,
        }))
    }
}
