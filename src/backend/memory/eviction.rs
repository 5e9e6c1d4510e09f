//! Which counter goes when the table is full.
//!
//! The counter that has just left [probation](super::probation) competes with a sample of older ones,
//! and the one that is [worth](Worth) least goes. So a flood evicts its own keys.

use super::budget::Budget;
use super::now::Now;
use super::shard::Shard;
use crate::counter::Worth;

/// How many neighbours compete.
const SAMPLE: usize = 16;
/// How many compete if the best choice so far is a spent counter, which is one that refuses its key.
const WIDE_SAMPLE: usize = 256;
/// A spent counter is evicted only for one that is worth this many times as much. Between two spent
/// counters of one quota, the newer is always worth a little more, and it may belong to a flood.
const FAR_MORE: f32 = 16.0;

#[derive(Clone, Copy)]
struct Candidate {
    position: usize,
    /// `None` if it has expired.
    worth: Option<Worth>,
}

impl Candidate {
    fn of(shard: &mut Shard, position: usize, now: Now) -> Self {
        Self { position, worth: shard.storage.worth(&shard.table.slots[position], now) }
    }

    /// Whether this older counter is to go in place of `chosen`.
    fn goes_before(self, chosen: Self) -> bool {
        match (self.worth, chosen.worth) {
            (None, _) => true,
            (_, None) => false,
            // A flood of one-off keys must not free a spent one, however long their quota.
            (Some(own), Some(chosen)) if own.is_spent => {
                !chosen.is_one_unit && own.weight * FAR_MORE < chosen.weight
            }
            (Some(own), Some(chosen)) => {
                own.weight <= chosen.weight || (chosen.is_spent && own.is_one_unit)
            }
        }
    }
}

/// Removes one of a sample, or the counter at `graduate`, which has just left probation. Returns false
/// if every counter in the shard is on probation.
pub(super) fn evict(shard: &mut Shard, graduate: Option<usize>, now: Now, budget: &Budget) -> bool {
    let mut victim = graduate.map(|position| Candidate::of(shard, position, now));
    let mut position = fastrand::usize(..shard.table.slots.len().max(1));
    let mut sampled = 0;
    for _ in 0..shard.table.slots.len() {
        position = shard.table.after(position);
        let slot = &shard.table.slots[position];
        if slot.is_empty() || slot.newcomer_mark.is_some() {
            continue;
        }
        let older = Candidate::of(shard, position, now);
        let chosen = victim.filter(|&chosen| !older.goes_before(chosen)).unwrap_or(older);
        victim = Some(chosen);
        sampled += 1;
        if sampled >= if chosen.worth.is_some_and(|it| it.is_spent) { WIDE_SAMPLE } else { SAMPLE }
        {
            break;
        }
    }

    let Some(victim) = victim else { return false };
    if victim.worth.is_some() {
        budget.count_eviction();
    }
    shard.remove(victim.position, budget);
    true
}
