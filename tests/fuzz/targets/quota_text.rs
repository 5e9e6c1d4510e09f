#![no_main]

use tower_quota::Quota;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(quota) = text.parse::<Quota>() {
        assert_eq!(quota.to_string().parse::<Quota>().unwrap(), quota);
    }
});
