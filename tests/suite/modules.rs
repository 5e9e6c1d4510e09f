use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

fn files(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn modules_import_only_from_the_rows_above_them_in_the_architecture_page() {
    let page = include_str!("../../docs/architecture.md");
    let rows = page.lines().filter(|line| line.starts_with("| `"));
    let names =
        |row: &'static str| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
    let rows: Vec<Vec<&str>> = rows.map(names).collect();
    assert!(rows.len() > 5);

    for (index, row) in rows.iter().enumerate() {
        for module in row {
            let allowed = [rows[..index].concat(), vec![module]].concat();
            for file in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module)) {
                let source = std::fs::read_to_string(&file).unwrap();
                let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
                for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                    let used =
                        path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                    assert!(allowed.contains(&used), "{} uses crate::{used}", file.display());
                }
            }
        }
    }
}

/// The files beside this one that it names after `super::`.
fn siblings_used(file: &Path) -> Vec<PathBuf> {
    let source = std::fs::read_to_string(file).unwrap();
    let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let is_outside_name = |c: char| !c.is_alphanumeric() && c != '_';
    let names = code.split("super::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(is_outside_name).collect(),
        None => vec![path.split(is_outside_name).next().unwrap()],
    });
    let siblings = names.map(|name| file.with_file_name(format!("{name}.rs")));
    siblings.filter(|sibling| sibling.exists() && sibling != file).collect()
}

#[test]
fn files_of_one_folder_do_not_import_each_other_in_a_circle() {
    let files = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let files = files.iter().filter(|file| file.exists() && !file.ends_with("mod.rs"));
    let mut left: BTreeMap<_, _> = files.map(|file| (file, siblings_used(file))).collect();
    assert!(left.values().flatten().count() > 50);

    // A file that imports none of those that are left is in no circle.
    while let Some((&file, _)) =
        left.iter().find(|(_, used)| !used.iter().any(|used| left.contains_key(used)))
    {
        left.remove(file);
    }
    assert!(left.is_empty(), "these are in a circle, or import from one: {:#?}", left.keys());
}
