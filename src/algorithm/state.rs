//! The tally of whichever algorithm a counter uses.

use super::{FixedWindow, Moment, SlidingLog, SlidingWindow, Tally, TokenBucket};
use crate::clock::Micros;
use crate::decision::Ticket;
use crate::quota::Algorithm;

#[derive(Debug)]
pub(crate) enum State {
    TokenBucket(TokenBucket),
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    SlidingLog(Box<SlidingLog>),
}

impl State {
    pub(super) fn new(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::TokenBucket => Self::TokenBucket(TokenBucket::default()),
            Algorithm::FixedWindow | Algorithm::AlignedWindow => {
                Self::FixedWindow(FixedWindow::default())
            }
            Algorithm::SlidingWindow => Self::SlidingWindow(SlidingWindow::default()),
            Algorithm::SlidingLog => Self::SlidingLog(Box::default()),
        }
    }
}

macro_rules! forward {
    ($state:ident.$method:ident($($argument:ident),*)) => {
        match $state {
            State::TokenBucket(tally) => tally.$method($($argument),*),
            State::FixedWindow(tally) => tally.$method($($argument),*),
            State::SlidingWindow(tally) => tally.$method($($argument),*),
            State::SlidingLog(tally) => tally.$method($($argument),*),
        }
    };
}

impl Tally for State {
    fn used(&self, moment: Moment<'_>) -> u64 {
        forward!(self.used(moment))
    }

    fn is_within(&self, units: u64, moment: Moment<'_>) -> bool {
        forward!(self.is_within(units, moment))
    }

    fn falls_to(&self, units: u64, moment: Moment<'_>) -> Micros {
        forward!(self.falls_to(units, moment))
    }

    fn take(&mut self, units: u64, generation: &mut u32, moment: Moment<'_>) {
        forward!(self.take(units, generation, moment));
    }

    fn give_back(&mut self, units: u64, ticket: &Ticket, moment: Moment<'_>) {
        forward!(self.give_back(units, ticket, moment));
    }

    fn expires(&self, period: Micros, written: Micros) -> Micros {
        forward!(self.expires(period, written))
    }

    fn total(&self) -> u64 {
        forward!(self.total())
    }
}
