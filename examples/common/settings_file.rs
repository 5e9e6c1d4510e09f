//! Keeps a limiter's settings as a JSON file has them, such as one that every replica mounts.

use std::path::{Path, PathBuf};
use std::{fs::File, io::Read, thread, time::Duration};

use tower::BoxError;
use tower_quota::{Limiter, Settings};

const LOOK_EVERY: Duration = Duration::from_millis(200);
const MAX_BYTES: u64 = 64 << 20;

/// Applies the file now, and again whenever it changes. Only now is a bad file an error. Later it is
/// logged, and the last good settings stay.
pub(crate) fn follow(path: PathBuf, limiter: Limiter) -> Result<(), BoxError> {
    let mut last = read(&path);
    apply(&last, &limiter).map_err(|error| format!("{}: {error}", path.display()))?;
    // The contents are compared, since a file's time may be too coarse, or be copied with it.
    thread::spawn(move || {
        loop {
            thread::sleep(LOOK_EVERY);
            let contents = read(&path);
            if contents != last
                && let Err(error) = apply(&contents, &limiter)
            {
                tracing::error!(target: "settings", "{}: {error}; the settings stay", path.display());
            }
            last = contents;
        }
    });
    Ok(())
}

/// Windows saves text with a byte-order mark, and sometimes as UTF-16. JSON readers take neither.
pub(crate) fn parse(bytes: &[u8]) -> Result<Settings, BoxError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(serde_json::from_str(&text)?),
        _ => Err("it is not UTF-8; save it as that".into()),
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let length = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    match length.map_err(|error| error.to_string())? as u64 {
        0..=MAX_BYTES => Ok(bytes),
        _ => Err(format!("it is over {} MiB", MAX_BYTES >> 20)),
    }
}

fn apply(contents: &Result<Vec<u8>, String>, limiter: &Limiter) -> Result<(), BoxError> {
    // The limiter logs its warnings itself.
    limiter.apply(&parse(contents.as_ref().map_err(String::clone)?)?)?;
    Ok(())
}
