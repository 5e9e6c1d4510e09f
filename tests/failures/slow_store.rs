//! A store whose time grows with its batch is offered more than it can do.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tower_quota::{Charge, Limiter, Store, StoreBackend, StoreBatch, StoreError};

use crate::load::{SLOW_DEADLINE, fallbacks, offer};
use crate::support::{limit, seconds};

/// A first batch of the usual size would outlast the deadline.
const KEYS_PER_SECOND: u32 = 200;

#[derive(Default)]
struct Slow(HashMap<String, Vec<u8>>);

impl Store for Slow {
    async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
        std::thread::sleep(Duration::from_secs(batch.keys().len() as u64) / KEYS_PER_SECOND);
        let found = batch.keys().iter().filter_map(|key| self.0.get_key_value(key));
        let writes = batch.apply(SystemTime::now(), found)?;
        self.0.extend(writes.into_iter().map(|write| (write.key.into(), write.value)));
        Ok(())
    }
}

/// The traffic begins with `burst` requests at once, before anything has shown how slow the store is.
async fn overload(burst: u32) {
    let backend = StoreBackend::builder(Slow::default()).deadline(SLOW_DEADLINE).connect().await;
    let (limiter, daily, rate) =
        (Limiter::new(backend.unwrap()), limit("9/day"), 5 * KEYS_PER_SECOND);
    let first = limiter.check_each((0..burst).map(|key| Charge::new(&daily, key)));
    let traffic = offer(&limiter, rate, seconds(7.0), |key| vec![Charge::new(&daily, key)]);
    let (_, decisions) = tokio::join!(first, traffic);

    let last_four_seconds = &decisions[3 * rate as usize..];
    let decided = last_four_seconds.len() - fallbacks(last_four_seconds);
    assert!(decided >= 4 * KEYS_PER_SECOND as usize * 8 / 10, "{decided} after a burst of {burst}");
    assert!(limiter.health().is_overloaded() && !limiter.health().is_degraded());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn at_five_times_its_capacity_it_goes_on_deciding_most_of_what_it_can() {
    join_all([0, 8, 40, 200, 1_000].map(overload)).await;
}
