//! Checks for code that is not async.

use super::{Limiter, collect};
use crate::backend::Found;
use crate::counter::{Check, Statuses};
use crate::decision::Decision;
use crate::error::Error;
use crate::identity::Key;
use crate::limit::{Charge, Limit, MAX_LIMITS};

impl Limiter {
    /// [`check`](Self::check) for code that is not async.
    ///
    /// It needs no runtime, and holds a lock for well under a microsecond, so async code may call
    /// it too.
    ///
    /// # Errors
    ///
    /// Unless the backend is a [`MemoryBackend`](crate::MemoryBackend).
    ///
    /// # Example
    ///
    /// ```
    /// use tower_quota::{Limit, Limiter, MemoryBackend, Quota};
    ///
    /// let limiter = Limiter::new(MemoryBackend::new());
    /// let log_lines = Limit::new("log-lines", Quota::per_hour(2))?;
    ///
    /// assert_eq!(limiter.check_sync(&log_lines, "disk full")?.remaining(), Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn check_sync(&self, limit: &Limit, key: impl Into<Key>) -> Result<Decision, Error> {
        let memory = self.memory_backend().ok_or_else(needs_memory)?;
        let key = key.into();
        if limit.quota.is_in_flight() {
            return self.check_unheld(limit, key);
        }
        let check = Check::one_unit(limit, &key);
        let found = memory.find(&check);
        let Some(position) = found.usual_bucket(&check) else {
            return self.finish_check_sync(found, limit, key);
        };
        let status = memory.apply_to_usual_bucket(found, position, &check);
        self.0.observer.count_one(check, status);
        if self.0.observer.is_read(status.fits) {
            return self.reported(Decision::of_one(limit.name.clone(), key, status));
        }
        Ok(Decision::of_one(limit.name.clone(), key, status))
    }

    /// This and the next two return just what `check_sync` does, so that its usual decision is written
    /// once, where the caller wants it.
    #[inline(never)]
    fn finish_check_sync(
        &self,
        found: Found<'_>,
        limit: &Limit,
        key: Key,
    ) -> Result<Decision, Error> {
        let check = Check::one_unit(limit, &key);
        let status = self.0.memory.apply(found, &check);
        self.observe_one(check, status);
        Ok(Decision::of_one(limit.name.clone(), key, status))
    }

    #[cold]
    fn check_unheld(&self, limit: &Limit, key: Key) -> Result<Decision, Error> {
        self.check_all_sync([Charge::new(limit, key)])
    }

    #[cold]
    fn reported(&self, decision: Decision) -> Result<Decision, Error> {
        self.0.observer.report(&decision);
        Ok(decision)
    }

    /// [`check_all`](Self::check_all) for code that is not async.
    ///
    /// # Errors
    ///
    /// Unless the backend is a [`MemoryBackend`](crate::MemoryBackend).
    pub fn check_all_sync(
        &self,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Result<Decision, Error> {
        let charges = collect(charges);
        self.0.mistakes.warn_if_never_charged(&charges);
        let mut checks = Check::of_charges(&charges);
        let mut statuses = Statuses::new();
        self.0.mistakes.refuse_unheld(&mut checks);
        // A call of no charges, or of too many, needs no backend.
        if (1..=MAX_LIMITS).contains(&checks.len()) {
            self.memory_backend().ok_or_else(needs_memory)?;
        }
        self.start(&checks, &mut statuses);
        Ok(self.conclude(&checks, &statuses, 0))
    }
}

#[cold]
fn needs_memory() -> Error {
    Error::invalid("a synchronous check needs the memory backend; await `check` or `check_all`")
}
