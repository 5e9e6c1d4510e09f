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
                    let used = path.split(|c: char| !c.is_alphanumeric()).next().unwrap();
                    assert!(allowed.contains(&used), "{} uses crate::{used}", file.display());
                }
            }
        }
    }
}
