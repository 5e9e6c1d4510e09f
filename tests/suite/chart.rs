//! Draws `docs/performance.svg` from the benchmark's rows in `docs/performance.md`.

use std::fmt::Write;

use crate::drawn::{assert_is_current, read};

/// The rows to draw, by their work and their peer.
const ROWS: [(&str, &str); 12] = [
    ("Check, 10,000 addresses", "governor"),
    ("Check, 1,000,000 keys of 40 bytes", "governor"),
    ("Layer, admitted, no headers", "tower_governor"),
    ("Layer, admitted, with headers", "tower_governor"),
    ("axum under wrk", "tower_governor"),
    ("Redis, one caller", "tower-rate-tier"),
    ("Redis, 256 callers, 10,000 keys", "tower-rate-tier"),
    ("Redis, 256 callers, 10,000 keys", "pooled INCR"),
    ("Redis, 256 callers, one key", "tower-rate-tier"),
    ("Redis, 256 callers, one key", "pooled INCR"),
    ("Postgres, 256 callers, 10,000 keys", "pooled upsert"),
    ("Postgres, 256 callers, one key", "pooled upsert"),
];
const ROW_HEIGHT: usize = 26;
const TOP: usize = 40;
const BOTTOM: usize = TOP + ROWS.len() * ROW_HEIGHT;

fn ratio(page: &str, work: &str, peer: &str) -> f64 {
    let of_row = |line: &str| match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
        ["", named, _, theirs, ratio, ""] if named == work && theirs.starts_with(peer) => {
            ratio.parse().ok()
        }
        _ => None,
    };
    page.lines().find_map(of_row).unwrap_or_else(|| panic!("no row has {work} beside {peer}"))
}

/// The scale is logarithmic, so that half as fast and twice as fast are bars of one length.
fn x(ratio: f64) -> i32 {
    500 + (ratio.log2() * 52.0).round() as i32
}

fn draw(page: &str) -> Result<String, std::fmt::Error> {
    let (mut svg, height, even) = (String::new(), BOTTOM + 30, x(1.0));
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}" font-family="sans-serif" font-size="13">
<rect width="860" height="{height}" fill="white"/>
<text x="10" y="22">Our speed as a multiple of the peer's. A bar to the left means that the peer is faster.</text>"#
    )?;
    for tick in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0] {
        let (x, y) = (x(tick), BOTTOM + 18);
        writeln!(svg, r##"<path d="M{x} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>"##)?;
        writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="middle">{tick}×</text>"#)?;
    }
    for ((work, peer), middle) in ROWS.into_iter().zip((TOP + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT))
    {
        let (ratio, y) = (ratio(page, work, peer), middle + 4);
        let (end, colour) = (x(ratio), if ratio < 1.0 { "#d9822b" } else { "#0b62a4" });
        writeln!(svg, r#"<text x="10" y="{y}">{work}</text>"#)?;
        writeln!(svg, r##"<text x="270" y="{y}" fill="#666">{peer}</text>"##)?;
        writeln!(svg, r#"<path d="M{even} {middle}H{end}" stroke="{colour}" stroke-width="16"/>"#)?;
        writeln!(svg, r#"<text x="{}" y="{y}">{ratio:.2}</text>"#, end.max(even) + 6)?;
    }
    Ok(svg + "</svg>\n")
}

#[test]
fn the_chart_shows_what_the_tables_say() {
    assert_is_current("docs/performance.svg", &draw(&read("docs/performance.md")).unwrap());
}
