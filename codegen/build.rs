//! Fingerprints this crate's source, so that a saved plan is used only by the compiler that made
//! it. The version would not do: it stays the same from one commit to the next.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, io};

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let children = path.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut children = children.collect::<io::Result<Vec<_>>>()?;
    children.retain(|child| child.is_dir() || child.extension() == Some("rs".as_ref()));
    children.sort();
    children
        .iter()
        .try_for_each(|child| hash_tree(child, hasher))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // The macro's build makes no plans, and need not be redone when the planner changes.
    if env::var_os("CARGO_FEATURE_GPU").is_none() {
        return Ok(());
    }
    let mut hasher = DefaultHasher::new();
    hash_tree(Path::new("src"), &mut hasher)?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=SOURCE_FINGERPRINT={:x}", hasher.finish());
    Ok(())
}
