//! The playground's `--now`, with calendar quotas.

use std::time::UNIX_EPOCH;

use super::utc;
use crate::support::{Example, Server};

#[tokio::test]
async fn the_playground_decides_at_the_instant_given_on_either_backend() {
    let server = Server::start();
    let on_redis = ["--redis".into(), server.url(), "--on-failure".into(), "reject".into()];
    for backend in [&[][..], &on_redis] {
        for (quota, now, end, wait) in [
            ("1/month", "2027-02-10T12:00:00+02:00", "2027-03-01", 18 * 24 + 14),
            ("1/day in America/New_York", "2026-03-08T05:00:00Z", "2026-03-09T04:00", 23),
            ("1/year from 2024-02-29 in Asia/Tokyo", "2027-02-27T14:00:00Z", "2027-02-27T15:00", 1),
        ] {
            let flags = ["--listen", "127.0.0.1:0", "--quota", quota, "--now", now];
            let playground =
                Example::start(Example::command("playground").args(flags).args(backend));
            let (first, second) = (playground.get("/", &[]).await, playground.get("/", &[]).await);
            assert_eq!((first.status, second.status), (200, 429), "{quota}");
            let reset = utc(end).duration_since(UNIX_EPOCH).unwrap().as_secs().to_string();
            assert_eq!(first.header("x-ratelimit-reset"), reset, "{quota}");
            assert_eq!(second.header("retry-after"), (wait * 3_600).to_string(), "{quota}");
        }
    }
    assert_eq!(server.keys().iter().filter(|key| key.contains(":calendar:")).count(), 3);
}

#[test]
fn the_playground_refuses_a_bad_instant_or_zone_by_name() {
    for (flags, advice) in [
        (["--now", "2027-01-31"], "2027-01-31T09:30:00Z"),
        (["--now", "2200-01-01T00:00:00Z"], "1970 to 2112"),
        (["--quota", "1/day in Mars/Olympus"], "not a known time zone"),
    ] {
        let mut command = Example::command("playground");
        let output = command.args(["--listen", "127.0.0.1:0"]).args(flags).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(advice), "{message}");
    }
}
