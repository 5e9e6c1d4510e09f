//! The playground on Redis under wrk, beside the same server on tower-rate-tier.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::on_redis::Redis;
use crate::sibling;
use crate::table::{self, Unit, medians};

const ROUNDS: usize = 5;

pub struct Server {
    process: Child,
    url: String,
}

pub struct Run {
    pub per_second: f64,
    pub requests: f64,
    pub refused: f64,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let url = line[line.find("http").unwrap()..].split([',', '\n']).next().unwrap().to_owned();
        Self { process, url }
    }

    pub fn wrk(&self, path: &str, keys: u32) -> Run {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/keys.lua");
        let arguments = [
            "-t1",
            "-c128",
            "-d2s",
            "-s",
            script,
            &format!("{}{path}", self.url),
            &keys.to_string(),
        ];
        let output = Command::new("wrk").args(arguments).output().expect("wrk is installed");
        let report = String::from_utf8(output.stdout).unwrap();
        let after = |label| {
            Some(report.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().unwrap())
        };
        let requests = report.split_once(" requests in").unwrap().0.split_whitespace().next_back();
        Run {
            per_second: after("Requests/sec:").unwrap(),
            requests: requests.unwrap().parse().unwrap(),
            refused: after("Non-2xx or 3xx responses:").unwrap_or(0.0),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub fn run(redis: &Redis) {
    table::comparison();
    let mut shares = [0.0; 2];
    for (work, per_day, keys, target) in
        [("admitted", 10_000, 10_000, 1.3), ("a flood on 10 spent keys", 1, 10, 1.6)]
    {
        redis.get::<()>("FLUSHALL");
        let flags = format!(
            "--listen 127.0.0.1:0 --key header:x-api-key --on-failure reject --quota {per_day}/day"
        );
        let servers = [
            Server::start(
                sibling("playground").args(flags.split(' ')).args(["--redis", &redis.url]),
            ),
            Server::start(sibling("tier_server").args([&redis.url, &per_day.to_string()])),
        ];
        // The keys that Redis read for each request, in each server's last round.
        let reached = [Cell::new(0.0), Cell::new(0.0)];
        let rate = |index: usize| {
            let (keys_read, run) = (keys_read(redis), servers[index].wrk("/", keys));
            let admitted = run.requests - run.refused;
            assert!(if per_day == 1 { admitted <= f64::from(keys) } else { run.refused == 0.0 });
            reached[index].set((self::keys_read(redis) - keys_read) / run.requests);
            run.per_second
        };
        let mut exempt = || servers[0].wrk("/healthz", keys).per_second;
        let [ours, theirs, exempt] =
            medians(ROUNDS, [&mut || rate(0), &mut || rate(1), &mut exempt]);
        let work = format!("Playground on Redis, {work}");
        table::row(&work, Unit::PerSecond, ours, ("tower-rate-tier", theirs), target);
        table::row(&work, Unit::PerSecond, ours, ("an exempt path", exempt), 0.0);
        shares = reached.map(|share| 100.0 * share.get());
    }
    let verdict = if shares[0] < 0.1 { "met" } else { "**missed**" };
    println!(
        "| Share of that flood that reaches Redis | {:.3}% | tower-rate-tier {:.0}% | | under 0.1%, {verdict} |",
        shares[0], shares[1]
    );
}

pub fn keys_read(redis: &Redis) -> f64 {
    redis.statistic("keyspace_hits:") + redis.statistic("keyspace_misses:")
}
