//! Measures tower-quota beside its peers, and prints Markdown tables. `scripts/bench` runs it.
//!
//! Usage: `bench REDIS_URL [memory|layer|instructions|on-call|application|size|waiting|redis|cpu|http|cluster|distance|in-flight|algorithms|growth|carry-over|prefetch|prefetch-traffic|postgres|postgres-size]...`

mod algorithms;
mod application;
mod carrying_over;
mod cluster;
mod distance;
mod far_waiters;
mod growth;
mod http;
mod in_flight;
mod layer;
mod memory;
mod on_call;
mod on_postgres;
mod on_redis;
mod postgres_size;
mod prefetch;
mod redis_cpu;
mod servers;
mod table;

use std::process::Command;

/// It takes ten minutes.
const ONLY_WHEN_NAMED: &str = "postgres-size";

/// The other binaries of this package lie beside this one.
fn sibling(name: &str) -> Command {
    Command::new(std::env::current_exe().unwrap().with_file_name(name))
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (url, wanted) = arguments.split_first().expect("the first argument is a Redis URL");
    let redis = on_redis::Redis::new(url);
    let sections: [(&str, &dyn Fn()); 20] = [
        ("memory", &memory::run),
        ("layer", &layer::run),
        ("instructions", &|| table::instructions::run(url)),
        ("on-call", &on_call::run),
        ("application", &application::run),
        ("size", &|| assert!(sibling("sizes").status().unwrap().success())),
        ("waiting", &|| {
            assert!(sibling("waiters").status().unwrap().success());
            far_waiters::run(&redis);
        }),
        ("redis", &|| on_redis::run(&redis)),
        ("cpu", &|| redis_cpu::run(&redis)),
        ("http", &|| http::run(&redis)),
        ("cluster", &|| cluster::run(&redis)),
        ("distance", &|| distance::run(&redis)),
        ("in-flight", &|| in_flight::run(&redis)),
        ("algorithms", &|| algorithms::run(&redis)),
        ("growth", &|| growth::run(&redis)),
        ("carry-over", &|| carrying_over::run(&redis)),
        ("prefetch", &|| prefetch::speed(&redis)),
        ("prefetch-traffic", &|| prefetch::traffic(&redis)),
        ("postgres", &|| on_postgres::run(&redis)),
        (ONLY_WHEN_NAMED, &postgres_size::run),
    ];
    for name in wanted {
        assert!(sections.iter().any(|(known, _)| known == name), "no section is called {name}");
    }
    for (name, section) in sections {
        if (wanted.is_empty() && name != ONLY_WHEN_NAMED)
            || wanted.iter().any(|wanted| wanted == name)
        {
            section();
        }
    }
}
