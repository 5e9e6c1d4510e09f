//! Whether an answer is the latest word on its counter.
//!
//! Each caller's own task passes its answer to the fallback, and tasks run in any order. Were the last
//! answer to be passed taken for the latest, a burst that had spent the quota could leave the fallback with
//! nearly all of it. So questions are numbered, and an answer that has been overtaken may only raise the
//! fallback's count.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::identity::Fingerprint;

/// Counters that share a stripe overtake each other, which errs towards refusing until their next answers.
const STRIPES: usize = 1_024;

#[derive(Debug)]
pub(crate) struct AnswerOrder {
    questions: AtomicU64,
    /// For each stripe, the latest question that has been answered.
    latest: Box<[AtomicU64]>,
}

/// A question's place in the order of asking.
#[derive(Clone, Copy)]
pub(crate) struct QuestionNumber(u64);

impl AnswerOrder {
    pub(super) fn new() -> Self {
        Self { questions: 0.into(), latest: (0..STRIPES).map(|_| 0.into()).collect() }
    }

    /// To be called just before the question is queued.
    pub(crate) fn number_a_question(&self) -> QuestionNumber {
        QuestionNumber(self.questions.fetch_add(1, SeqCst))
    }

    /// Notes that the question has been answered, and returns whether nothing had overtaken it.
    pub(crate) fn is_latest(&self, counter: Fingerprint, question: QuestionNumber) -> bool {
        self.latest[counter.0[0] as usize % STRIPES].fetch_max(question.0, SeqCst) <= question.0
    }

    /// For a charge that the answers which are on their way may know nothing of.
    pub(crate) fn overtake_all(&self, counter: Fingerprint) {
        self.is_latest(counter, self.number_a_question());
    }
}
