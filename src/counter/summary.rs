//! Any algorithm's usage, in a small and fixed size.

use super::sliding_log::LogSummary;
use super::{CalendarWindow, Context, FixedWindow, InFlight, SlidingWindow, TokenBucket, Usage};
use crate::clock::Micros;

/// The usage that a [`Status`](super::Status) carries. Only a log's is less than the whole.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Summary {
    TokenBucket(TokenBucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    SlidingLog(LogSummary),
    InFlight(InFlight),
    Calendar(CalendarWindow),
}

impl super::Counter<Summary> {
    /// Does here what a backend did with a lone check, given its verdict. A log's summary is too
    /// little for that, and stays as it is.
    pub(crate) fn replay(
        &mut self,
        check: &super::Check<'_>,
        fits: bool,
        now: Micros,
    ) -> super::Status {
        macro_rules! applied {
            ($variant:ident($usage:ident)) => {{
                let mut counter = self.with_usage($usage);
                counter.apply(check, fits, fits, now);
                counter.with_usage(Summary::$variant(counter.usage))
            }};
        }
        *self = match self.usage {
            Summary::TokenBucket(usage) => applied!(TokenBucket(usage)),
            Summary::FixedWindow(usage) => applied!(FixedWindow(usage)),
            Summary::SlidingWindow(usage) => applied!(SlidingWindow(usage)),
            Summary::Calendar(usage) => applied!(Calendar(usage)),
            Summary::SlidingLog(_) | Summary::InFlight(_) => *self,
        };
        super::Status::new(check, fits, *self, now)
    }
}

macro_rules! forward {
    ($summary:ident.$method:ident($($argument:ident),*)) => {
        match $summary {
            Summary::TokenBucket(usage) => usage.$method($($argument),*),
            Summary::FixedWindow(usage) => usage.$method($($argument),*),
            Summary::SlidingWindow(usage) => usage.$method($($argument),*),
            Summary::SlidingLog(usage) => usage.$method($($argument),*),
            Summary::InFlight(usage) => usage.$method($($argument),*),
            Summary::Calendar(usage) => usage.$method($($argument),*),
        }
    };
}

impl Usage for Summary {
    #[inline]
    fn used(&self, context: Context<'_>) -> u64 {
        forward!(self.used(context))
    }

    #[inline]
    fn is_within(&self, units: u64, context: Context<'_>) -> bool {
        forward!(self.is_within(units, context))
    }

    #[inline]
    fn falls_to(&self, units: u64, context: Context<'_>) -> Micros {
        forward!(self.falls_to(units, context))
    }
}
