//! The most refused and the fullest keys of each limit, over the last minutes, in fixed memory.
//!
//! Each thread has a *stripe* of its own, with a [`board`] for each limit, so a flood's threads share no
//! lock. A reader adds the stripes up. A thread that decides very fast notes only a [`sample`].

mod board;
mod sample;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{cell::Cell, cmp::Reverse, mem};

use board::{Board, Kept};
use sample::{Load, Skipping};

use crate::clock::{Clock, MINUTE, Micros};
use crate::counter::{Origin, Status};
use crate::decision::Outcome;
use crate::identity::{Fingerprint, KeyId, KeyOrId, Name};

/// The boards start anew this often, and the last ones are kept as long again.
const ROUND: Micros = 5 * MINUTE;
const STRIPES: usize = 64;
/// In one stripe and round. Later limits go unnoted.
const MAX_LIMITS: usize = 256;
/// How many of the most refused are listed for a limit, and how many of the fullest.
const LISTED: usize = 50;

thread_local! {
    /// It is out of range until the thread first notes a decision.
    static OWN_STRIPE: Cell<usize> = const { Cell::new(STRIPES) };
}

/// One of a limit's most refused or fullest keys, from [`Limiter::top_keys`](crate::Limiter::top_keys).
///
/// With the `serde` feature it is written with these fields, which reveals the key.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TopKey {
    /// The limit's name.
    pub limit: String,
    /// The key or, if it is over 256 bytes, only its id.
    pub key: KeyOrId,
    /// The key's id.
    pub id: KeyId,
    /// How many of its requests the limit refused or, as a shadow, would have.
    pub refused: u64,
    /// The most of its quota that it was seen to have in use, where 1 is all.
    pub share_used: f64,
}

#[cfg(feature = "serde")]
impl serde::Serialize for TopKey {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeStruct;

        let mut fields = serializer.serialize_struct("TopKey", 5)?;
        fields.serialize_field("limit", &self.limit)?;
        fields.serialize_field("key", &self.key)?;
        fields.serialize_field("id", &self.id.to_string())?;
        fields.serialize_field("refused", &self.refused)?;
        fields.serialize_field("share_used", &self.share_used)?;
        fields.end()
    }
}

pub(crate) struct TopKeys {
    stripes: Box<[Stripe; STRIPES]>,
    clock: Clock,
}

/// Aligned so that no two share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Stripe {
    skipping: Skipping,
    rounds: Mutex<Rounds>,
}

#[derive(Default)]
struct Rounds {
    /// The present one's, counted from the Unix epoch.
    number: u64,
    present: Boards,
    last: Boards,
    load: Load,
}

type Boards = HashMap<Name, Board, foldhash::fast::RandomState>;

impl TopKeys {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { stripes: Box::new(std::array::from_fn(|_| Stripe::default())), clock }
    }

    /// Whether a decision is to be [noted](Self::note). It is to be asked once for each.
    #[inline]
    pub(crate) fn wants(&self, statuses: &[Status]) -> bool {
        let skips =
            |now| self.stripes.get(OWN_STRIPE.get()).is_some_and(|it| it.skipping.skips(now));
        statuses.first().is_some_and(|first| !skips(first.now))
    }

    pub(crate) fn note(&self, outcomes: &[Outcome]) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        if OWN_STRIPE.get() == STRIPES {
            OWN_STRIPE.set(THREADS.fetch_add(1, Relaxed) % STRIPES);
        }
        let own = OWN_STRIPE.get();
        // Its own stripe is busy only if it is being read, or there are more threads than stripes.
        let mut in_turn = self.stripes[own..].iter().chain(&self.stripes[..own]);
        let free = in_turn.find_map(|stripe| stripe.rounds.try_lock().ok());
        let mut rounds = free.unwrap_or_else(|| self.stripes[own].lock());
        rounds.advance(self.clock.steady_now());
        let skipped = rounds.load.decisions_to_skip();
        self.stripes[own].skipping.start(skipped, outcomes[0].status.now);

        // A refusal for an outage is not the client's doing.
        for outcome in outcomes.iter().filter(|it| it.status.origin != Origin::Uncounted) {
            let Outcome { name, status, .. } = outcome;
            let boards = &mut rounds.present;
            let board = match (boards.len() < MAX_LIMITS, boards.get_mut(name)) {
                (_, Some(board)) => board,
                (true, None) => boards.entry(name.clone()).or_default(),
                (false, None) => continue,
            };
            let refusals = if status.fits { 0 } else { 1 + u64::from(skipped) };
            board.note(&outcome.key(), refusals, share_used(status));
        }
    }

    /// The most refused first, and then the fullest.
    pub(crate) fn list(&self) -> Vec<TopKey> {
        let mut limits = HashMap::<Name, HashMap<Fingerprint, Kept>>::new();
        for stripe in self.stripes.iter() {
            let mut rounds = stripe.lock();
            rounds.advance(self.clock.steady_now());
            for (name, board) in rounds.present.iter().chain(&rounds.last) {
                board.add_to(limits.entry(name.clone()).or_default());
            }
        }
        let mut all: Vec<_> = limits.into_iter().flat_map(listed).collect();
        all.sort_by(|one, other| {
            let by_share = other.share_used.total_cmp(&one.share_used);
            let by_name = || (&one.limit, one.id.number()).cmp(&(&other.limit, other.id.number()));
            other.refused.cmp(&one.refused).then(by_share).then_with(by_name)
        });
        all
    }
}

fn listed((name, keys): (Name, HashMap<Fingerprint, Kept>)) -> impl Iterator<Item = TopKey> {
    let mut keys: Vec<_> = keys.into_values().collect();
    keys.sort_by_key(|kept| Reverse(kept.refused));
    let refused = keys.partition_point(|kept| kept.refused > 0).min(LISTED);
    keys[refused..].sort_by(|one, other| other.share_used.total_cmp(&one.share_used));
    keys.into_iter().take(refused + LISTED).map(move |Kept { key, refused, share_used }| TopKey {
        limit: name.as_str().to_owned(),
        id: key.id(),
        key,
        refused,
        share_used,
    })
}

/// How much of its quota a counter has in use, where 1 is all. Debt takes it higher.
pub(crate) fn share_used(status: &Status) -> f64 {
    match status.quota.capacity {
        0 => 1.0,
        capacity => status.used() as f64 / capacity as f64,
    }
}

impl Stripe {
    fn lock(&self) -> MutexGuard<'_, Rounds> {
        self.rounds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Rounds {
    fn advance(&mut self, now: Micros) {
        let number = now / ROUND;
        if number != self.number {
            let ended = mem::take(&mut self.present);
            self.last = if number == self.number + 1 { ended } else { Boards::default() };
            self.number = number;
        }
    }
}
