//! The pages of `docs/` are also rustdoc's guide, where a link to a file would lead nowhere.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::drawn::{assert_is_current, read};

fn pages() -> Vec<String> {
    let modules = read("src/guide/mod.rs");
    let files = modules.lines().filter_map(|line| line.strip_suffix("\",")?.split_once(": \""));
    files.map(|(_, file)| read(&format!("docs/{file}"))).collect()
}

/// Where a link to a file of `docs/` leads in rustdoc.
fn in_rustdoc(target: &str) -> String {
    let file = target.split('#').next().unwrap();
    let content = read(&format!("docs/{file}"));
    match target.split_once(".md") {
        Some((page, anchor)) => {
            let slug = |heading: &str| {
                let kept = heading.chars().filter(|&c| c.is_alphanumeric() || "- ".contains(c));
                format!("#{}", kept.collect::<String>().trim().to_lowercase().replace(' ', "-"))
            };
            let mut headings = content.lines().filter(|line| line.starts_with("##"));
            assert!(anchor.is_empty() || headings.any(|it| slug(it) == anchor), "{target}");
            format!("crate::guide::{}{anchor}", page.replace('-', "_"))
        }
        None => format!("data:image/svg+xml;base64,{}", BASE64_STANDARD.encode(content)),
    }
}

#[test]
fn every_link_between_pages_has_its_twin_for_rustdoc() {
    let mut twins = std::collections::BTreeSet::new();
    for page in pages() {
        for target in page.split("](").skip(1) {
            let target = target.split(')').next().unwrap();
            assert!(
                target.starts_with('#'),
                "link to {target} by a label, defined at the page's end"
            );
        }
        for (label, target) in
            page.lines().filter_map(|line| line.strip_prefix('[')?.split_once("]: "))
        {
            let twin = format!("[{label}]: {}\n", in_rustdoc(target));
            match target.ends_with(".svg") {
                true => assert_is_current(&format!("src/guide/{target}.md"), &twin),
                false => _ = twins.insert(twin),
            }
        }
    }
    assert!(twins.len() > 10);
    assert_is_current("src/guide/links.md", &String::from_iter(twins));
}
