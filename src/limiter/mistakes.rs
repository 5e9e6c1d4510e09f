//! Warns of uses of a limiter that work, but do not limit as their author meant.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use super::Limiter;
use super::unkept::Tallies;
use crate::counter::{Check, Op};
use crate::identity::Fingerprint;
use crate::limit::{Charge, Limit};
use crate::quota::Quota;
use crate::settings::Declaration;

/// A layer's hold on the names of its rules. Dropping it frees them.
#[derive(Debug)]
pub(crate) struct Claim {
    _declared: Declaration,
    _claimed: Vec<Arc<Claimed>>,
}

#[derive(Debug)]
pub(super) struct Mistakes {
    /// By each limit's fingerprint, which is the same exactly when two rules share counters.
    claimed: Mutex<HashMap<Fingerprint, Weak<Claimed>>>,
    never_charged: Once,
    never_held: Once,
    pub(super) unkept: Tallies,
}

/// Every layer that has the rule at this quota holds it.
#[derive(Debug)]
struct Claimed {
    quota: Quota,
    has_warned: AtomicBool,
}

impl Default for Mistakes {
    fn default() -> Self {
        Self {
            claimed: Mutex::default(),
            never_charged: Once::new(),
            never_held: Once::new(),
            unkept: Tallies::default(),
        }
    }
}

impl Mistakes {
    /// For a call that returns no hold. Admitting it would limit nothing, so its checks in flight are made
    /// ones that never fit.
    #[inline]
    pub(super) fn refuse_unheld(&self, checks: &mut [Check<'_>]) {
        for check in checks {
            if check.holds() > 0 {
                check.op = Op::NEVER_FITS;
                self.report_unheld(check.limit);
            }
        }
    }

    #[cold]
    fn report_unheld(&self, limit: &Limit) {
        self.never_held.call_once(|| {
            tracing::error!(
                target: "tower_quota",
                limit = limit.name(),
                "a check or a charge cannot hold units in flight, so it is denied; call `hold`, \
                 `reserve` or `acquire`, and keep what it returns"
            );
        });
    }

    #[inline]
    pub(super) fn warn_if_never_charged(&self, charges: &[Charge]) {
        if let Some(charge) = charges.iter().find(|it| it.afterwards || it.is_metered) {
            self.never_charged.call_once(|| {
                tracing::warn!(
                    target: "tower_quota",
                    limit = charge.limit.name(),
                    "a check issues no receipt, so a charge that is to be made afterwards or metered \
                     never will be; call `reserve`, or `peek_all` if only the answer is wanted"
                );
            });
        }
    }
}

impl Limiter {
    /// Notes a layer's limits, and warns if another layer counts on the same counters under another
    /// quota. Equal quotas are taken for a budget that is shared on purpose.
    pub(crate) fn claim<'a>(
        &self,
        limits: impl Iterator<Item = &'a Limit>,
        known: Declaration,
    ) -> Claim {
        let mut own = Vec::new();
        let mut claimed = self.0.mistakes.claimed.lock().unwrap_or_else(PoisonError::into_inner);
        // Only when the map would grow, so that building many layers stays linear.
        if claimed.len() == claimed.capacity() {
            claimed.retain(|_, held| held.strong_count() > 0);
        }
        for limit in limits {
            match claimed.get(&limit.fingerprint).and_then(Weak::upgrade) {
                Some(held) if held.quota == limit.quota => own.push(held),
                Some(held) if held.has_warned.swap(true, Relaxed) => {}
                Some(held) => {
                    tracing::warn!(
                        target: "tower_quota",
                        rule = limit.name(),
                        "two layers on one limiter each have this rule, at {} and at {}, so they \
                         share counters and neither quota holds; give each rule its own name",
                        held.quota,
                        limit.quota,
                    );
                }
                None => {
                    let held = Arc::new(Claimed { quota: limit.quota, has_warned: false.into() });
                    claimed.insert(limit.fingerprint, Arc::downgrade(&held));
                    own.push(held);
                }
            }
        }
        Claim { _declared: known, _claimed: own }
    }
}
