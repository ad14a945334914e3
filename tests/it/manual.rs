//! The manual's snippets are doctests, if `src/lib.rs` includes their page.

use std::fs;
use std::path::Path;

#[test]
fn every_page_with_rust_in_it_is_compiled() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs").read_dir().unwrap();
    let pages = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let mut pages: Vec<_> = pages.chain(["README.md".into()]).collect();
    pages.retain(|page| {
        fs::read_to_string(root.join(page)).is_ok_and(|text| text.contains("```rust"))
    });
    assert!(!pages.is_empty());
    for page in pages {
        let included = include_str!("../../src/lib.rs").contains(&format!("\"../{page}\""));
        assert!(included, "add {page} to `mod manual` in src/lib.rs");
    }
}
