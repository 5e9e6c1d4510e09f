//! Interleaved rounds, and the rows that report them.

// The path is given because two binaries include this file, from different folders.
#[path = "instructions.rs"]
pub mod instructions;

use std::time::Instant;

pub type Contender<'a> = &'a mut dyn FnMut() -> f64;

/// Each contender's median. They take turns, in an order that rotates, after one round to warm up.
pub fn medians<const N: usize>(rounds: usize, contenders: [Contender<'_>; N]) -> [f64; N] {
    let rounds = if instructions::are_counted() { 1 } else { rounds };
    let mut results = [(); N].map(|()| Vec::new());
    for round in 0..=rounds {
        for index in (0..N).map(|turn| (turn + round) % N) {
            let result = contenders[index]();
            results[index].extend((round > 0).then_some(result));
        }
    }
    results.map(|mut results| percentile(&mut results, 0.5))
}

pub fn percentile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

/// Under callgrind it gives instructions instead.
pub fn nanos_each(count: usize, work: impl FnOnce()) -> f64 {
    if instructions::are_counted() {
        return instructions::of(work) / count as f64;
    }
    let started = Instant::now();
    work();
    started.elapsed().as_nanos() as f64 / count as f64
}

pub fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn comparison() {
    heading(&["Work", "Ours", "Peer", "Ratio", "Target"]);
}

#[derive(Clone, Copy)]
pub enum Unit {
    Nanos,
    PerSecond,
    Megabytes,
}

/// A ratio above 1 is in our favour. A target of 0 is none, and targets are for times only.
pub fn row(work: &str, unit: Unit, ours: f64, (peer, theirs): (&str, f64), target: f64) {
    let show = |value: f64| match unit {
        Unit::Nanos if instructions::are_counted() => format!("{value:.0} instructions"),
        Unit::Nanos => format!("{value:.0} ns"),
        Unit::PerSecond => format!("{:.1}k/s", value / 1e3),
        Unit::Megabytes => format!("{value:.2} MB"),
    };
    let ratio = if matches!(unit, Unit::PerSecond) { ours / theirs } else { theirs / ours };
    let verdict = if ratio >= target { "met" } else { "**missed**" };
    let has_target = target > 0.0 && !instructions::are_counted();
    let target = if has_target { format!("{target:.2}, {verdict}") } else { "none".into() };
    println!("| {work} | {} | {peer} {} | {ratio:.2} | {target} |", show(ours), show(theirs));
}
