//! What a decision costs Redis on a Cluster, where each key is a script call, and on one server.

use crate::http::Server;
use crate::on_redis::Redis;
use crate::servers::Cluster;
use crate::sibling;
use crate::table::{self, medians};

const ROUNDS: usize = 5;
const KEYS: u32 = 10_000;
const TARGET: f64 = 2.0;

pub fn run(redis: &Redis) {
    redis.get::<()>("FLUSHALL");
    let cluster = Cluster::start();
    let shards = cluster.nodes.each_ref().map(|node| Redis::new(&node.url()));
    let playground = |flag: &str, url: &str| {
        let flags =
            "--listen 127.0.0.1:0 --key header:x-api-key --on-failure reject --quota 10000/day";
        Server::start(sibling("playground").args(flags.split(' ')).args([flag, url]))
    };
    let micros_each = |playground: &Server, servers: &[Redis]| {
        let cpu_seconds = || servers.iter().map(Redis::cpu_seconds).sum::<f64>();
        let (before, run) = (cpu_seconds(), playground.wrk("/", KEYS));
        assert_eq!(run.refused, 0.0);
        (cpu_seconds() - before) * 1e6 / run.requests
    };
    let (on_one, on_cluster) =
        (playground("--redis", &redis.url), playground("--redis-cluster", &shards[0].url));
    let [alone, sharded] = medians(
        ROUNDS,
        [&mut || micros_each(&on_one, std::slice::from_ref(redis)), &mut || {
            micros_each(&on_cluster, &shards)
        }],
    );

    table::heading(&["Under wrk", "Redis CPU each", "Decisions a Redis core", "Ratio", "Target"]);
    let verdict = if sharded / alone < TARGET { "met" } else { "**missed**" };
    for (name, micros, target) in [
        ("One server", alone, "none".into()),
        ("Cluster of three", sharded, format!("under {TARGET}, {verdict}")),
    ] {
        println!(
            "| {name} | {micros:.1} µs | {:.0}k/s | {:.2} | {target} |",
            1e3 / micros,
            micros / alone
        );
    }
}
