//! Pins the table and its values. Releases share them, so a failure here is not fixed by editing it.

use tower_quota::{Charge, Limiter, ManualClock};

use crate::support::{ALGORITHMS, Postgres, limit, named, patient_on, seconds};

/// The first 128 bits of the SHA-256 of `t\x03ada`.
const ADA: &str = "217a3c67ab41c1bff161e2fe1c9d93b8";
const START: f64 = 1_893_456_000e6;

pub(super) fn documented_sql() -> &'static str {
    let (_, rest) = include_str!("../../../docs/postgres.md").split_once("```sql\n").unwrap();
    rest.split_once("```").unwrap().0
}

fn packed(numbers: &[f64]) -> String {
    hex::encode(numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>())
}

async fn start(table: &str) -> (&'static Postgres, ManualClock, Limiter) {
    let (server, clock) = (Postgres::shared(), ManualClock::new());
    let backend = server.backend().table(table).lease(seconds(3_600.0)).clock(clock.clone());
    (server, clock, patient_on(backend).await)
}

struct Golden {
    quota: &'static str,
    end_of_key: &'static str,
    /// Those after the generation, the last write and the end of the lockout.
    numbers: Vec<f64>,
    used: u64,
    /// In seconds from the last write.
    lifetime: f64,
}

/// With a lockout of 30 s, after a cost of 4 at 45 s, and a cost of 3 and a denial at 60 s.
fn golden() -> Vec<Golden> {
    let golden = |quota, end_of_key, numbers: &[f64], used, lifetime| Golden {
        quota,
        end_of_key,
        numbers: numbers.into(),
        used,
        lifetime,
    };
    vec![
        golden("10/minute", "token-bucket:60000000", &[4.0, 30e6, 10.0, 7.0], 5, 30.0),
        golden("10/minute fixed-window", "fixed-window:60000000", &[START + 105e6, 7.0], 7, 45.0),
        golden(
            "10/minute aligned-window",
            "aligned-window:60000000",
            &[START + 120e6, 3.0],
            3,
            60.0,
        ),
        golden("10/minute sliding-window", "sliding-window:60000000", &[4.0, 3.0], 7, 100.0),
        golden(
            "10/minute sliding-log",
            "sliding-log:60000000",
            &[START + 45e6, 4.0, START + 60e6, 3.0],
            7,
            60.0,
        ),
        golden(
            "10/month",
            "calendar:2629746000000",
            &[START, START + 2_678_400e6, 7.0],
            7,
            2_678_340.0,
        ),
    ]
}

impl Golden {
    fn key(&self) -> String {
        format!("quota:1:{{{ADA}}}:api:{}", self.end_of_key)
    }

    fn after_generation(&self) -> String {
        packed(&[START + 60e6, START + 90e6]) + &packed(&self.numbers)
    }
}

#[tokio::test]
async fn the_table_is_as_pinned_and_as_documented() {
    let (server, ..) = start("created").await;
    let create = documented_sql().split_once(';').unwrap().0;
    server.run(&create.replace("tower_quota", "documented"));
    for table in ["created", "documented"] {
        let columns = server.run(&format!(
            "SELECT column_name, data_type, collation_name, is_nullable FROM information_schema.columns \
             WHERE table_name = '{table}' ORDER BY ordinal_position"
        ));
        assert_eq!(columns, "key|text|C|NO\nvalue|bytea||NO\nexpires|timestamp with time zone||NO");
        let storage = server.run(&format!(
            "SELECT relpersistence, reloptions, pg_get_constraintdef(c.oid) FROM pg_class t \
             JOIN pg_constraint c ON conrelid = t.oid AND contype = 'p' WHERE relname = '{table}'"
        ));
        assert_eq!(storage, "p|{fillfactor=80}|PRIMARY KEY (key)");
    }
}

#[tokio::test]
async fn values_are_written_as_pinned() {
    let (server, clock, limiter) = start("written").await;
    let server_time = || server.run("SELECT extract(epoch FROM now())").parse::<f64>().unwrap();
    for golden in golden() {
        clock.set(ManualClock::new().now());
        let (limit, before) = (named("api", golden.quota).lockout(seconds(30.0)), server_time());
        for (wait, cost, is_admitted) in [(45.0, 4, true), (15.0, 3, true), (0.0, 10, false)] {
            clock.advance(seconds(wait));
            let decision = limiter.check_all([Charge::new(&limit, "ada").cost(cost)]).await;
            assert_eq!(decision.is_admitted(), is_admitted);
        }
        let columns = "encode(substring(value FROM 5), 'hex'), extract(epoch FROM expires)";
        let row =
            server.run(&format!("SELECT {columns} FROM written WHERE key = '{}'", golden.key()));
        let (value, expires) = row.split_once('|').expect(golden.quota);
        assert_eq!(value, golden.after_generation(), "{}", golden.quota);
        // A manual clock's values are kept ten minutes longer.
        let written = expires.parse::<f64>().unwrap() - golden.lifetime - 600.0;
        assert!((before..server_time()).contains(&written), "{}", golden.quota);
    }
}

#[tokio::test]
async fn pinned_values_are_read_whole() {
    let (server, clock, limiter) = start("read").await;
    clock.advance(seconds(60.0));
    for golden in golden() {
        let (key, value) = (golden.key(), golden.after_generation());
        server.run(&format!("INSERT INTO read VALUES ('{key}', '\\x01020304{value}', 'infinity')"));
        let usage = limiter.usage(&named("api", golden.quota), "ada").await.unwrap();
        assert_eq!((usage.used(), usage.locked_for()), (golden.used, Some(seconds(30.0))), "{key}");
    }
}

#[tokio::test]
async fn units_in_flight_are_written_and_read_as_pinned() {
    let ((server, _, limiter), slots) = (start("flying").await, named("api", "9 in flight"));
    let hold = |cost| limiter.reserve([Charge::new(&slots, "ada").cost(cost)]);
    let header = format!("00000000{}", packed(&[START, 0.0]));
    let stranger = packed(&[77.0, START + 1.0, 5.0, 9.0, 7.0]) + "00";
    let key = format!("quota:1:{{{ADA}}}:api:in-flight:1000000");
    server
        .run(&format!("INSERT INTO flying VALUES ('{key}', '\\x{header}{stranger}', 'infinity')"));

    let (kept, dropped) = (hold(3).await.unwrap(), hold(4).await.unwrap());
    assert_eq!(dropped.decision().remaining(), Some(0));
    drop(dropped);
    limiter.flush().await.unwrap();
    let value = server.run("SELECT encode(value, 'hex') FROM flying");
    let holder = &value[122..138];
    let own = format!("{holder}{}00", packed(&[START + 3.6e9, 1.0, 7.0, 4.0]));
    assert_eq!(value, format!("{header}{stranger}{own}"));
    drop(kept);
}

#[tokio::test]
async fn a_denial_a_peek_and_a_reset_leave_no_row() {
    let ((server, _, limiter), daily) = (start("tidy").await, limit("1/day"));
    let charges = [("peeked", 0), ("denied", 2), ("admitted", 1), ("reset", 1)];
    limiter.check_each(charges.map(|(key, cost)| Charge::new(&daily, key).cost(cost))).await;
    assert!(limiter.peek(&daily, "peeked").await.is_admitted());
    limiter.reset(&daily, "reset").await.unwrap();
    assert_eq!(server.number("SELECT count(*) FROM tidy"), 1);
}

#[tokio::test]
async fn a_damaged_row_counts_as_new_and_affects_no_other() {
    let (server, _, limiter) = start("damaged").await;
    let junk = [
        "''",
        "'junk'",
        "value || 'x'::bytea",
        "overlay(value PLACING '\\xffffffffffffffff' FROM 21)",
        "repeat('x', 2000000)::bytea",
    ];
    let rates = ALGORITHMS.map(|algorithm| format!("9/day {algorithm}"));
    for limit in rates.iter().map(|rate| limit(rate)).chain([limit("9/month")]) {
        let both = async || {
            let decision =
                limiter.check_all(["ada", "bob"].map(|key| Charge::new(&limit, key))).await;
            assert!(!decision.is_fallback());
            [0, 1].map(|index| decision.outcomes()[index].used())
        };
        both().await;
        for (used, junk) in (2..).zip(junk) {
            server.run(&format!(
                "UPDATE damaged SET value = {junk} WHERE key LIKE '%{ADA}%:{}:%'",
                limit.quota().algorithm()
            ));
            assert_eq!(both().await, [1, used], "{limit:?} {junk}");
        }
        assert_eq!(both().await, [2, 7]);
    }
}
