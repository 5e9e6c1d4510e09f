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
