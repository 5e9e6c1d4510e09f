//! One limit's top keys, as one thread has seen them.
//!
//! The refused are counted by Space-Saving: on a full board a new key takes the place of the lowest, and
//! inherits its rank. So a key with more than one refusal in [`REFUSED`] is always there. What a key
//! inherits only keeps it on the board, and is never reported as its own.

use std::collections::HashMap;

use crate::identity::{Fingerprint, Key, KeyOrId};

const REFUSED: usize = 128;
const FULLEST: usize = 64;
/// Of a longer key only the id is kept, so that long keys cannot grow a board.
const MAX_KEY_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Board {
    refused: Ranking<REFUSED>,
    fullest: Ranking<FULLEST>,
}

#[derive(Clone)]
pub(super) struct Kept {
    pub(super) key: KeyOrId,
    pub(super) refused: u64,
    pub(super) share_used: f64,
}

/// Three lists in one order, since a search reads only one of the first two.
#[derive(Default)]
struct Ranking<const PLACES: usize> {
    fingerprints: Vec<Fingerprint>,
    ranks: Vec<u64>,
    kept: Vec<Kept>,
}

impl Board {
    pub(super) fn note(&mut self, key: &Key, refusals: u64, share_used: f64) {
        if refusals > 0 {
            let place = self.refused.place_of(key).unwrap_or_else(|| self.refused.admit(key));
            let kept = &mut self.refused.kept[place];
            self.refused.ranks[place] += refusals;
            kept.refused += refusals;
            kept.share_used = kept.share_used.max(share_used);
        } else if share_used > 0.0 {
            // The bits of positive floats are in the same order as their values.
            let (fullest, rank) = (&mut self.fullest, share_used.to_bits());
            let place = match fullest.place_of(key) {
                Some(place) => place,
                None if fullest.rank_to_beat() < rank => fullest.admit(key),
                None => return,
            };
            fullest.ranks[place] = fullest.ranks[place].max(rank);
            fullest.kept[place].share_used = f64::from_bits(fullest.ranks[place]);
        }
    }

    pub(super) fn add_to(&self, sums: &mut HashMap<Fingerprint, Kept>) {
        for (&fingerprint, kept) in self.refused.entries().chain(self.fullest.entries()) {
            let sum =
                sums.entry(fingerprint).or_insert_with(|| Kept { refused: 0, ..kept.clone() });
            sum.refused += kept.refused;
            sum.share_used = sum.share_used.max(kept.share_used);
        }
    }
}

impl<const PLACES: usize> Ranking<PLACES> {
    fn place_of(&self, key: &Key) -> Option<usize> {
        self.fingerprints.iter().position(|&it| it == key.fingerprint())
    }

    /// The lowest rank, or 0 while there is a free place.
    fn rank_to_beat(&self) -> u64 {
        let lowest = self.ranks.iter().copied().min().unwrap_or(0);
        if self.ranks.len() < PLACES { 0 } else { lowest }
    }

    /// Gives the key a free place or else the lowest, whose rank stays.
    fn admit(&mut self, key: &Key) -> usize {
        let is_short = key.framed().len() <= MAX_KEY_BYTES;
        let name = if is_short { KeyOrId::Key(key.clone()) } else { KeyOrId::Id(key.id()) };
        let (kept, lowest) = (Kept { key: name, refused: 0, share_used: 0.0 }, self.rank_to_beat());
        match self.ranks.iter().position(|&rank| rank == lowest) {
            Some(place) => {
                (self.fingerprints[place], self.kept[place]) = (key.fingerprint(), kept);
                place
            }
            None => {
                self.fingerprints.push(key.fingerprint());
                self.ranks.push(0);
                self.kept.push(kept);
                self.kept.len() - 1
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&Fingerprint, &Kept)> {
        self.fingerprints.iter().zip(&self.kept)
    }
}
