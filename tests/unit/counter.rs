//! The edges of the arithmetic that no one call of the API shows. Times are seconds from midnight.

use std::time::Duration;

use futures_util::FutureExt;

use super::bytes::{EXACT, read_counter, read_number};
use super::*;
use crate::clock::{DAY, SECOND, since_epoch};
use crate::limit::Forgiveness;
use crate::quota::{MAX_USED, Window};
use crate::{Charge, Key, Limit, Limiter, ManualClock, MemoryBackend};

fn limit(quota: &str) -> Limit {
    Limit::new("limit", quota.parse().unwrap()).unwrap()
}

fn time(seconds: u64) -> Micros {
    since_epoch(ManualClock::new().now()) + seconds * SECOND
}

/// The answer to a peek for `cost`, at `now` and after these charges at these times.
fn peek(quota: &str, charges: &[(u64, u64)], now: u64, cost: u64) -> Status {
    let (clock, limit) = (ManualClock::new(), limit(quota));
    let (limiter, start) = (Limiter::new(MemoryBackend::new().clock(clock.clone())), clock.now());
    for &(at, units) in charges {
        clock.set(start + Duration::from_secs(at));
        limiter.charge(&limit, 0, units).now_or_never().unwrap();
    }
    clock.set(start + Duration::from_secs(now));
    let decision = limiter.peek_all([Charge::new(&limit, 0).cost(cost)]).now_or_never().unwrap();
    decision.outcomes()[0].status
}

fn status(quota: &str, charges: &[(u64, u64)], now: u64) -> Status {
    peek(quota, charges, now, 1)
}

/// Carries out an operation that fits, on a limit with no lockout.
fn apply<U: Chargeable>(counter: &mut Counter<U>, quota: &str, op: Op, at: u64) -> Effect {
    counter.apply(&Check::new(&limit(quota), &Key::from(0), 1, op), true, true, time(at))
}

fn charged<U: Chargeable>(quota: &str, units: u64) -> Counter<U> {
    let mut counter = Counter::new(time(0));
    apply(&mut counter, quota, Op::charge(units), 0);
    counter
}

#[test]
fn a_queue_clears_as_each_window_opens() {
    for (quota, charges, now, units_and_waits) in [
        ("10/10s fixed-window", &[(1, 4)][..], 3, &[(6, 0), (7, 8), (16, 8), (17, 18)][..]),
        ("10/10s fixed-window", &[], 3, &[(10, 0), (11, 10)]),
        ("10/10s fixed-window", &[(1, 4)], 11, &[(11, 10)]),
        ("10/10s aligned-window", &[(1, 4)], 13, &[(10, 0), (11, 7), (21, 17)]),
        ("10/10s sliding-window", &[(1, 10)], 10, &[(3, 2), (11, 10), (14, 13)]),
        ("10/day calendar", &[], 0, &[(12, 86_400), (20, 86_400), (21, 2 * 86_400)]),
        ("2 in flight", &[], 0, &[(2, 0), (3, 1)]),
    ] {
        for &(units, wait) in units_and_waits {
            let mut last = status(quota, charges, now);
            last.queue_behind(units - 1, 1);
            assert_eq!(last.verdict().wait().unwrap_or(0) / SECOND, wait, "{units} of {quota}");
        }
    }
}

#[test]
fn a_queue_behind_a_pause_starts_from_a_whole_quota() {
    let (bucket, window) = (limit("10/10s").quota, limit("10/10s fixed-window").quota);
    let seconds = |units, quota| backlog::time_from_whole(units, quota) / SECOND;
    assert_eq!([10, 13].map(|units| seconds(units, &bucket)), [0, 3]);
    assert_eq!([20, 21, 30, 31].map(|units| seconds(units, &window)), [0, 10, 10, 20]);
    assert_eq!([3, 20, 23].map(|units| remainder(units, &window)), [3, 10, 3]);
}

#[test]
fn a_status_is_restated_for_another_check_and_for_the_back_of_a_queue() {
    let (key, hidden) = (Key::from(0), limit("10/10s").without_headers());
    let check = Check::new(&hidden, &key, 2, Op::admit(2, false));
    let mut at_the_back = status("10/10s", &[(0, 9)], 0).at_the_back(&check, 4);
    assert_eq!((at_the_back.cost, at_the_back.is_shown()), (2, false));
    assert_eq!(at_the_back.verdict(), Verdict::Wait(5 * SECOND));

    at_the_back = status("10/10s", &[], 0);
    at_the_back.turn_away();
    assert!(at_the_back.refuses());
}

#[test]
fn statuses_are_equal_only_if_both_the_question_and_the_answer_are() {
    let one = status("10/10s", &[(0, 1)], 0);
    assert_eq!(one, status("10/10s", &[(0, 1)], 0));
    assert_ne!(one, status("10/10s", &[(0, 2)], 0));
    assert_ne!(one, peek("10/10s", &[(0, 1)], 0, 2));
}

#[test]
fn a_refund_that_is_on_its_way_shows_in_the_status() {
    let (mut status, limit, key) = (status("10/10s", &[(0, 4)], 0), limit("10/10s"), Key::from(0));
    status.undo(&Check::new(&limit, &key, 4, Op::Refund { units: 3, ticket: status.ticket() }));
    assert_eq!(status.used(), 1);
}

#[test]
fn a_counter_is_worth_its_share_of_the_quota_for_as_long_as_that_lasts() {
    let (text, quota) = ("10/10s fixed-window", limit("10/10s fixed-window").quota);
    let worth = |counter: &Counter<FixedWindow>, at| {
        let Worth { is_spent, weight, .. } = counter.worth(&quota, time(at));
        (is_spent, (weight / SECOND as f32).round())
    };
    assert_eq!(worth(&charged(text, 5), 2), (false, 4.0));
    assert_eq!(worth(&charged(text, 10), 2), (true, 8.0));
    let is_one_unit =
        |units| charged::<FixedWindow>(text, units).worth(&quota, time(0)).is_one_unit;
    assert_eq!([1, 2].map(is_one_unit), [true, false]);

    let mut paused = charged(text, 0);
    apply(&mut paused, text, Op::Pause { length: 3 * SECOND }, 0);
    assert_eq!([worth(&paused, 1), worth(&paused, 3)], [(true, 2.0), (false, 0.0)]);
}

#[test]
fn every_counter_expires_once_it_is_as_good_as_new() {
    fn expires_at<U: Chargeable>(text: &str, seconds: u64) {
        let (counter, quota, end) = (charged::<U>(text, 1), limit(text).quota, time(seconds));
        assert!(
            !counter.has_expired(&quota, end - 1) && counter.has_expired(&quota, end),
            "{text}"
        );
    }
    expires_at::<TokenBucket>("1/10s", 10);
    expires_at::<FixedWindow>("1/10s fixed-window", 10);
    expires_at::<SlidingLog>("1/10s sliding-log", 10);
    expires_at::<CalendarWindow>("1/month", 31 * 86_400);
    expires_at::<CalendarWindow>("1/month until 2030-02-01", 31 * 86_400);
    // This window is a guess, and is kept four days longer.
    expires_at::<CalendarWindow>("1/month until 2030-01-01", 35 * 86_400);
}

#[test]
fn a_guessed_window_still_counts_in_the_days_that_it_is_lengthened_by() {
    let counter = charged::<CalendarWindow>("9/month until 2029-12-31", 4);
    let quota = limit("9/month until 2030-01-31T12:00Z").quota;
    let guess = Window { start: time(0), end: time(0) + 30 * DAY };
    let counter = counter.with_usage(CalendarWindow { window: guess, ..counter.usage });
    assert_eq!(counter.usage.used(counter.context(&quota, guess.end)), 4);
}

#[test]
fn only_a_bucket_that_never_refills_drops_a_charge() {
    let charge = Op::charge(1);
    assert_eq!(apply(&mut charged::<TokenBucket>("0/s", 0), "0/s", charge, 0), Effect::None);
    let text = "0/s fixed-window";
    assert_eq!(apply(&mut charged::<FixedWindow>(text, 0), text, charge, 0), Effect::Charged);
    assert_eq!(apply(&mut charged::<FixedWindow>(text, 0), text, Op::charge(0), 0), Effect::None);
}

#[test]
fn receipts_are_void_only_once_a_refund_could_free_too_much() {
    fn voids<U: Chargeable>(mut counter: Counter<U>, quota: &str, op: Op, at: u64) -> bool {
        let before = counter.generation;
        apply(&mut counter, quota, op, at);
        counter.generation != before
    }
    let text = "9/day fixed-window";
    let nearly_full = charged::<FixedWindow>(text, MAX_USED - 1);
    assert_eq!([1, 2].map(|it| voids(nearly_full, text, Op::charge(it), 0)), [false, true]);
    assert!(!voids(nearly_full, text, Op::Pause { length: SECOND }, 0));

    let (bucket, one) = (charged::<TokenBucket>("10/10s", 2), Op::charge(1));
    assert_eq!([1, 2].map(|at| voids(bucket, "10/10s", one, at)), [false, true]);
    assert_eq!(["11/10s", "9/10s"].map(|quota| voids(bucket, quota, one, 0)), [false, true]);
    let old = bucket.with_usage(TokenBucket { total: EXACT - 1, ..bucket.usage });
    assert_eq!([1, 2].map(|it| voids(old, "10/10s", Op::charge(it), 0)), [false, true]);
}

#[test]
fn an_excess_is_forgiven_if_it_was_charged_before_the_time_and_is_over_the_quota() {
    fn check<U: Chargeable + Copy>(quota: &str) {
        let forgives = |units, before, op, quota: &str| {
            let forgiveness = Forgiveness::of_charges_before(time(before));
            let (limit, key) = (Limit { forgiveness, ..limit(quota) }, Key::from(0));
            let mut counter = charged::<U>(&quota.replacen("0/", "9/", 1), units);
            let generation = counter.generation;
            counter.forgive(&Check::new(&limit, &key, 1, op));
            counter.generation != generation
        };
        let (peek, refund) =
            (Op::Peek { need: 1 }, Op::Refund { units: 1, ticket: Ticket::default() });
        assert!(forgives(10, 1, peek, quota), "{quota}");
        assert!(!forgives(9, 1, peek, quota) && !forgives(10, 0, peek, quota), "{quota}");
        assert!(!forgives(10, 1, refund, quota), "{quota}");
        assert!(!forgives(10, 1, peek, &quota.replace("9/", "0/")), "{quota}");
    }
    check::<TokenBucket>("9/day");
    check::<SlidingWindow>("9/day sliding-window");
}

#[test]
fn a_logs_summary_empties_as_its_entries_end() {
    let denied = peek("10/10s sliding-log", &[(0, 4), (2, 6)], 3, 3);
    assert_eq!([6, 7, 8, 9].map(|later| denied.after(later * SECOND).used()), [10, 6, 6, 0]);
}

#[test]
fn a_log_gives_back_only_what_its_entry_holds_and_not_from_too_deep() {
    let text = "9000/day sliding-log";
    let used_after_a_refund = |later_entries: u64| {
        let mut log = charged::<SlidingLog>(text, 1);
        (1..=1 + later_entries).for_each(|at| _ = apply(&mut log, text, Op::charge(1), at));
        let ticket = Ticket { at: time(1), ..Ticket::default() };
        apply(&mut log, text, Op::Refund { units: 5, ticket }, later_entries + 1);
        log.usage.entries().map(|(_, units)| units).sum::<u64>()
    };
    assert_eq!([2, 3_000, 3_001, 3_002].map(used_after_a_refund), [3, 3_001, 3_003, 3_004]);

    let mut full = charged::<SlidingLog>(text, MAX_USED);
    apply(&mut full, text, Op::charge(1), 1);
    assert_eq!(full.usage.len(), 1, "an entry of no units could not be read back from a store");
}

#[test]
fn a_stored_value_is_read_up_to_its_bounds_and_no_further() {
    let is_read = |quota: &str, numbers: &[u64]| {
        let doubles = numbers.iter().flat_map(|&number| (number as f64).to_le_bytes());
        let bytes = Vec::from_iter([0; 4].into_iter().chain(doubles));
        read_counter(&mut &bytes[..], &limit(quota).quota).is_some()
    };
    assert!(is_read("9/s fixed-window", &[EXACT, 2 * EXACT, 2 * EXACT, 0]));
    assert!(is_read("9/month", &[0, 0, 0, 2 * EXACT, 0]));
    assert!(is_read("9/s", &[0, 0, 1, SECOND - 1, 9, 0]));
    assert!(!is_read("9/s", &[0, 0, 1, SECOND, 9, 0]), "a whole unit as a fraction");
    assert!(!is_read("9/s", &[0, 0, 1, 0, 0, 0]), "units that could never refill");
    for double in [0.5_f64, 10.0] {
        assert_eq!(read_number(&mut &double.to_le_bytes()[..], 9), None);
    }
}

#[test]
fn a_lot_lasts_to_the_end_of_the_window_that_it_would_be_charged_in() {
    for (quota, charges, now, lasts) in [
        ("9/10s fixed-window", &[(1, 1)][..], 3, 8),
        ("9/10s fixed-window", &[(1, 1)], 11, 10),
        ("9/10s fixed-window", &[], 3, 10),
        ("9/10s aligned-window", &[], 3, 7),
        ("9/10s sliding-window", &[(1, 1)], 3, 7),
        ("9/month", &[], 3, 31 * 86_400 - 3),
    ] {
        assert_eq!(status(quota, charges, now).window_lasts(), lasts * SECOND, "{quota} at {now}");
    }
    assert_eq!(status("9/10s", &[], 3).window_lasts(), Micros::MAX);
}

#[test]
fn a_unit_from_an_old_lot_still_counts_beside_what_the_bucket_holds_back() {
    let (limit, key) = (limit("100/100s"), Key::from(0));
    let check = Check::new(&limit, &key, 2, Op::admit(2, false));
    let spent = status("100/100s", &[(0, 20)], 0).of_spending(&check, 18, 5, 30 * SECOND);
    assert_eq!((spent.now, spent.used()), (time(30), 7));
}

/// The share of one of three replicas, which hears of `theirs` at `now`.
fn shared<U: share::Shareable>(theirs: Status, unheard: u64, now: Micros) -> Status {
    let (limit, key) = (Limit::new("limit", theirs.quota.share(3)).unwrap(), Key::from(0));
    let mut counter = Counter::<U>::new(now);
    counter.become_share(&theirs.share(3, 0, unheard), &limit.quota, now);
    let mut status = Status::unanswered(&Check::one_unit(&limit, &key));
    status.answer(true, &counter, now);
    status
}

#[test]
fn shares_add_up_to_what_remains_less_what_the_backend_has_not_heard_of() {
    fn check<U: share::Shareable>(quota: &str) {
        let remaining = |used, unheard| {
            shared::<U>(status(quota, &[(0, used)], 0), unheard, time(0)).remaining()
        };
        assert_eq!([remaining(0, 0), remaining(40, 0), remaining(41, 0)], [34, 20, 19], "{quota}");
        assert_eq!([remaining(0, 5), remaining(40, 5)], [29, 15], "{quota}");
    }
    check::<TokenBucket>("100/day");
    check::<FixedWindow>("100/day fixed-window");
    check::<SlidingWindow>("100/day sliding-window");
    check::<SlidingLog>("100/day sliding-log");
    check::<CalendarWindow>("100/month");
}

#[test]
fn a_shares_window_and_lockout_end_with_the_backends() {
    let ends_in = |quota, charges, unheard| {
        shared::<FixedWindow>(status(quota, charges, 3), unheard, time(3)).counter.usage
    };
    for (quota, charges, unheard, end) in [
        ("9/10s fixed-window", &[(1, 3)][..], 0, 11),
        ("9/10s fixed-window", &[], 0, 3),
        ("9/10s fixed-window", &[], 1, 13),
        ("9/10s aligned-window", &[], 1, 10),
    ] {
        let Summary::FixedWindow(window) = ends_in(quota, charges, unheard) else { panic!() };
        assert_eq!(window.end, time(end), "{quota}, {charges:?}, {unheard}");
    }

    let mut locked = status("9/10s", &[], 0);
    locked.counter.locked_until = time(5);
    let share = shared::<TokenBucket>(locked, 0, time(0));
    assert_eq!((share.locked_for(), share.remaining()), (5 * SECOND, 0));
    // An answer's age counts, unless the clocks are too far apart to tell it.
    let locked_for = |age| shared::<TokenBucket>(locked, 0, time(0) + age).locked_for();
    assert_eq!([SECOND - 1, SECOND].map(locked_for), [4 * SECOND + 1, 5 * SECOND]);
}

#[test]
fn a_calendars_share_is_kept_only_where_the_clocks_agree_on_the_window() {
    let used =
        |now| shared::<CalendarWindow>(status("9/day calendar", &[(9, 9)], 9), 0, now).used();
    let (start, end) = (time(0), time(86_400));
    assert_eq!([start - SECOND - 1, start - SECOND, end - 1, end].map(used), [0, 3, 3, 0]);
}

#[test]
fn an_answer_that_was_overtaken_can_raise_a_share_and_cannot_lower_it() {
    fn check<U: share::Shareable>(text: &str) {
        let (quota, mut counter) = (limit(text).quota, Counter::<U>::new(time(0)));
        let mut hear = |used, locked_until, may_lower| {
            let mut theirs = status(text, &[(0, used)], 0);
            theirs.counter.locked_until = locked_until;
            counter.become_share(&Share { may_lower, ..theirs.share(1, 0, 0) }, &quota, time(0));
            (counter.usage.used(counter.context(&quota, time(0))), counter.locked_until)
        };
        assert_eq!(hear(5, time(9), false), (5, time(9)), "{text}");
        assert_eq!(hear(2, 0, false), (5, time(9)), "{text}");
        assert_eq!(hear(7, 0, false), (7, time(9)), "{text}");
        assert_eq!(hear(2, 0, true), (2, time(0)), "{text}");
    }
    check::<TokenBucket>("9/day");
    check::<SlidingLog>("9/day sliding-log");

    // Five of the nine have refilled, so an answer of six is the higher.
    let (mut bucket, quota) = (charged::<TokenBucket>("9/9s", 9), limit("9/9s").quota);
    let overtaken = Share { may_lower: false, ..status("9/9s", &[(5, 6)], 5).share(1, 0, 0) };
    bucket.become_share(&overtaken, &quota, time(5));
    assert_eq!(bucket.usage.used(bucket.context(&quota, time(5))), 6);
}

#[test]
fn a_logs_share_dates_what_was_just_taken_though_the_sum_has_not_changed() {
    let text = "2/9s sliding-log";
    let (quota, mut log) = (limit(text).quota, Counter::<SlidingLog>::new(time(0)));
    for (now, taken) in [(0, 0), (5, 1)] {
        log.become_share(&status(text, &[(now, 2)], now).share(1, taken, 0), &quota, time(now));
    }
    assert_eq!(
        [8, 9, 13, 14].map(|at| log.usage.used(log.context(&quota, time(at)))),
        [2, 2, 2, 0]
    );
}
