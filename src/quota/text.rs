//! The text form of a quota: `LIMIT/PERIOD [burst N] [ALGORITHM]`, `LIMIT in flight`, or a calendar's.

use std::{fmt, str::FromStr, time::Duration};

use super::calendar_text::{self, Clauses, is_separator};
use super::number::Number;
use super::{Algorithm, Quota};
use crate::clock::{DAY, HOUR, MILLISECOND, MINUTE, SECOND};
use crate::error::{Error, quoted};

const MAX_TEXT_BYTES: usize = 256;
/// Enough for the longest period in nanoseconds. With more, humantime's sum can overflow and panic.
const MAX_PERIOD_DIGITS: usize = 17;
const EXAMPLES: &str = "such as 100/minute, 5/15m, \"1/10m burst 5\" or \"100/hour sliding-log\"";
/// The words that end the period, since each begins a burst or an algorithm.
const OPTION_WORDS: [&str; 5] = ["burst", "token", "fixed", "aligned", "sliding"];
/// People write `burst 0` for "no extra burst", so the burst that admits nothing has to say so.
const REFUSES_ALL: &str = "0 (refuses all)";

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_in_flight() {
            return write!(f, "{} in flight", self.limit);
        }
        if self.is_calendar() {
            return calendar_text::write(self, f);
        }
        let units = [
            (DAY, "d", "day"),
            (HOUR, "h", "hour"),
            (MINUTE, "m", "minute"),
            (SECOND, "s", "second"),
            (MILLISECOND, "ms", "ms"),
        ];
        let divides = |&(unit, ..): &(u64, &str, &str)| self.period.is_multiple_of(unit);
        let (unit, symbol, word) = units.into_iter().find(divides).unwrap_or((1, "us", "us"));
        match self.period / unit {
            1 => write!(f, "{}/{word}", self.limit)?,
            count => write!(f, "{}/{count}{symbol}", self.limit)?,
        }
        match self.algorithm {
            Algorithm::TokenBucket if self.capacity == self.limit => Ok(()),
            Algorithm::TokenBucket if self.capacity == 0 => write!(f, " burst {REFUSES_ALL}"),
            Algorithm::TokenBucket => write!(f, " burst {}", self.capacity),
            algorithm => write!(f, " {algorithm}"),
        }
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}

impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map_err(|why| Error::invalid(format!("invalid quota {}: {why}", quoted(text))))
    }
}

fn parse(text: &str) -> Result<Quota, String> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(format!("it is over {MAX_TEXT_BYTES} bytes; write one {EXAMPLES}"));
    }
    let text = text.to_lowercase();
    if let Some(quota) = in_flight(&text) {
        return quota;
    }
    let is_calendar = text.contains("calendar");
    let text = text.replace("calendar", " ");
    // The clauses go first, since a zone's name has a slash.
    let (rate, clauses) = Clauses::split_off(&text)?;
    let Some((limit, rest)) = split_rate(rate) else {
        return Err(format!("write a limit and a period, {EXAMPLES}"));
    };
    if split_rate(limit).or(split_rate(rest)).is_some() {
        return Err("a quota has one limit and one period; use one rule for each".into());
    }
    let limit = without_noun(limit);
    let Number { numerator: limit, denominator: periods } =
        Number::parse(limit, |digits| format!("{digits}/{}", rest.trim()))?;

    let options_start = OPTION_WORDS.iter().filter_map(|word| rest.find(word)).min();
    let (period_text, options) = rest.split_at(options_start.unwrap_or(rest.len()));
    let period_text = period_text.trim_matches(is_separator);
    let quota = match calendar_text::months(period_text, limit) {
        Some(months) => Quota::per_months(limit, months?),
        None => Quota::new(limit, period(period_text, limit)?.saturating_mul(periods)),
    };
    let quota = quota.map_err(|error| format!("{error}; try {limit}/1m"))?;
    if !(is_calendar || quota.is_calendar() || !clauses.is_empty()) {
        return with_options(quota, options);
    }
    if periods > 1 {
        return Err("a calendar quota's limit is a whole number, as in 5/month".into());
    }
    match OPTION_WORDS.iter().filter_map(|word| text.find(word)).min() {
        Some(start) => {
            let (_, clauses) = Clauses::split_off(&text[..start])?;
            Err(clauses.apply(quota)?.has_no_options())
        }
        None => clauses.apply(quota),
    }
}

/// `None` if the text does not speak of requests in flight.
fn in_flight(text: &str) -> Option<Result<Quota, String>> {
    let before_flight = |(before, after): (&'_ str, _)| {
        let before = before.trim_end_matches(|c: char| c.is_whitespace() || "-_".contains(c));
        Some((before.strip_suffix("in")?.to_owned(), after))
    };
    let concurrent = || text.split_once("concurrent").map(|(it, after)| (it.to_owned(), after));
    let (limit, after) = text.split_once("flight").and_then(before_flight).or_else(concurrent)?;
    let limit = without_noun(limit.trim_end_matches(['-', '_']));
    if limit.is_empty() || split_rate(limit).is_some() || !without_noun(after).is_empty() {
        return Some(Err(
            "a quota in flight is only a number, as in \"4 in flight\"; give a rate \
                         a rule of its own"
                .into(),
        ));
    }
    Some(Number::parse(limit, |digits| format!("{digits} in flight")).and_then(
        |number| match number {
            Number { numerator, denominator: 1 } => Ok(Quota::in_flight(numerator)),
            _ => Err(format!("{} is not a whole number of requests", quoted(limit))),
        },
    ))
}

fn without_noun(limit: &str) -> &str {
    let limit = limit.trim_matches(is_separator);
    let nouns = ["requests", "request", "reqs", "req", "r"];
    nouns.iter().find_map(|noun| limit.strip_suffix(noun)).unwrap_or(limit).trim()
}

/// The text before and after the word that divides a limit by a period. Of `rps`, that is `rp`.
fn split_rate(text: &str) -> Option<(&str, &str)> {
    ["/", "per", "every", "rp", "qp", "tp"].iter().find_map(|word| text.split_once(word))
}

fn period(text: &str, limit: u64) -> Result<Duration, String> {
    if text.bytes().filter(u8::is_ascii_digit).count() > MAX_PERIOD_DIGITS {
        return Err(format!("the period has too many digits; the longest is {limit}/366d"));
    }
    let implied_count = if text.starts_with(char::is_alphabetic) { "1" } else { "" };
    let spelled = format!("{implied_count}{text}")
        .replace("milliseconds", "ms")
        .replace("millisecond", "ms")
        .replace("microseconds", "us");
    humantime::parse_duration(&spelled).map_err(|_| {
        let text = quoted(text);
        format!(
            "{text} is not a period; use ms, s, m, h, d or month, as in {limit}/15m or {limit}/hour"
        )
    })
}

fn with_options(quota: Quota, options: &str) -> Result<Quota, String> {
    let (algorithm, burst) = match options.split_once("burst") {
        None => (options.to_owned(), None),
        Some((before, after)) => {
            let end = OPTION_WORDS.iter().filter_map(|word| after.find(word)).min();
            let (burst, after) = after.split_at(end.unwrap_or(after.len()));
            let burst = burst.trim_start().trim_start_matches(['=', ':']);
            (format!("{before}{after}"), Some(parse_burst(burst, quota)?))
        }
    };
    let algorithm = match algorithm.trim_matches(is_separator) {
        "" => Algorithm::default(),
        name => name.parse().map_err(|error: Error| error.to_string())?,
    };
    match (burst, quota.with_algorithm(algorithm)) {
        (None, quota) => Ok(quota),
        (Some(burst), quota) if algorithm == Algorithm::TokenBucket => Ok(quota.with_burst(burst)),
        (Some(_), quota) => Err(format!("only a token bucket has a burst; write \"{quota}\"")),
    }
}

fn parse_burst(text: &str, quota: Quota) -> Result<u64, String> {
    let text = text.trim_matches(is_separator);
    if text == REFUSES_ALL {
        return Ok(0);
    }
    match Number::parse(text, |digits| format!("burst {digits}"))? {
        Number { numerator: 0, .. } if quota.limit > 0 => Err(format!(
            "a burst is all that can be used at once, so 0 would refuse every request; write \
             \"{quota} burst 1\" for an even pace, or 0/s to refuse all"
        )),
        Number { numerator, denominator: 1 } => Ok(numerator),
        _ => Err(format!("the burst {} is not a whole number", quoted(text))),
    }
}

serde_as_text!(Quota);
