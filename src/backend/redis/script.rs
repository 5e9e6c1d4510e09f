//! The Lua script, joined from the files in `lua/`.

use std::sync::LazyLock;

pub(super) const SOURCE: &str = concat!(
    include_str!("../../../lua/prelude.lua"),
    include_str!("../../../lua/token_bucket.lua"),
    include_str!("../../../lua/fixed_window.lua"),
    include_str!("../../../lua/sliding_window.lua"),
    include_str!("../../../lua/sliding_log.lua"),
    include_str!("../../../lua/batch.lua"),
);

pub(super) fn sha1() -> &'static str {
    static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(SOURCE));
    SCRIPT.get_hash()
}
