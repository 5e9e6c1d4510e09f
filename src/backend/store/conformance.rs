//! The check that users run on a store of their own.

use std::time::{Duration, Instant, SystemTime};

use futures_util::future::try_join;

use super::batch::Change;
use super::thread::StoreThread;
use super::{Store, name_of};
use crate::backend::remote;
use crate::clock::{self, DAY, HOUR, MILLISECOND, MINUTE, Micros};
use crate::error::Error;

/// Far longer than any update should take, so that a busy machine fails no store.
const PATIENCE: Duration = Duration::from_secs(30);
const MOST_KEYS: usize = 2_111;
const LONGEST_KEY: usize = 300;
const LONGEST_VALUE: usize = 66_000;
const RACES: usize = 8;
/// How long an update dwells between reading and writing, so that another would overlap it.
const OVERLAP: Duration = Duration::from_millis(20);

/// Checks that a store keeps the promises of [`Store::update`]. It takes about three seconds.
///
/// `one` and `another` must reach the same data, as two replicas would. It writes some 2,000 keys that
/// begin with `check-` and a random number, and has them all expire within minutes.
///
/// It cannot crash the store, so it does not show that writes are durable, or atomic through a crash.
///
/// Cancelling it stops only the waiting, and the check runs to its end.
///
/// # Errors
///
/// At the first promise that is broken, with a message that says which.
///
/// ```
/// use std::{collections::HashMap, sync::{Arc, Mutex}, time::SystemTime};
/// use tower_quota::{Store, StoreBatch, StoreError, test_util::check_store};
///
/// #[derive(Clone, Default)]
/// struct Careless(Arc<Mutex<HashMap<String, Vec<u8>>>>);
///
/// impl Store for Careless {
///     async fn update(&mut self, batch: &StoreBatch) -> Result<(), StoreError> {
///         let copy = self.0.lock().unwrap().clone(); // The lock is let go too soon.
///         let found = batch.keys().iter().filter_map(|key| copy.get_key_value(key));
///         let writes = batch.apply(SystemTime::now(), found)?;
///         self.0.lock().unwrap().extend(writes.into_iter().map(|it| (it.key.into(), it.value)));
///         Ok(())
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let store = Careless::default();
/// let error = check_store(store.clone(), store).await.unwrap_err();
/// assert!(error.to_string().contains("loses updates"));
/// # }
/// ```
pub async fn check_store<S: Store>(one: S, another: S) -> Result<(), Error> {
    let start = |store: S| StoreThread::start(name_of(&store), Box::new(store), PATIENCE);
    let prefix = format!("check-{:016x}:", fastrand::u64(..));
    let pair = Pair { one: start(one)?, another: start(another)?, prefix };
    // Off the caller's runtime, whose clock may be paused.
    let checks = remote::runtime()?.spawn(async move {
        pair.keeps_every_write().await?;
        pair.keeps_keys_apart_and_values_whole().await?;
        pair.loses_no_update().await?;
        pair.keeps_values_until_they_expire().await
    });
    checks.await.map_err(|cause| Error::unavailable(format!("the check stopped: {cause}")))?
}

struct Pair {
    one: StoreThread,
    another: StoreThread,
    prefix: String,
}

type Values = Vec<Vec<u8>>;

impl Pair {
    async fn keeps_every_write(&self) -> Result<(), Error> {
        let keys = self.keys((0..MOST_KEYS).map(|number| format!("many:{number}")));
        let mut expected: Values = vec![Vec::new(); keys.len()];
        self.require(self.read(&keys).await?.1 == expected, "finds a value for a new key")?;
        // Fewer keys are written each time, and the others must stay as they are.
        for step in 1..=2 {
            let value = move |index: usize| vec![index as u8; 4 - step];
            let written = (0..keys.len()).step_by(step);
            written.clone().for_each(|index| expected[index] = value(index));
            self.write(&keys, written.map(|index| (index, value(index), 5 * MINUTE))).await?;
            let is_whole = self.read(&keys).await?.1 == expected;
            self.require(is_whole, "writes only some of a batch's keys, or changes others")?;
        }
        self.remove(&keys).await?;
        let is_gone = self.read(&keys).await?.1.iter().all(Vec::is_empty);
        self.require(is_gone, "keeps an old value where an empty one was written")
    }

    async fn keeps_keys_apart_and_values_whole(&self) -> Result<(), Error> {
        let longest = |end| format!("{end:->width$}", width = LONGEST_KEY - self.prefix.len());
        let punctuation = ('!'..='~').collect();
        let keys = self.keys(["a".into(), "A".into(), longest('x'), longest('y'), punctuation]);
        let bytes = |length: usize| (0..length).map(|index| index as u8).collect();
        let values: Values = [1, 2, 256, 257, LONGEST_VALUE].map(bytes).into();
        let writes =
            values.iter().enumerate().map(|(index, value)| (index, value.clone(), 5 * MINUTE));
        self.write(&keys, writes).await?;
        let is_whole = self.read(&keys).await?.1 == values;
        self.require(
            is_whole,
            "confuses long keys or letter case, or alters a binary or long value",
        )
    }

    /// Both look at two keys, and each writes its own only if neither has been written. If both do, they
    /// overlapped. In some races it is the same key, and in some the keys have values already.
    async fn loses_no_update(&self) -> Result<(), Error> {
        const CLAIMED: &[u8] = b"claimed";
        for race in 0..RACES {
            let keys = self.keys(["a", "b"].map(|key| format!("race:{race}:{key}")));
            if race % 2 == 1 {
                self.write(&keys, (0..2).map(|index| (index, b"free".into(), MINUTE))).await?;
            }
            let claim = |key_index| {
                move |_, found: &[&[u8]]| {
                    std::thread::sleep(OVERLAP);
                    let is_free = !found.contains(&CLAIMED);
                    let claim = Change { key_index, value: CLAIMED.into(), lifetime: MINUTE };
                    (is_free.then_some(claim).into_iter().collect(), is_free)
                }
            };
            let first = self.one.update(keys.clone(), claim(0));
            let second = self.another.update(keys, claim(race / 2 % 2));
            let (first, second) = try_join(first, second).await?;
            self.require(first != second, "loses updates: two ran on the same keys at once")?;
        }
        Ok(())
    }

    /// The lifetimes are spread over a second, so that rounding an expiry down shows.
    async fn keeps_values_until_they_expire(&self) -> Result<(), Error> {
        let lifetimes = [1_000, 1_250, 1_500, 1_750].map(|millis| millis * MILLISECOND);
        let lifetimes = [&lifetimes[..], &[36_525 * DAY]].concat();
        let keys = self.keys((0..lifetimes.len()).map(|number| format!("expiring:{number}")));
        // The second write must replace the expiry too.
        self.write(&keys, (0..keys.len()).map(|index| (index, vec![1], 300 * MILLISECOND))).await?;
        let writes =
            lifetimes.iter().enumerate().map(|(index, &lifetime)| (index, vec![2], lifetime));
        let (written, started) = (self.write(&keys, writes).await?, Instant::now());
        let is_near = written.abs_diff(clock::since_epoch(SystemTime::now())) < HOUR;
        self.require(is_near, "gives a time that is over an hour from this machine's")?;

        let (mut now, mut values) = self.read(&keys).await?;
        while now < written + lifetimes[3] {
            self.require(started.elapsed() < PATIENCE, "gives a time that stands still")?;
            tokio::time::sleep(Duration::from_millis(25)).await;
            // A value is judged by the time of the next reading, which is surely after it was missed.
            let earlier = std::mem::take(&mut values);
            (now, values) = self.read(&keys).await?;
            let is_kept =
                |(value, lifetime): (&Vec<u8>, _)| value == &[2] || now >= written + lifetime;
            self.require(earlier.iter().zip(&lifetimes).all(is_kept), "expires values early")?;
        }
        self.remove(&keys).await
    }

    fn keys(&self, names: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut keys: Vec<_> = names.into_iter().map(|name| self.prefix.clone() + &name).collect();
        keys.sort();
        keys
    }

    /// Writes each value with its lifetime through one store, and returns that store's time.
    async fn write(
        &self,
        keys: &[String],
        writes: impl Iterator<Item = (usize, Vec<u8>, Micros)>,
    ) -> Result<Micros, Error> {
        let change = |(key_index, value, lifetime)| Change { key_index, value, lifetime };
        let changes: Vec<_> = writes.map(change).collect();
        Ok(self.one.update(keys.to_vec(), move |now, _| (changes.clone(), now)).await?)
    }

    async fn remove(&self, keys: &[String]) -> Result<(), Error> {
        let removals = |_, found: &[&[u8]]| ((0..found.len()).map(Change::removal).collect(), ());
        Ok(self.one.update(keys.to_vec(), removals).await?)
    }

    /// The time and the values, through the other store.
    async fn read(&self, keys: &[String]) -> Result<(Micros, Values), Error> {
        let copy = |now, found: &[&[u8]]| {
            (Vec::new(), (now, found.iter().map(|it| it.to_vec()).collect()))
        };
        Ok(self.another.update(keys.to_vec(), copy).await?)
    }

    fn require(&self, holds: bool, fault: &str) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(Error::invalid(format!("{} {fault}", self.one.name))) }
    }
}
