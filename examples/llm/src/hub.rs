//! Downloads from the Hugging Face hub. `HF_ENDPOINT` names a mirror, and `HF_TOKEN` opens a gated model.

use std::env::var;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;
use etcetera::BaseStrategy;
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;

/// Whether `part` is one name within a folder, and within a URL.
pub fn is_plain(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    part.starts_with(char::is_alphanumeric) && part.chars().all(is_allowed)
}

/// Where the files of `model` are kept.
pub fn folder(model: &str) -> Result<PathBuf> {
    let caches = etcetera::choose_base_strategy()?.cache_dir();
    Ok(caches.join("opforge-llm").join(model))
}

/// Puts `file` in `folder`, whole or not at all.
pub fn download(model: &str, file: &str, folder: &Path) -> Result<()> {
    let hub = var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let agent = ureq::builder()
        .timeout_read(Duration::from_secs(300))
        .build();
    let mut request = agent.get(&format!("{hub}/{model}/resolve/main/{file}"));
    if let Ok(token) = var("HF_TOKEN") {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    let response = request.call()?;
    let bar = ProgressBar::new(response.header("Content-Length").unwrap_or("0").parse()?)
        .with_style(ProgressStyle::with_template(
            "{msg} {wide_bar} {bytes} of {total_bytes}",
        )?)
        .with_message(file.to_owned());
    fs::create_dir_all(folder)?;
    let mut partial = NamedTempFile::new_in(folder)?;
    io::copy(&mut bar.wrap_read(response.into_reader()), &mut partial)?;
    partial.persist(folder.join(file))?;
    Ok(())
}
