//! Whose clock chooses the window, and what outlives a restart.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{SystemTime, UNIX_EPOCH};

use tower_quota::{Charge, RedisBackend};

use super::{DAY, between, utc};
use crate::support::{Server, documented_acl, limit, named, patient, until};

/// The URL of a relay through which the server's clock seems to stand at `time`. A call asks for that
/// clock with a time of -1, which this replaces.
fn with_clock_at(server: &Server, time: SystemTime) -> String {
    let micros = time.duration_since(UNIX_EPOCH).unwrap().as_micros() as f64;
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port.number);
    let url = format!("redis://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept()?;
        let mut server = TcpStream::connect(("127.0.0.1", port))?;
        let (mut replies, mut back) = (server.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || std::io::copy(&mut replies, &mut back));
        let mut buffer = vec![0; 1 << 20];
        while let length @ 1.. = client.read(&mut buffer)? {
            for start in 0..length.saturating_sub(8) {
                if buffer[start..start + 8] == (-1.0_f64).to_le_bytes() {
                    buffer[start..start + 8].copy_from_slice(&micros.to_le_bytes());
                }
            }
            server.write_all(&buffer[..length])?;
        }
        Ok::<_, std::io::Error>(())
    });
    url
}

#[tokio::test]
async fn the_servers_clock_chooses_the_window_however_far_the_callers_is() {
    for (time, month) in [
        ("1999-02-28T12:00", between("1999-02-01", "1999-03-01")),
        ("2096-02-29T12:00", between("2096-02-01", "2096-03-01")),
    ] {
        let server = Server::start();
        let limiter = patient(RedisBackend::builder(with_clock_at(&server, utc(time)))).await;
        let (monthly, plain) = (named("monthly", "2/month"), named("plain", "9/hour"));
        let both = || [Charge::new(&plain, "ada"), Charge::new(&monthly, "ada")];

        let admission = limiter.reserve(both()).await.unwrap();
        assert_eq!(admission.decision().outcomes()[1].period(), Some(month));
        // The call that was turned back charged nothing.
        assert_eq!(limiter.usage(&plain, "ada").await.unwrap().used(), 1);
        admission.take_receipt("monthly").unwrap().settle(2).await.unwrap();
        let denied = limiter.check_all(both()).await;
        assert_eq!((denied.retry_after(), denied.is_fallback()), (Some(DAY / 2), false));
    }
}

#[tokio::test]
async fn a_clock_that_is_off_by_less_than_a_window_costs_no_second_call() {
    let now = SystemTime::now();
    for time in [now - 300 * DAY, now + 300 * DAY] {
        let server = Server::start();
        let limiter = patient(RedisBackend::builder(with_clock_at(&server, time))).await;
        // An anchor between the two clocks, so that they are in different windows.
        let yearly = limit("2/year");
        let quota = yearly.quota().anchored_at(now.min(time) + 150 * DAY).unwrap();
        let before = server.calls("evalsha");
        let decision = limiter.check(&yearly.with_quota(quota), "ada").await;
        let period = decision.outcomes()[0].period().unwrap();
        assert!(period.contains(&time) && !period.contains(&now));
        assert_eq!(server.calls("evalsha"), before + 1);
    }
}

#[tokio::test]
async fn with_the_documented_settings_a_month_outlives_a_crash_and_expires_with_its_window() {
    let page = include_str!("../../../docs/calendar.md");
    let (_, rest) = page.split_once("```conf\n").unwrap();
    let mut server = Server::with(rest.split_once("```").unwrap().0);
    server.run(documented_acl());
    let limiter = patient(server.backend().username("limiter").password("secret")).await;
    let limit = limit("5/month");
    let limit =
        limit.clone().with_quota(limit.quota().anchored_at(SystemTime::now() - DAY).unwrap());
    let spent = limiter.charge(&limit, "ada", 5).await;
    assert!(!spent.is_fallback());
    until("the log is written", async || {
        server.info_has("INFO persistence", "aof_buffer_length:0")
    })
    .await;

    server.kill();
    server.restart();
    let usage = patient(server.backend()).await.usage(&limit, "ada").await.unwrap();
    assert_eq!((usage.used(), usage.period()), (5, spent.period()));
    let left = spent.period().unwrap().end.duration_since(SystemTime::now()).unwrap().as_secs();
    let kept: u64 = server.get(&format!("TTL {}", server.keys()[0]));
    assert!(kept.abs_diff(left) < 30, "{kept} for {left}");
}

/// It may yet be lengthened, by up to three days.
#[tokio::test]
async fn a_window_past_the_exact_end_is_kept_four_days_longer() {
    use crate::support::{Postgres, patient_on};

    let (redis, postgres, clock) =
        (Server::start(), Postgres::shared(), tower_quota::ManualClock::new());
    clock.set(super::utc("2027-02-28"));
    let on_postgres = postgres.backend().table("guessed").clock(clock.clone());
    for limiter in [patient(redis.backend().clock(clock)).await, patient_on(on_postgres).await] {
        assert!(limiter.check(&named("exact", "9/month until 2027-03-28"), 1).await.is_admitted());
        assert!(limiter.check(&named("guess", "9/month until 2027-02-28"), 1).await.is_admitted());
    }
    let days = redis.keys().into_iter().map(|key| redis.get::<u64>(&format!("TTL {key}")) / 86_400);
    assert_eq!(days.collect::<Vec<_>>(), [28, 32]);
    let days = "SELECT extract(day FROM expires - now()) FROM guessed ORDER BY key";
    assert_eq!(postgres.run(days), "28\n32");
}
