//! Checks for code that is not async.

use super::{Charges, Limiter};
use crate::counter::{Check, Status, Statuses};
use crate::decision::Decision;
use crate::error::Error;
use crate::identity::Key;
use crate::limit::{Charge, Limit, MAX_LIMITS};
use crate::settings::Resolved;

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
    #[inline]
    pub fn check_sync(&self, limit: &Limit, key: impl Into<Key>) -> Result<Decision, Error> {
        match self.is_in_memory() {
            true => Ok(self.check_in_memory(limit, key)),
            false => Err(needs_memory()),
        }
    }

    #[inline]
    pub(super) fn check_in_memory(&self, limit: &Limit, key: impl Into<Key>) -> Decision {
        // Read first, and acted on in the callee, so that the key is built where the callee takes it from.
        let needs_tuning = self.0.tuner.has_settings();
        self.check_one_unit(limit, key.into(), needs_tuning)
    }

    /// It is apart so that a limiter with no settings keeps no room for another limit.
    #[inline(never)]
    fn tune_and_check(&self, limit: &Limit, key: Key) -> Decision {
        let resolved = self.resolve(limit, &key);
        let limit = match &resolved {
            Resolved::Same => limit,
            Resolved::Changed(limit) => limit,
            Resolved::Lifted => return self.observed(&[], &[], 0),
        };
        self.check_one_unit(limit, key, false)
    }

    /// Its lists are arrays, and its key moves into the decision.
    fn check_one_unit(&self, limit: &Limit, key: Key, needs_tuning: bool) -> Decision {
        if needs_tuning {
            return self.tune_and_check(limit, key);
        }
        if limit.quota.is_in_flight() {
            // A check cannot hold units, and this denies it and logs why.
            return self.check_all_at_once(&[Charge::new(limit, key)]);
        }
        let checks = [Check::one_unit(limit, &key)];
        let mut statuses = [Status::unanswered(&checks[0])];
        self.0.memory.answer(&checks, &mut statuses);
        let decision = |key| Decision::of_one(limit.name.clone(), key, statuses[0]);
        self.0.observer.decided(&checks, &statuses, || decision(key.clone()));
        decision(key)
    }

    /// [`check_all`](Self::check_all) for code that is not async.
    ///
    /// # Errors
    ///
    /// Unless the backend is a [`MemoryBackend`](crate::MemoryBackend).
    #[inline]
    pub fn check_all_sync(
        &self,
        charges: impl IntoIterator<Item = Charge>,
    ) -> Result<Decision, Error> {
        let mut collected = Charges::new();
        charges.into_iter().for_each(|charge| collected.push(charge));
        // A call of no charges, or of too many, needs no backend.
        if (1..=MAX_LIMITS).contains(&collected.len()) && !self.is_in_memory() {
            return Err(needs_memory());
        }
        self.tune(&mut collected);
        Ok(self.check_all_at_once(&collected))
    }

    /// For a backend that answers at once.
    fn check_all_at_once(&self, charges: &[Charge]) -> Decision {
        self.0.mistakes.warn_if_never_charged(charges);
        let mut checks = Check::of_charges(charges);
        let mut statuses = Statuses::new();
        self.0.mistakes.refuse_unheld(&mut checks);
        self.start(&checks, &mut statuses);
        self.observed(&checks, &statuses, 0)
    }
}

#[cold]
fn needs_memory() -> Error {
    Error::invalid("a synchronous check needs the memory backend; await `check` or `check_all`")
}
