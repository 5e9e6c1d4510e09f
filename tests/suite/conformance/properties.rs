//! Random histories, played through every way in, on every backend and on the reference model.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use tower_quota::{Algorithm, Charge, Limit, ManualClock, Outcome, Quota, Receipt};

use super::model::{MAX_LIMIT, Model};
use super::ways::{Asked, Player, Told, Way};
use super::{Kind, each_algorithm};
use crate::support::{ALGORITHMS, seeds};

const DAY: u64 = 86_400_000_000;
const STEPS: usize = 80;

/// A limit, the plans that callers ask under, and what the model knows of one key.
struct Subject {
    limit: Limit,
    plans: [Quota; 2],
    lockout: u64,
    is_shadow: bool,
    key: u64,
    model: Model,
}

struct Unsettled {
    id: usize,
    subject: usize,
    quota: Quota,
    cost: u64,
    /// One from each limiter.
    receipts: Vec<Receipt>,
}

/// What a run has exercised, so that a property cannot pass by never coming up.
#[derive(Debug, Default)]
struct Coverage {
    exact_waits: u32,
    refunds: u32,
    steps_back: u32,
    lockouts: u32,
    /// Each with whether it admitted.
    ways: BTreeSet<(Way, bool)>,
}

struct Play<'a> {
    rng: Rng,
    clock: ManualClock,
    players: &'a [Player],
    subjects: Vec<Subject>,
    unsettled: Vec<Unsettled>,
    now: u64,
    /// The clock does not go back past this, since a store may have dropped what had expired here.
    floor: u64,
    last_wait: u64,
    coverage: &'a mut Coverage,
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros() as u64
}

/// Small, huge or anywhere between, evenly by magnitude.
fn up_to(rng: &mut Rng, most: u64) -> u64 {
    match rng.u8(..8) {
        0 => most,
        1..=4 => rng.u64(..=most.min(6)),
        _ => rng.u64(..=most) >> rng.u32(..=most.max(1).ilog2()),
    }
}

fn subject(rng: &mut Rng, name: String, key: u64) -> Subject {
    let algorithm = ALGORITHMS[rng.usize(..ALGORITHMS.len())];
    let period = 1_000 + up_to(rng, 366 * DAY - 1_000);
    let plans = [(); 2].map(|()| {
        let quota = Quota::new(up_to(rng, MAX_LIMIT), Duration::from_micros(period)).unwrap();
        match algorithm {
            Algorithm::TokenBucket if rng.bool() => quota.with_burst(up_to(rng, MAX_LIMIT)),
            _ => quota.with_algorithm(algorithm),
        }
    });
    let lockout = if rng.u8(..5) == 0 { rng.u64(1..=period) } else { 0 };
    let limit = Limit::new(name, plans[0]).unwrap().lockout(Duration::from_micros(lockout));
    let is_shadow = rng.u8(..8) == 0;
    let limit = if is_shadow { limit.shadow() } else { limit };
    Subject { limit, plans, lockout, is_shadow, key, model: Model::default() }
}

impl Play<'_> {
    async fn step(&mut self, id: usize) {
        self.move_clock();
        let index = self.rng.usize(..self.subjects.len());
        match self.rng.u8(..20) {
            0 => self.reset(index).await,
            1 => self.charge_unconditionally(id, index).await,
            2..=5 if !self.unsettled.is_empty() => self.settle().await,
            _ => self.check(id).await,
        }
        for Subject { model, plans, .. } in &self.subjects {
            if model.has_history() && plans.iter().any(|&plan| model.used(plan, self.now).0 == 0) {
                self.floor = self.floor.max(self.now);
            }
        }
    }

    fn move_clock(&mut self) {
        let period = micros(self.subjects[self.rng.usize(..self.subjects.len())].plans[0].period());
        let before = self.now;
        self.now = match self.rng.u8(..10) {
            0..=2 => self.now,
            3 => self.rng.u64(self.floor..=self.now),
            4 => self.now + self.last_wait.min(366 * DAY).saturating_sub(self.rng.u64(..2)),
            5 => self.now + period - self.now % period,
            _ => self.now + up_to(&mut self.rng, period / 2),
        };
        self.coverage.steps_back += u32::from(self.now < before);
        self.clock.set(UNIX_EPOCH + Duration::from_micros(self.now));
    }

    fn plan(&mut self, index: usize) -> Quota {
        self.subjects[index].plans[usize::from(self.rng.u8(..6) == 0)]
    }

    async fn check(&mut self, id: usize) {
        let way = self
            .rng
            .choice(Way::ALL.into_iter().chain([Way::Reserve; 4]).collect::<Vec<_>>())
            .unwrap();
        let mut asked = Vec::new();
        for index in 0..self.subjects.len() {
            let quota = self.plan(index);
            let most = if self.rng.u8(..20) == 0 { u64::MAX } else { quota.burst() };
            if self.rng.u8(..4) > 0 {
                asked.push((
                    index,
                    quota,
                    if way.is_for_one_unit() { 1 } else { up_to(&mut self.rng, most) },
                ));
            }
        }
        if way.is_for_one_unit() {
            asked = self.rng.choice(asked).into_iter().collect();
        }
        let charge = |&(index, quota, cost): &(usize, Quota, u64)| {
            let Subject { limit, key, .. } = &self.subjects[index];
            Asked { limit: limit.clone().with_quota(quota), key: *key, cost }
        };
        let charges: Vec<_> = asked.iter().map(charge).collect();
        let mut results = Vec::new();
        for player in self.players {
            results.push(player.ask(way, &charges).await);
        }
        let decision = results[0].decision.as_ref().expect("the first limiter has a hook");
        for other in &results {
            assert_eq!(other.is_admitted, decision.is_admitted(), "backends disagree");
            other
                .decision
                .iter()
                .for_each(|other| assert_eq!(other, decision, "backends disagree"));
        }
        self.coverage.ways.insert((way, decision.is_admitted()));
        self.last_wait = decision.retry_after().map_or(0, micros);

        for (&(index, quota, cost), outcome) in asked.iter().zip(decision.outcomes()) {
            let Subject { model, lockout, is_shadow, .. } = &mut self.subjects[index];
            assert!(*is_shadow || !outcome.is_denied() || !decision.is_admitted());
            if !model.is_lost(quota) {
                let fits = model.fits(quota, cost, self.now);
                assert!(fits || outcome.is_denied(), "too many: {outcome:?}");
                assert!(!fits || !outcome.is_denied() || !model.is_exact(), "too few: {outcome:?}");
            }
            if decision.is_admitted() && !outcome.is_denied() && cost > 0 {
                model.charge(id, quota, cost, self.now);
                if way.gives_receipts() {
                    let take = |told: &Told| told.admission.as_ref()?.take_receipt(outcome.name());
                    let receipts = results.iter().map(|told| take(told).unwrap()).collect();
                    self.unsettled.push(Unsettled { id, subject: index, quota, cost, receipts });
                }
            } else if outcome.is_denied()
                && *lockout > 0
                && model.judged_at(self.now) >= model.locked_until
            {
                model.locked_until = model.judged_at(self.now) + *lockout;
                self.floor = self.floor.max(self.now);
                self.coverage.lockouts += 1;
            }
            self.compare(index, outcome);
        }
    }

    fn compare(&mut self, index: usize, outcome: &Outcome) {
        let (model, quota, now) = (&self.subjects[index].model, outcome.quota(), self.now);
        if model.is_lost(quota) {
            return;
        }
        let (fewest, most) = model.used(quota, now);
        assert!((fewest..=most).contains(&outcome.used()), "not {fewest} to {most}: {outcome:?}");
        assert_eq!(outcome.locked_for().is_some(), model.judged_at(now) < model.locked_until);
        if !model.is_exact() {
            return;
        }
        let is_whole =
            |at| model.used(quota, at).0 == 0 && model.judged_at(at) >= model.locked_until;
        let reset = now + micros(outcome.reset_after());
        assert!(
            is_whole(reset) && (reset == now || !is_whole(reset - 1)),
            "wrong reset: {outcome:?}"
        );
        match outcome.retry_after().map(|wait| now + micros(wait)) {
            Some(retry) => {
                let fits = |at| model.fits(quota, outcome.cost(), at);
                assert!(fits(retry) && !fits(retry - 1), "wrong wait: {outcome:?}");
                self.coverage.exact_waits += 1;
            }
            None => assert!(!outcome.is_denied() || outcome.cost() > quota.burst()),
        }
    }

    async fn settle(&mut self) {
        // Mostly a recent one, since old ones seldom have anything left to refund.
        let newest = self.unsettled.len() - 1;
        let age = up_to(&mut self.rng, newest as u64) as usize >> self.rng.u8(..3);
        let Unsettled { id, subject, quota, cost, receipts } = self.unsettled.remove(newest - age);
        let settled = up_to(&mut self.rng, 2 * cost);
        // A counter that a refund empties is dropped, and with it the time of its last write.
        self.now = self.subjects[subject].model.judged_at(self.now);
        self.clock.set(UNIX_EPOCH + Duration::from_micros(self.now));
        for receipt in receipts {
            receipt.settle(settled).await.unwrap();
        }
        let model = &mut self.subjects[subject].model;
        if settled < cost {
            // Whether a refund writes depends on the generation, which the model does not know.
            self.floor = self.floor.max(self.now);
            model.refund(id, quota, settled, self.now);
            self.coverage.refunds += 1;
        } else {
            model.charge(usize::MAX, quota, settled - cost, self.now);
        }
    }

    async fn charge_unconditionally(&mut self, id: usize, index: usize) {
        let quota = self.plan(index);
        let most = if self.rng.u8(..8) == 0 { u64::MAX } else { 2 * quota.burst() };
        let cost = up_to(&mut self.rng, most);
        let Subject { limit, key, model, .. } = &mut self.subjects[index];
        let mut outcomes = Vec::new();
        for Player { limiter, .. } in self.players {
            outcomes.push(limiter.charge(&limit.clone().with_quota(quota), *key, cost).await);
        }
        outcomes.iter().for_each(|other| assert_eq!(*other, outcomes[0], "backends disagree"));
        model.charge(id, quota, cost, self.now);
        self.compare(index, &outcomes[0]);
    }

    async fn reset(&mut self, index: usize) {
        let Subject { limit, key, model, .. } = &mut self.subjects[index];
        for Player { limiter, .. } in self.players {
            limiter.reset(limit, *key).await.unwrap();
        }
        *model = Model::default();
    }
}

async fn play(kinds: &[Kind], rounds: u64) {
    let clock = ManualClock::new();
    let with_hooks = kinds.iter().map(|&kind| Player::with_hook(kind, &clock));
    let players: Vec<_> = with_hooks.chain([Player::without_hook(&clock)]).collect();
    let mut coverage = Coverage::default();
    for seed in seeds(rounds) {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        // On Cluster, only the limits of one key are atomic.
        let keys = if kinds.contains(&Kind::Cluster) { 1 } else { 2 };
        let subjects = (0..rng.u64(1..=3))
            .map(|n| subject(&mut rng, format!("{seed}-{n}"), n % keys))
            .collect();
        let now = 1_000_000_000_000_000 + rng.u64(..DAY);
        let (clock, players, coverage) = (clock.clone(), &players[..], &mut coverage);
        let unsettled = Vec::new();
        let mut play = Play {
            rng,
            clock,
            players,
            subjects,
            unsettled,
            now,
            floor: now,
            last_wait: 0,
            coverage,
        };
        for id in 0..STEPS {
            play.step(id).await;
        }
    }
    let Coverage { exact_waits, refunds, steps_back, lockouts, ref ways } = coverage;
    assert_eq!(ways.len(), 2 * Way::ALL.len(), "{ways:?}");
    assert!([exact_waits, refunds, steps_back, lockouts].iter().all(|&n| n > 20), "{coverage:?}");
}

#[tokio::test]
async fn memory_matches_the_model() {
    play(&[Kind::Memory], 3_000).await;
}

#[tokio::test]
async fn redis_matches_memory_and_the_model() {
    play(&[Kind::Memory, Kind::Redis], 400).await;
}

#[tokio::test]
async fn cluster_matches_memory_and_the_model() {
    play(&[Kind::Memory, Kind::Cluster], 100).await;
}

#[tokio::test]
async fn postgres_matches_memory_and_the_model() {
    play(&[Kind::Memory, Kind::Postgres], 40).await;
}

#[tokio::test]
async fn the_example_store_matches_memory_and_the_model() {
    play(&[Kind::Memory, Kind::Sqlite], 150).await;
}

#[tokio::test]
async fn a_batch_equals_its_operations_in_order_on_redis() {
    play_in_batches(Kind::Redis, 200).await;
}

#[tokio::test]
async fn a_batch_equals_its_operations_in_order_on_postgres() {
    play_in_batches(Kind::Postgres, 30).await;
}

#[tokio::test]
async fn a_batch_equals_its_operations_in_order_on_sqlite() {
    play_in_batches(Kind::Sqlite, 200).await;
}

/// The histories above send one operation at a time. Here many share each call.
async fn play_in_batches(remote: Kind, rounds: u32) {
    let clock = ManualClock::new();
    let limiter =
        |kind: Kind| kind.limiter(Some(clock.clone())).denial_cache(Duration::ZERO).build();
    let limiters = [Kind::Memory, remote].map(limiter);
    let locking = |limit: Limit| limit.lockout(Duration::from_secs(2));
    for limit in each_algorithm("20/10s").chain(each_algorithm("20/11s").map(locking)) {
        let mut histories = Vec::new();
        for limiter in &limiters {
            let (mut rng, mut receipts, mut history) =
                (Rng::with_seed(1), Vec::<Receipt>::new(), Vec::new());
            clock.set(ManualClock::new().now());
            for _ in 0..rounds {
                clock.advance(Duration::from_millis(rng.u64(..1_500)));
                rng.shuffle(&mut receipts);
                let settle = |receipt: Receipt| receipt.settle(rng.u64(..3));
                let settlements: Vec<_> =
                    receipts.split_off(receipts.len() / 2).into_iter().map(settle).collect();
                let reserve =
                    |_| limiter.reserve([Charge::new(&limit, rng.u8(..2)).cost(rng.u64(1..4))]);
                for result in futures_util::future::join_all((0..8).map(reserve)).await {
                    receipts.extend(result.as_ref().ok().and_then(|ok| ok.take_receipt("limit")));
                    history.push(result.map(|admission| admission.decision().clone()));
                }
                futures_util::future::try_join_all(settlements).await.unwrap();
            }
            histories.push(history);
        }
        histories[0]
            .iter()
            .zip(&histories[1])
            .for_each(|(memory, remote)| assert_eq!(memory, remote));
    }
}

on_every_backend! {
    async fn two_plans_of_one_counter_in_one_call_or_one_batch_are_decided_as_in_memory(rig) {
        let limiter = |kind: Kind| kind.limiter(Some(rig.clock.clone())).denial_cache(Duration::ZERO).build();
        let (mut rng, memory, other) = (Rng::with_seed(3), limiter(Kind::Memory), limiter(rig.kind));
        for (key, small) in (0_u32..).zip((0..8).flat_map(|_| each_algorithm("6/10s"))) {
            let small = if rng.u8(..4) == 0 { small.lockout(Duration::from_secs(2)) } else { small };
            let small = if rng.u8(..4) > 0 { small.forgive_larger_plans() } else { small };
            let large = format!("30/10s {}", small.quota().algorithm()).parse().unwrap();
            let plans = [small.clone().with_quota(large), small];
            for _ in 0..12 {
                rig.clock.advance(Duration::from_millis(rng.u64(..2_000)));
                let charges = [(); 3].map(|()| Charge::new(&plans[rng.usize(..2)], key).cost(rng.u64(..7)));
                if rng.bool() {
                    assert_eq!(other.check_all(charges.clone()).await, memory.check_all(charges).await);
                } else {
                    assert_eq!(other.check_each(charges.clone()).await, memory.check_each(charges).await);
                }
            }
        }
    }

    async fn the_promised_wait_holds_with_the_denial_cache_on(rig) {
        let mut rng = Rng::with_seed(7);
        for round in 0..100 {
            let limit = |name: &str, rng: &mut Rng| {
                let quota = Quota::new(rng.u64(1..5), Duration::from_micros(rng.u64(1_000..3_000_000)));
                Limit::new(name, quota.unwrap().with_algorithm(ALGORITHMS[rng.usize(..5)])).unwrap()
            };
            let charges = ["a", "b"].map(|name| Charge::new(&limit(name, &mut rng), round));
            let wait = loop {
                rig.clock.advance(Duration::from_micros(rng.u64(..100)));
                if let Some(wait) = rig.limiter.check_all(charges.clone()).await.retry_after() {
                    break wait;
                }
            };
            let tick = Duration::from_micros(1);
            rig.clock.advance(wait - tick);
            assert_eq!(rig.limiter.check_all(charges.clone()).await.retry_after(), Some(tick));
            rig.clock.advance(tick);
            assert!(rig.limiter.check_all(charges).await.is_admitted());
        }
    }
}
