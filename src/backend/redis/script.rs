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
    use std::process::{Child, Command, Stdio};
    use std::time::{Duration, Instant};

    use redis::Commands;

    use super::super::job::{Job, Step};
    use super::super::{reply, wire::Request};
    use crate::clock::{Clock, ManualClock};
    use crate::counter::{Check, Op, Status};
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
    fn run(server: &Server, clock: &Clock, algorithm: Algorithm, op: Op) -> Status {
        let limit = Limit::new("api", Quota::per_second(10).with_algorithm(algorithm)).unwrap();
        let check = Check::new(&limit, &"ada".into(), 1, op).into_owned();
        let mut job = Job::probe("", Default::default());
        job.steps[0] = Step { redis_key: algorithm.to_string(), check };
        let jobs = [job];
        let request = Request::new(&jobs, Some(clock), None);
        let mut command = redis::cmd("EVAL");
        command.arg(super::SOURCE).arg(1).arg(&request.keys).arg(&request.program[..]);
        let bytes: Vec<u8> = command.query(&mut server.connect()).unwrap();
        reply::parse(&bytes, &jobs).unwrap().answers[0][0]
    }

    #[test]
    fn the_latest_pause_refuses_an_unused_key_and_no_refund_lifts_it() {
        let server = Server::start();
        for algorithm in Algorithm::RATES {
            let time = ManualClock::new();
            let clock = Clock::from(time.clone());
            let run = |op| run(&server, &clock, algorithm, op);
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
