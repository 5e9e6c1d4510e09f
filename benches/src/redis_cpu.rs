//! What a decision costs Redis, alone and in a full batch, beside tower-rate-tier's.

use std::time::Duration;

use tower_quota::Quota;

use crate::on_redis::Redis;
use crate::table::{self, Unit, medians};

const KEYS: u32 = 10_000;
const PER_DAY: u32 = 10_000;
const ROUND: Duration = Duration::from_millis(200);
const ROUNDS: usize = 21;

pub fn run(redis: &Redis) {
    table::comparison();
    for (work, callers, target) in [
        ("Redis CPU for a lone decision", 1, 1.0 / 1.2),
        ("Redis CPU for a decision, 256 callers", 256, 0.0),
    ] {
        redis.get::<()>("FLUSHALL");
        let checks = [redis.ours(Quota::per_day(PER_DAY.into())), redis.tier(PER_DAY)];
        let nanos_each = |index: usize| {
            let before = redis.cpu_seconds();
            let decisions = redis.load(&checks[index], callers, KEYS, ROUND).len();
            (redis.cpu_seconds() - before) * 1e9 / decisions as f64
        };
        let [ours, tier] = medians(ROUNDS, [&mut || nanos_each(0), &mut || nanos_each(1)]);
        table::row(work, Unit::Nanos, ours, ("tower-rate-tier", tier), target);
    }
}
