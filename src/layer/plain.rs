//! The steps of [`screen`](super::screen) that a [plain](super::rules::Rules::plain) rule needs in
//! memory. The lists and the options would cost it more than its check.

use http::request::Parts;

use super::after::AfterResponse;
use super::config::Config;
use super::rules::CheckedRule;
use super::screen::{Stop, denial, refused};
use crate::backend::{Found, MemoryCounters};
use crate::counter::{Check, Status};
use crate::identity::Key;
use crate::limit::Limit;

#[inline(always)]
pub(super) fn at_once(
    config: &Config,
    rule: &CheckedRule,
    memory: &MemoryCounters,
    request: &Parts,
    after: &mut AfterResponse,
) -> Result<(), Box<Stop>> {
    let (limit, mut key) = (&rule.limit, Key::missing());
    if !rule.find_key(request, &mut key).map_err(refused)? {
        return Ok(());
    }
    let check = Check::one_unit(limit, &key);
    let found = memory.find(&check);
    let Some(position) = found.usual_bucket(&check) else {
        return apply_out_of_line(config, memory, found, limit, &key, after);
    };
    admit_one(config, check, memory.apply_to_usual_bucket(found, position, &check), after)
}

#[inline(never)]
fn apply_out_of_line(
    config: &Config,
    memory: &MemoryCounters,
    found: Found<'_>,
    limit: &Limit,
    key: &Key,
    after: &mut AfterResponse,
) -> Result<(), Box<Stop>> {
    let check = Check::one_unit(limit, key);
    admit_one(config, check, memory.apply(found, &check), after)
}

#[inline(always)]
fn admit_one(
    config: &Config,
    check: Check<'_>,
    status: Status,
    after: &mut AfterResponse,
) -> Result<(), Box<Stop>> {
    if status.refuses() {
        return Err(refused(denial(config, &[check], &[status], 0)));
    }
    config.limiter.observe_one(check, status);
    after.headers.describe_one(&check.limit.name, status);
    Ok(())
}
