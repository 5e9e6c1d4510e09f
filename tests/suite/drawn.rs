//! Files that tests make from the code or from other files, so that they cannot go stale.

use std::path::{Path, PathBuf};

fn whole(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub(crate) fn read(path: &str) -> String {
    std::fs::read_to_string(whole(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

pub(crate) fn assert_is_current(path: &str, drawn: &str) {
    if std::env::var_os("REDRAW").is_some() {
        std::fs::write(whole(path), drawn).unwrap();
    }
    assert!(read(path) == drawn, "{path} is stale; run scripts/redraw");
}
