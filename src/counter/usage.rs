//! What each algorithm provides.

use super::{Check, Counter, Summary, Ticket};
use crate::clock::Micros;
use crate::limit::Forgiveness;
use crate::quota::Quota;

/// The quota and the times under which a counter's usage is read or changed.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(super) quota: &'a Quota,
    /// When the usage was last changed.
    pub(super) written: Micros,
    /// The later of now and `written`, so that time going backwards grants nothing.
    pub(super) at: Micros,
}

/// An algorithm's record of what a key has used.
pub(crate) trait Usage {
    /// The whole units in use. Without a charge, this never rises as time passes.
    fn used(&self, context: Context<'_>) -> u64;

    /// Whether at most `units` are in use.
    #[inline]
    fn is_within(&self, units: u64, context: Context<'_>) -> bool {
        self.used(context) <= units
    }

    /// The first instant at which at most `units` are in use. Asked only if more are now.
    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros;
}

/// A whole record, which unlike a [`Summary`] can be changed. The default has nothing used.
pub(crate) trait Chargeable: Usage + Default {
    /// Adds `units`, whether or not they fit. Changing `generation` voids the earlier receipts.
    fn take(&mut self, units: u64, generation: &mut u32, context: Context<'_>);

    /// Returns up to `units` of the charge that `ticket` stands for.
    fn give_back(&mut self, units: u64, ticket: &Ticket, context: Context<'_>);

    /// Drops what is over the quota, if that is to be forgiven.
    #[inline]
    fn forgive(&mut self, _: Forgiveness, _generation: &mut u32, _: Context<'_>) {}

    /// Whether this is as good as new, so that forgetting it would change no decision.
    fn has_expired(&self, context: Context<'_>) -> bool {
        self.is_within(0, context)
    }

    /// Enough to say what is used, when it is whole again, and when `unmet_need` would fit.
    fn summary(&self, unmet_need: u64, context: Context<'_>) -> Summary;
}

impl<U: Chargeable> Counter<U> {
    /// To be called between reading the counter and judging the check.
    #[inline]
    pub(crate) fn forgive(&mut self, check: &Check<'_>) {
        if let Some(forgiveness) = check.forgiveness() {
            let context = self.context(check.quota(), self.written);
            self.usage.forgive(forgiveness, &mut self.generation, context);
        }
    }
}

#[inline]
pub(super) fn product(a: u64, b: u64) -> u128 {
    u128::from(a) * u128::from(b)
}

/// Rounds down and saturates. Most dividends fit the processor's own division, which is far faster.
#[inline]
pub(super) fn quotient(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor)).unwrap_or(u64::MAX),
    }
}
