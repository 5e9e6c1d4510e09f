//! The settings that every remote backend has, and their limits.

use std::time::Duration;

use crate::clock::Clock;
use crate::error::{Error, quoted};

const MAX_PREFIX_BYTES: usize = 128;
const MAX_DEADLINE: Duration = Duration::from_secs(60);
const MIN_LEASE: Duration = Duration::from_millis(100);
const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_QUEUE_LENGTH: usize = 1 << 24;

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) prefix: String,
    /// The longest that a decision waits, queueing and connecting included.
    pub(crate) deadline: Duration,
    /// How many decisions may wait for each partition.
    pub(crate) queue_length: usize,
    pub(crate) lease: Duration,
    pub(crate) supplied_clock: Option<Clock>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            prefix: "quota".into(),
            deadline: Duration::from_millis(200),
            queue_length: 8_192,
            lease: Duration::from_secs(30),
            supplied_clock: None,
        }
    }
}

impl Settings {
    /// This process's best view of the backend's time.
    pub(crate) fn clock(&self) -> Clock {
        self.supplied_clock.clone().unwrap_or_else(Clock::system)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { prefix, deadline, queue_length, lease, .. } = self;
        // A brace would move the hash tag, which keeps the limits of one key in one Cluster slot.
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        let fault = if !(1..=MAX_PREFIX_BYTES).contains(&prefix.len())
            || !prefix.bytes().all(is_plain)
        {
            format!(
                "invalid prefix {}: use 1 to {MAX_PREFIX_BYTES} visible ASCII characters without \
             braces, as in \"shop:limits\"",
                quoted(prefix)
            )
        } else if !(Duration::from_millis(1)..=MAX_DEADLINE).contains(deadline) {
            format!("invalid deadline {deadline:?}: use 1ms to {MAX_DEADLINE:?}, such as 200ms")
        } else if !(1..=MAX_QUEUE_LENGTH).contains(queue_length) {
            format!(
                "invalid queue length {queue_length}: use 1 to {MAX_QUEUE_LENGTH}, such as 8192"
            )
        } else if !(MIN_LEASE..=MAX_LEASE).contains(lease) {
            format!("invalid lease {lease:?}: use {MIN_LEASE:?} to 24h, such as 30s")
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }
}

/// The setters of a builder whose `settings` are, or lead to, [`Settings`]. The two texts end the docs
/// of the deadline and of the clock.
macro_rules! shared_options {
    (deadline: $deadline:literal, clock: $clock:literal $(,)?) => {
        /// What the name of every stored counter begins with: `quota` by default. Backends that store
        /// in the same place, with one prefix, share counters.
        ///
        /// It is 1 to 128 visible ASCII characters, without braces.
        pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
            self.settings.prefix = prefix.into();
            self
        }

        /// The longest that a request waits for the backend, queueing and connecting included: 200 ms
        /// by default, and from 1 ms to 1 minute. After that, the [failure policy](crate::OnFailure)
        /// decides.
        ///
        #[doc = $deadline]
        pub fn deadline(mut self, deadline: std::time::Duration) -> Self {
            self.settings.deadline = deadline;
            self
        }

        /// How many decisions may wait for one server: 8,192 by default, and from 1 to 2^24. Requests
        /// past it are limited locally or rejected, and never allowed. [Settlements](crate::Settlement)
        /// have their own queue.
        pub fn queue_length(mut self, queue_length: usize) -> Self {
            self.settings.queue_length = queue_length;
            self
        }

        /// How long the backend keeps this process's units [in flight](crate::Quota::in_flight) without
        /// hearing from it: 30 seconds by default, and from 100 ms to 24 hours.
        ///
        /// The lease is renewed three times in that time, so it does not bound how long a request runs.
        /// It bounds how long a crashed replica's units stay held.
        pub fn lease(mut self, lease: std::time::Duration) -> Self {
            self.settings.lease = lease;
            self
        }

        /// Decides by this clock, such as a test's [`ManualClock`](crate::ManualClock), and not by the
        /// backend's.
        ///
        #[doc = $clock]
        pub fn clock(mut self, clock: impl Into<crate::clock::Clock>) -> Self {
            self.settings.supplied_clock = Some(clock.into());
            self
        }
    };
}
pub(crate) use shared_options;
