//! The rows of `memory` and `layer` again, in instructions as callgrind counts them. Unlike times,
//! those repeat to within a few in a hundred.

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Set for the process that runs under callgrind, to the name that its dumps begin with.
const DUMPS: &str = "BENCH_CALLGRIND_DUMPS";

/// Runs this program again, under callgrind.
pub fn run(redis_url: &str) {
    let folder = tempfile::tempdir().unwrap();
    let dumps = folder.path().join("callgrind.out");
    let counted = std::any::type_name_of_val(&counted_by_callgrind);
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind"])
        .args([format!("--zero-before={counted}"), format!("--dump-after={counted}")])
        .arg(format!("--callgrind-out-file={}", dumps.display()))
        .arg(env::current_exe().unwrap())
        .args([redis_url, "memory", "layer"])
        .env(DUMPS, dumps)
        .status();
    match status {
        Ok(status) => assert!(status.success()),
        Err(error) => {
            println!("\nNo instructions were counted, since valgrind did not start: {error}")
        }
    }
}

pub fn are_counted() -> bool {
    env::var_os(DUMPS).is_some()
}

/// How many instructions `work` takes, on all threads.
pub fn of(work: impl FnOnce()) -> f64 {
    static DUMPED: AtomicUsize = AtomicUsize::new(0);
    let mut work = Some(work);
    counted_by_callgrind(&mut || work.take().unwrap()());
    let path = format!("{}.{}", env::var(DUMPS).unwrap(), DUMPED.fetch_add(1, Relaxed) + 1);
    let dump = std::fs::read_to_string(path).unwrap();
    dump.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
}

/// callgrind finds this function by its name.
#[inline(never)]
fn counted_by_callgrind(work: &mut dyn FnMut()) {
    work();
    // Otherwise the call above is a jump, and callgrind sees this function end before the work.
    std::hint::black_box(());
}
