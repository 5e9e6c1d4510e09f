//! The Lua script, joined from the files in `lua/`.

use std::sync::LazyLock;

pub(super) const SOURCE: &str = concat!(
    include_str!("../../../lua/header.lua"),
    include_str!("../../../lua/usual_take.lua"),
    include_str!("../../../lua/prelude.lua"),
    include_str!("../../../lua/token_bucket.lua"),
    include_str!("../../../lua/fixed_window.lua"),
    include_str!("../../../lua/sliding_window.lua"),
    include_str!("../../../lua/log_list.lua"),
    include_str!("../../../lua/sliding_log.lua"),
    include_str!("../../../lua/in_flight.lua"),
    include_str!("../../../lua/calendar.lua"),
    include_str!("../../../lua/counter.lua"),
    include_str!("../../../lua/batch.lua"),
);

pub(super) fn sha1() -> &'static str {
    static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(SOURCE));
    SCRIPT.get_hash()
}

/// What no public call reaches yet. The rest of the script is tested through the limiter.
#[cfg(all(test, unix))]
mod tests {
    use std::collections::BTreeSet;
    use std::process::{Child, Command, Stdio};
    use std::time::{Duration, Instant};

    use redis::Commands;

    use super::super::group::{Group, Step};
    use super::super::{reply, wire::Arguments};
    use crate::backend::store::{Holders, Value};
    use crate::clock::{Clock, ManualClock};
    use crate::counter::{Check, Lease, Op, Status};
    use crate::limit::Limit;
    use crate::quota::{Algorithm, Quota};

    const SECOND: u64 = 1_000_000;

    struct Server {
        process: Child,
        directory: tempfile::TempDir,
    }

    impl Server {
        fn start() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let binary = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
            let mut command = Command::new(binary);
            command.args(["--port", "0", "--unixsocket", "socket", "--save", ""]);
            let process = command.current_dir(&directory).stdout(Stdio::null()).spawn().unwrap();
            Self { process, directory }
        }

        fn connect(&self) -> redis::Connection {
            let url = format!("redis+unix://{}/socket", self.directory.path().display());
            let (client, started) = (redis::Client::open(url).unwrap(), Instant::now());
            loop {
                match client.get_connection() {
                    Ok(connection) => return connection,
                    Err(error) => assert!(started.elapsed().as_secs() < 30, "{error}"),
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    impl Drop for Server {
        fn drop(&mut self) {
            self.process.kill().and_then(|()| self.process.wait()).unwrap();
        }
    }

    /// The key is the algorithm's name.
    fn run(connection: &mut redis::Connection, clock: &Clock, check: Check<'_>) -> Status {
        let mut group = Group::probe("", Default::default());
        group.steps[0] =
            Step { redis_key: check.quota().algorithm.to_string(), check: check.into_owned() };
        let groups = [group];
        let request = Arguments::new(&groups, Some(clock), None);
        let mut command = redis::cmd("EVAL");
        command.arg(super::SOURCE).arg(1).arg(&request.keys).arg(&request.program[..]);
        let bytes: Vec<u8> = command.query(connection).unwrap();
        reply::parse(&bytes, &groups).unwrap().answers[0][0]
    }

    /// A lease of one of three holders, and what it comes with. Few epochs and small totals make
    /// messages that are stale, repeated and out of order in every way.
    fn random_message(rng: &mut fastrand::Rng) -> (Op, Lease) {
        let (holder, epoch, released) = (rng.u64(1..=3), rng.u64(1..=4), rng.u64(..4));
        let lease =
            Lease { holder, length: 10 * SECOND, epoch, taken: released + rng.u64(..3), released };
        match rng.u8(..20) {
            0 => (Op::Reset, Lease::default()),
            1 => (Op::Pause { length: SECOND }, Lease::default()),
            2..=3 => (
                Op::Renew,
                Lease { holder, epoch, length: rng.u64(..2) * SECOND, ..Lease::default() },
            ),
            4..=8 => (Op::Renew, lease),
            9..=10 => (Op::Peek { need: 1 }, lease),
            _ => (Op::admit(rng.u64(1..3), false), lease),
        }
    }

    #[test]
    fn the_script_and_the_stores_agree_on_lost_repeated_and_reordered_leases() {
        let (server, time, key) = (Server::start(), ManualClock::new(), "ada".into());
        let (mut connection, clock) = (server.connect(), Clock::from(time.clone()));
        // The order of a value's entries, and the time of its last write, mean nothing.
        let meaning = |value: &[u8]| Holders::read(value, clock.now()).to_bytes();
        let entries = |value: Vec<u8>| BTreeSet::from_iter(value[20..].chunks(41).map(Vec::from));
        let (mut denied, mut reset) = (0, 0);
        for seed in 0..60 {
            let (mut rng, mut stored) = (fastrand::Rng::with_seed(seed), Vec::new());
            let limit = Limit::new("slots", Quota::in_flight(5))
                .unwrap()
                .lockout(Duration::from_secs(seed % 2));
            let () = connection.del("in-flight").unwrap();
            for step in 0..60 {
                time.advance(Duration::from_millis(rng.u64(..1_500)));
                let (op, lease) = random_message(&mut rng);
                let check = Check { lease: Some(&lease), ..Check::new(&limit, &key, 1, op) };
                let mut holders = Holders::read(&stored, clock.now());
                let fits = holders.fits(&check, clock.now());
                let (expected, expires) = holders.apply(&check, fits, fits, clock.now());
                stored = expires.map_or(stored, |_| holders.to_bytes());

                let status = run(&mut connection, &clock, check);
                let told = |it: Status| {
                    (it, it.in_flight().has_taken, it.in_flight().was_reset && op != Op::Reset)
                };
                assert!(
                    op == Op::Renew || told(status) == told(expected),
                    "seed {seed}, step {step}"
                );
                let in_redis: Vec<u8> = connection.get("in-flight").unwrap();
                assert_eq!(
                    entries(meaning(&in_redis)),
                    entries(meaning(&stored)),
                    "seed {seed}, step {step}"
                );
                (denied, reset) = (denied + u32::from(!fits), reset + u32::from(told(expected).2));
            }
        }
        assert!(denied > 20 && reset > 20, "{denied} denied, and {reset} told of a reset");
    }

    #[test]
    fn the_latest_pause_refuses_an_unused_key_and_no_refund_lifts_it() {
        let server = Server::start();
        for algorithm in Algorithm::RATES {
            let time = ManualClock::new();
            let clock = Clock::from(time.clone());
            let limit = Limit::new("api", Quota::per_second(10).with_algorithm(algorithm)).unwrap();
            let run =
                |op| run(&mut server.connect(), &clock, Check::new(&limit, &"ada".into(), 1, op));
            for (length, ends_in) in [(2, 2), (30, 30), (2, 30)] {
                let status = run(Op::Pause { length: length * SECOND });
                assert_eq!((status.used(), status.locked_for()), (0, ends_in * SECOND));
            }
            let kept: u64 = server.connect().ttl(algorithm.to_string()).unwrap();
            assert!((20..=30).contains(&(kept - clock.expiry_margin() / SECOND)), "{kept}");

            let ticket = run(Op::charge(3)).ticket();
            assert_eq!(run(Op::Pause { length: SECOND }).used(), 3);
            assert_eq!(run(Op::Refund { units: 3, ticket }).used(), 0);
            time.advance(Duration::from_micros(30 * SECOND - 1));
            assert_eq!(run(Op::admit(1, false)).used(), 0, "{algorithm}");
            time.advance(Duration::from_micros(1));
            assert_eq!(run(Op::admit(1, false)).used(), 1, "{algorithm}");
        }
    }
}
