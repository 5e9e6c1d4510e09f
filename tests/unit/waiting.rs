//! A queue and its turns, step by step. Most of what is here costs only calls, wakings or a moment, which
//! no history would show. Times are milliseconds.

use std::sync::Arc;
use std::task::Waker;

use futures_util::FutureExt;

use super::queue::{Need, Queue, Step, Wakers};
use super::queues::Place;
use super::turns::{Answer, Ending, Turns};
use crate::clock::{MILLISECOND as MS, Micros};
use crate::counter::{Check, Status};
use crate::{Charge, Key, Limit, Limiter, ManualClock, MemoryBackend};

/// It refills a unit in 1,000 ms.
const BUCKET: &str = "10/10s";
const NEVER: Micros = Micros::MAX;

fn limit(quota: &str) -> Limit {
    Limit::new("limit", quota.parse().unwrap()).unwrap()
}

/// The answer to a request for one unit, with `used` in use.
fn answer(quota: &str, used: u64) -> Answer {
    let (limiter, limit) =
        (Limiter::new(MemoryBackend::new().clock(ManualClock::new())), limit(quota));
    let _held =
        limiter.reserve([Charge::new(&limit, 0).cost(used)]).now_or_never().unwrap().unwrap();
    let status = limiter.peek(&limit, 0).now_or_never().unwrap().outcomes()[0].status;
    Answer { status, is_locked_out: false, expires: NEVER }
}

fn paused(quota: &str, length: Micros) -> Answer {
    let status = Status::paused(&Check::one_unit(&limit(quota), &Key::from(0)), length, 0);
    Answer { status, is_locked_out: false, expires: NEVER }
}

/// After one turn, for one unit, at 100 ms.
fn told(answer: Answer) -> Turns {
    let mut turns = Turns::default();
    let turn = turns.begin(1, 100 * MS);
    turns.end(turn, Ending::Answered(answer), 100 * MS);
    turns
}

#[test]
fn with_no_forecast_one_asks_at_a_time() {
    let mut turns = Turns::default();
    assert_eq!(
        (turns.is_anyone_asking(), turns.next_at(1), turns.units_asked_again()),
        (false, 0, 0)
    );
    let first = turns.begin(3, 0);
    assert_eq!(
        (turns.is_anyone_asking(), turns.next_at(1), turns.units_asked_again()),
        (true, NEVER, 3)
    );
    turns.end(first, Ending::Abandoned, 0);
    assert_eq!(turns.next_at(1), 0);
}

#[test]
fn the_back_off_doubles_once_for_turns_that_fail_together_and_ends_with_an_answer() {
    let mut turns = Turns::default();
    let fail_together = |turns: &mut Turns, millis: u64| {
        for turn in [(); 3].map(|()| turns.begin(1, 0)) {
            turns.end(turn, Ending::Failed, 5 * MS);
        }
        let (back_off, longest) = (turns.next_at(1) - 5 * MS, millis * MS);
        assert!((longest * 3 / 4..=longest).contains(&back_off), "{back_off} for {longest}");
    };
    for millis in [10, 20, 40, 80, 160, 320, 640, 1_000, 1_000] {
        fail_together(&mut turns, millis);
    }
    let turn = turns.begin(1, 0);
    turns.end(turn, Ending::Answered(answer(BUCKET, 0)), 0);
    fail_together(&mut turns, 10);
}

#[test]
fn several_ask_together_as_far_as_the_forecast_has_room_for_all() {
    let mut turns = told(answer(BUCKET, 5));
    turns.begin(3, 100 * MS);
    assert_eq!([2, 3].map(|units| turns.next_at(units)), [100 * MS, 1_100 * MS]);
    turns.hear_of_room(1);
    assert_eq!([3, 4].map(|units| turns.next_at(units)), [100 * MS, 1_100 * MS]);
}

#[test]
fn an_earlier_turns_answer_does_not_replace_a_later_ones() {
    let mut turns = Turns::default();
    let (earlier, later) = (turns.begin(1, 0), turns.begin(1, 0));
    turns.end(later, Ending::Answered(answer(BUCKET, 10)), 0);
    turns.end(earlier, Ending::Answered(answer(BUCKET, 9)), 0);
    assert_eq!(turns.next_at(1), 1_000 * MS);
}

#[test]
fn a_request_asks_at_once_where_only_the_backend_can_tell() {
    let (bucket, log) = (told(answer(BUCKET, 10)), told(answer("10/10s sliding-log", 10)));
    assert_eq!([1, 2, 10, 11].map(|it| bucket.next_at(it) / MS), [1_100, 2_100, 10_100, 0]);
    assert_eq!([1, 2].map(|it| log.next_at(it) / MS), [10_100, 0]);
    assert_eq!(told(answer("1 in flight", 1)).next_at(1), NEVER, "a release is announced");
}

#[test]
fn nobody_is_refused_on_a_forecast_that_may_be_out_of_date() {
    let spent = || told(answer(BUCKET, 10));
    assert_eq!(spent().no_room_before(1), 1_100 * MS);
    let (mut with_news, mut being_asked) = (spent(), spent());
    with_news.hear_of_room(0);
    being_asked.begin(1, 100 * MS);
    assert_eq!([with_news, being_asked].map(|it| it.no_room_before(1)), [0, 0]);

    let locked_out = Answer { is_locked_out: true, ..paused(BUCKET, 500 * MS) };
    let answers = [locked_out, answer("1 in flight", 1), paused("1 in flight", 500 * MS)];
    assert_eq!(answers.map(|it| told(it).no_room_before(1)), [0, 0, 600 * MS]);
}

#[test]
fn a_turn_is_written_off_a_while_after_its_answer_has_come_and_never_before() {
    let (mut turns, call) = (told(answer(BUCKET, 10)), Arc::new(()));
    let is_asking_at = |turns: &mut Turns, now| {
        turns.write_off_the_unpolled(25 * MS, now * MS);
        turns.is_anyone_asking()
    };
    assert_eq!([100, 200].map(|now| is_asking_at(&mut turns, now)), [false; 2]);
    assert_eq!(turns.next_at(1), 1_100 * MS, "there was no turn to write off");
    turns.begin(1, 200 * MS);
    turns.await_call(Arc::downgrade(&call));
    assert_eq!([200, 900].map(|now| is_asking_at(&mut turns, now)), [true; 2]);
    drop(call);
    assert_eq!([900, 924, 925].map(|now| is_asking_at(&mut turns, now)), [true, true, false]);
}

/// Requests numbered from 1, which each need one unit.
struct Line {
    queue: Queue,
    deadline: Micros,
    woken: Wakers,
}

impl Line {
    /// They have all gone to sleep at 100 ms.
    fn of(sleepers: u64, turns: Turns, deadline: Micros) -> Self {
        let mut line =
            Self { queue: Queue::new(limit(BUCKET).quota), deadline, woken: Wakers::new() };
        line.queue.turns = turns;
        (1..=sleepers).for_each(|number| _ = line.poll(number, 100));
        line.woken.clear();
        line
    }

    /// Until when the request sleeps, or `None` if it has its turn. Giving up counts as sleeping until 0.
    fn poll(&mut self, number: u64, now: u64) -> Option<u64> {
        let need = Need { units: 1, deadline: self.deadline };
        match self.queue.step(number, need, Waker::noop(), now * MS, &mut self.woken) {
            Step::Ask(_) => None,
            Step::Sleep { until } => Some(until / MS),
            Step::GiveUp => Some(0),
        }
    }

    fn woken(&mut self) -> usize {
        self.woken.drain(..).count()
    }
}

#[test]
fn a_request_counts_the_units_of_those_ahead_of_it() {
    let mut queue = Queue::new(limit(BUCKET).quota);
    assert_eq!(queue.first_units(), None);
    for (number, units) in [(2, 3), (4, 5), (6, 7)] {
        queue.lie_down(number, Need { units, deadline: NEVER });
    }
    assert_eq!([2, 4, 6, 7].map(|it| queue.units_ahead(it)), [None, Some(3), Some(8), Some(15)]);
    assert_eq!(queue.first_units(), Some(3));
}

#[test]
fn a_sleeper_looks_at_the_first_the_later_the_further_it_is_from_either_end() {
    let mut line = Line::of(6, told(answer(BUCKET, 10)), NEVER);
    let timers = [1, 2, 3, 4, 5, 6].map(|it| line.poll(it, 200).unwrap());
    assert_eq!(timers, [1_100, 1_111, 1_112, 1_112, 1_111, 1_110]);
    assert_eq!((line.woken(), line.poll(3, 1_100)), (0, Some(1_112)));
}

#[test]
fn an_early_turn_wakes_all_once_and_they_then_set_short_timers_for_a_while() {
    let mut line = Line::of(5, told(answer(BUCKET, 10)), NEVER);
    line.queue.wake_first(200 * MS, &mut line.woken);
    assert_eq!(line.woken(), 1, "nothing has changed for the others");

    line.queue.turns.hear_of_room(0);
    line.queue.wake_first(200 * MS, &mut line.woken);
    assert_eq!(line.woken(), 4);
    line.queue.turns = told(answer(BUCKET, 10));
    assert_eq!([204, 205].map(|now| line.poll(2, now)), [Some(215), Some(1_111)]);

    line.poll(3, 205);
    line.queue.turns.hear_of_room(0);
    line.queue.wake_first(1_090 * MS, &mut line.woken);
    assert_eq!(line.woken(), 0, "their timers are about to fire anyway");
}

#[test]
fn a_first_that_nobody_polls_is_passed_over_and_then_all_others_like_it_at_once() {
    let mut line = Line::of(4, told(answer(BUCKET, 10)), NEVER);
    assert!([1_113, 1_137].iter().all(|&now| line.poll(4, now).is_some()));
    assert_eq!(line.queue.units_ahead(4), Some(3));
    assert!(line.poll(4, 1_138).is_some());
    assert_eq!(line.queue.units_ahead(4), Some(2));
    assert_eq!(line.poll(4, 1_163), None);
}

#[test]
fn the_watch_over_such_a_first_passes_to_the_next_when_its_watcher_leaves() {
    let mut line = Line::of(4, told(answer(BUCKET, 10)), NEVER);
    let leave = |line: &mut Line, number| {
        line.woken.clear();
        line.queue.get_up(number);
        line.queue.hand_on_watch(number, &mut line.woken);
        line.woken()
    };
    assert_eq!(leave(&mut line, 2), 0);
    line.poll(3, 1_112);
    assert_eq!(leave(&mut line, 3), 1);

    let mut line = Line::of(4, told(answer(BUCKET, 10)), NEVER);
    assert_eq!(leave(&mut line, 4), 1, "the back of the queue always watches");
    assert_eq!(line.poll(3, 200), Some(1_110));
}

#[test]
fn at_its_deadline_a_request_with_room_lets_those_ahead_go_first_for_a_moment() {
    let mut line = Line::of(3, told(answer(BUCKET, 10)), 2_100 * MS);
    assert_eq!(line.poll(3, 2_100), Some(0), "there is room for only two");
    assert_eq!([2_100, 2_124].map(|now| line.poll(2, now)), [Some(2_125); 2]);
    assert_eq!(line.poll(2, 2_125), None);

    let mut line = Line::of(1, told(answer(BUCKET, 10)), 1_000 * MS);
    assert_eq!(line.poll(1, 1_000), Some(0), "with no room it does not ask");
}

#[test]
fn a_first_that_must_sleep_long_wakes_those_whose_deadline_comes_before_its_turn() {
    for (now, deadline, woken) in [(200, 1_099, 1), (200, 1_100, 0), (1_075, 1_099, 0)] {
        let mut line = Line::of(1, told(answer(BUCKET, 10)), NEVER);
        for (number, deadline) in [(2, deadline), (3, 1_000)] {
            line.deadline = deadline * MS;
            line.poll(number, 100);
        }
        line.queue.get_up(3);
        line.deadline = NEVER;
        line.poll(1, now);
        assert_eq!(line.woken(), woken, "at {now}, for {deadline}");
    }
}

#[test]
fn a_queue_that_all_have_left_is_gone() {
    let limiter = Limiter::new(MemoryBackend::new().clock(ManualClock::new()));
    let (limit, keys) = (limit("1 in flight"), [0, 1].map(Key::from));
    let (queues, checks) =
        (&limiter.0.queues, keys.each_ref().map(|it| Check::one_unit(&limit, it)));
    let mut places = [(); 2].map(|()| queues.arrive(None));
    assert!(places.iter_mut().all(|it| it.join(&checks[0], Need { units: 1, deadline: NEVER })));
    assert!(queues.has_any_for(&checks) && !queues.has_any_for(&checks[1..]));
    assert_eq!(queues.for_slots(), 1);
    drop(places);
    assert_eq!((queues.has_any_for(&checks), queues.for_slots(), queues.len()), (false, 0, 0));
}

/// Two requests in one queue, of which the first has taken its turn.
fn with_two_places(test: impl FnOnce(Place<'_>, Place<'_>)) {
    let (limiter, limit, key) = (Limiter::new(MemoryBackend::new()), limit(BUCKET), Key::from(0));
    let [mut first, mut second] = [(); 2].map(|()| limiter.0.queues.arrive(None));
    let check = Check::one_unit(&limit, &key);
    assert!(first.join(&check, ONE_UNIT) && second.join(&check, ONE_UNIT));
    assert!(has_turn(&mut first) && !has_turn(&mut second));
    test(first, second);
}

const ONE_UNIT: Need = Need { units: 1, deadline: NEVER };

fn has_turn(place: &mut Place<'_>) -> bool {
    place.step(ONE_UNIT, Waker::noop(), 0);
    place.has_turn()
}

#[test]
fn a_request_that_leaves_in_its_turn_hands_the_turn_on() {
    with_two_places(|first, mut second| {
        drop(first);
        assert!(has_turn(&mut second));
    });
}

#[test]
fn a_turn_whose_call_is_under_way_is_not_written_off() {
    with_two_places(|first, mut second| {
        let call = Arc::new(());
        first.hand_on_turn(Arc::downgrade(&call), 0);
        assert!(matches!(second.step(ONE_UNIT, Waker::noop(), 900 * MS), Step::Sleep { .. }));
    });
}

#[test]
fn a_newcomers_look_that_shows_room_gives_the_first_its_turn() {
    with_two_places(|mut first, second| {
        first.end_turn(Ending::Answered(answer(BUCKET, 10)), Some(ONE_UNIT), 0);
        second.report(&answer(BUCKET, 10).status, 0);
        assert!(!has_turn(&mut first));
        second.report(&answer(BUCKET, 9).status, 0);
        assert!(has_turn(&mut first));
    });
}
