//! The manual, one page for each subject. These modules hold no code.

/// The pages are those of `docs/`. Of two definitions of a link the first counts, so `links.md` makes
/// the links between files lead to these modules. A page's picture is embedded in the same way.
macro_rules! pages {
    ($($page:ident $(with $picture:literal)?: $file:literal,)*) => {$(
        #[doc = concat!(
            include_str!("links.md"),
            $(include_str!($picture),)?
            "\n",
            include_str!(concat!("../../docs/", $file)),
        )]
        pub mod $page {}
    )*};
}

pages! {
    algorithms with "algorithms.svg.md": "algorithms.md",
    calendar: "calendar.md",
    host: "host.md",
    in_flight: "in-flight.md",
    keys: "keys.md",
    operations: "operations.md",
    pacing: "pacing.md",
    performance with "performance.svg.md": "performance.md",
    postgres: "postgres.md",
    prefetch: "prefetch.md",
    recipes: "recipes.md",
    responses: "responses.md",
    runbook: "runbook.md",
    stores: "stores.md",
    tower_governor: "tower-governor.md",
    waiting: "waiting.md",
}
