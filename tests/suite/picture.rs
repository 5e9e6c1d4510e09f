//! Draws `docs/algorithms.svg` from real decisions, so that it cannot go out of date.

use std::fmt::Write;

use tower_quota::{Limiter, ManualClock, MemoryBackend};

use crate::drawn::assert_is_current;
use crate::support::{ALGORITHMS, limit, seconds};

/// In tenths of a second: one early request, a rush across a window's edge, a lull, and a flood.
fn traffic() -> impl Iterator<Item = u32> {
    [20].into_iter().chain((80..140).step_by(4)).chain((240..400).step_by(4))
}

fn draw() -> Result<String, std::fmt::Error> {
    let x = |tenths: u32| 130 + tenths * 16 / 10;
    let mut svg = String::from(concat!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 270" font-family="sans-serif" font-size="13">"#,
        "\n",
        r#"<rect width="860" height="270" fill="white"/>"#,
        "\n",
        r#"<text x="10" y="22">5 per 10 s. Tall marks are admitted, and short ones are denied.</text>"#,
        "\n",
    ));
    for second in (0..=40).step_by(10) {
        let x = x(second * 10);
        writeln!(svg, r##"<path d="M{x} 38V240" stroke="#ccc"/>"##)?;
        writeln!(svg, r#"<text x="{x}" y="258" text-anchor="middle">{second} s</text>"#)?;
    }
    for (algorithm, y) in ALGORITHMS.into_iter().zip((60..).step_by(40)) {
        let clock = ManualClock::new();
        let (start, limiter) =
            (clock.now(), Limiter::new(MemoryBackend::new().clock(clock.clone())));
        let (mut admitted, mut denied) = (String::new(), String::new());
        for tenths in traffic() {
            clock.set(start + seconds(f64::from(tenths) / 10.0));
            if limiter.check_sync(&limit(&format!("5/10s {algorithm}")), 1).unwrap().is_admitted() {
                write!(admitted, "M{} {}v24", x(tenths), y - 12)?;
            } else {
                write!(denied, "M{} {}v6", x(tenths), y - 3)?;
            }
        }
        writeln!(svg, r#"<text x="10" y="{}">{algorithm}</text>"#, y + 4)?;
        writeln!(svg, r##"<path d="{admitted}" stroke="#0b62a4" stroke-width="4"/>"##)?;
        writeln!(svg, r##"<path d="{denied}" stroke="#d9822b" stroke-width="4"/>"##)?;
        writeln!(
            svg,
            r#"<text x="778" y="{}">{} admitted</text>"#,
            y + 4,
            admitted.matches('M').count()
        )?;
    }
    Ok(svg + "</svg>\n")
}

#[test]
fn the_picture_shows_what_the_code_does() {
    assert_is_current("docs/algorithms.svg", &draw().unwrap());
}
