//! Charging for a stream by what it turns out to use.

use smallvec::SmallVec;

use super::{Receipt, Settlement};

/// Adds up a stream's usage, and settles its charge to that sum when it is dropped: when the stream
/// ends, or the client leaves.
///
/// Take one from an [`Admission`](crate::Admission), and move it into the body.
///
/// ```
/// use tower_quota::{Charge, Limit, Limiter, ManualClock, MemoryBackend, Quota};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
/// let tokens = Limit::new("tokens", Quota::per_minute(1_000))?;
///
/// let admission = limiter.reserve([Charge::new(&tokens, "ada").cost(0).metered()]).await?;
/// let mut meter = admission.take_meter("tokens").unwrap();
/// meter.add(100);
/// meter.add(20);
/// drop(meter);
///
/// assert_eq!(limiter.usage(&tokens, "ada").await?.used(), 120);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping a meter settles its charge to what has been added"]
pub struct Meter {
    /// Until they are settled.
    receipts: SmallVec<[Receipt; 1]>,
    used: u64,
}

impl Meter {
    pub(super) fn new(receipts: impl IntoIterator<Item = Receipt>) -> Self {
        Self { receipts: receipts.into_iter().collect(), used: 0 }
    }

    /// Adds to the sum. The backend is not told until the end.
    pub fn add(&mut self, units: u64) {
        self.used = self.used.saturating_add(units);
    }

    /// Settles now, as dropping would, for a caller who wants to wait until that is done.
    ///
    /// Awaiting the [`Settlement`] also tells whether the backend applied it, which dropping
    /// cannot.
    pub fn settle(mut self) -> Settlement {
        Settlement::of_all(self.receipts.drain(..).map(|receipt| receipt.settle(self.used)))
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        for receipt in self.receipts.drain(..) {
            receipt.settle(self.used);
        }
    }
}
