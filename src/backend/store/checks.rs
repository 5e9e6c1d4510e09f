//! Runs a batch's requests in order. Each value is read once before them, and written once after.
//!
//! This is the twin of `lua/batch.lua`.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::batch::Change;
use super::in_flight::Holders;
use super::rate::Rate;
use super::value::Value;
use crate::backend::remote::{Answers, Reply, Request, Settings, stored_key};
use crate::clock::{Clock, Micros};
use crate::counter::{CalendarWindow, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use crate::counter::{Check, OwnedCheck};
use crate::quota::{Algorithm, Quota};

pub(crate) struct BatchChecks {
    requests: Vec<Request>,
    /// For each check of each request, in order, where its key stands among the batch's.
    key_indices: Vec<usize>,
    supplied_clock: Option<Clock>,
}

/// A counter that has been read.
struct Open {
    value: Box<dyn Value>,
    /// `None` until a check changes it.
    expires: Option<Micros>,
}

impl BatchChecks {
    /// Also returns the batch's keys.
    pub(crate) fn new(requests: &[Request], settings: &Settings) -> (Vec<String>, Self) {
        let checks = || requests.iter().flatten().map(OwnedCheck::as_check);
        // A digest is worth computing only once for a hot key.
        let mut keys = HashMap::with_capacity_and_hasher(
            requests.len(),
            foldhash::fast::RandomState::default(),
        );
        for check in checks() {
            keys.entry(check.counter()).or_insert_with(|| {
                stored_key(&settings.prefix, check.key.id(), check.limit.name(), check.quota())
            });
        }
        let mut keys: Vec<_> = keys.into_iter().map(|(counter, key)| (key, counter)).collect();
        keys.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        let indices: HashMap<_, _, foldhash::fast::RandomState> =
            keys.iter().enumerate().map(|(index, (_, counter))| (*counter, index)).collect();

        let key_indices = checks().map(|check| indices[&check.counter()]).collect();
        let (requests, supplied_clock) = (requests.to_vec(), settings.supplied_clock.clone());
        (
            keys.into_iter().map(|(key, _)| key).collect(),
            Self { requests, key_indices, supplied_clock },
        )
    }

    pub(crate) fn run(&self, store_now: Micros, stored: &[&[u8]]) -> (Vec<Change>, Reply) {
        let now = self.supplied_clock.as_ref().map_or(store_now, Clock::now);
        let mut counters = Counters { stored, open: stored.iter().map(|_| None).collect(), now };
        let mut key_indices = self.key_indices.iter().copied();
        let answers = self.requests.iter().map(|request| {
            let checks = request.iter().map(OwnedCheck::as_check).zip(&mut key_indices);
            counters.run_together(&checks.collect::<SmallVec<[_; 4]>>())
        });
        let answers = answers.collect();
        let changes =
            counters.changes(self.supplied_clock.as_ref().map_or(0, Clock::expiry_margin));
        let has_written = !changes.is_empty();
        (changes, Reply { answers, has_written })
    }
}

/// The batch's counters, in the order of their keys.
struct Counters<'a> {
    stored: &'a [&'a [u8]],
    open: Vec<Option<Open>>,
    now: Micros,
}

impl Counters<'_> {
    /// All are judged before any is applied, so that a denial by one charges none.
    fn run_together(&mut self, checks: &[(Check<'_>, usize)]) -> Answers {
        let (now, mut admitted, mut verdicts) = (self.now, true, SmallVec::<[bool; 4]>::new());
        for (check, index) in checks {
            let fits = self.open(check, *index).value.fits(check, now);
            admitted &= fits || check.limit.shadow;
            verdicts.push(fits);
        }
        let apply = |((check, index), fits): (&(Check<'_>, usize), bool)| {
            let Open { value, expires } = self.open(check, *index);
            let (status, new_expiry) = value.apply(check, fits, admitted, now);
            *expires = new_expiry.or(*expires);
            Ok(status)
        };
        checks.iter().zip(verdicts).map(apply).collect()
    }

    fn open(&mut self, check: &Check<'_>, index: usize) -> &mut Open {
        self.open[index].get_or_insert_with(|| Open {
            value: read(self.stored[index], check.quota(), self.now),
            expires: None,
        })
    }

    fn changes(self, expiry_margin: Micros) -> Vec<Change> {
        let change = |(key_index, open): (usize, Option<Open>)| {
            let Open { value, expires } = open?;
            match expires?.saturating_sub(self.now) {
                0 => (!self.stored[key_index].is_empty()).then(|| Change::removal(key_index)),
                left => {
                    let lifetime = left.saturating_add(expiry_margin);
                    Some(Change { key_index, value: value.to_bytes(), lifetime })
                }
            }
        };
        self.open.into_iter().enumerate().filter_map(change).collect()
    }
}

/// A value that is missing or damaged reads as a new counter.
pub(super) fn read(bytes: &[u8], quota: &Quota, now: Micros) -> Box<dyn Value> {
    let read = match quota.algorithm {
        Algorithm::TokenBucket => Rate::<TokenBucket>::read,
        Algorithm::FixedWindow | Algorithm::AlignedWindow => Rate::<FixedWindow>::read,
        Algorithm::SlidingWindow => Rate::<SlidingWindow>::read,
        Algorithm::SlidingLog => Rate::<SlidingLog>::read,
        Algorithm::Calendar => Rate::<CalendarWindow>::read,
        Algorithm::InFlight => return Box::new(Holders::read(bytes, now)),
    };
    read(bytes, quota, now)
}
