//! The check that users run passes sound stores, and names the flaw of others.

use futures_util::future::join_all;
use tower_quota::test_util::check_store;

use super::map::{Flaw, Map};
use crate::support::SqliteStore;

#[tokio::test(start_paused = true)]
async fn sound_stores_pass() {
    let (directory, map) = (tempfile::tempdir().unwrap(), Map::with(Flaw::FirstTriesStaleValues));
    let sqlite = || SqliteStore::open(directory.path().join("quota")).unwrap();
    tokio::try_join!(check_store(sqlite(), sqlite()), check_store(map.clone(), map)).unwrap();
}

#[tokio::test]
async fn flawed_stores_fail() {
    let flaws = [
        (Flaw::LocksNothing, "loses updates"),
        (Flaw::LocksOnlyRowsThatExist, "loses updates"),
        (Flaw::WritesOnlySomeKeys, "writes only some"),
        (Flaw::RoundsExpiriesDown, "expires values early"),
        (Flaw::KeepsTheFirstExpiry, "expires values early"),
        (Flaw::CutsValuesShort, "long value"),
        (Flaw::CutsKeysShort, "long keys"),
        (Flaw::CountsMillisAsMicros, "over an hour"),
        (Flaw::Fails, "the disk is full"),
    ];
    let check = async |(flaw, complaint)| {
        let map = Map::with(flaw);
        let error = check_store(map.clone(), map).await.expect_err(complaint).to_string();
        assert!(
            error.starts_with("the store Map ") && error.contains(complaint),
            "{flaw:?}: {error}"
        );
    };
    join_all(flaws.map(check)).await;
}
