//! Kernels and plans on disk: one checksummed file each, shared between processes without locks.
//!
//! A file is published by rename, so it is whole or absent. Its modification time is its last
//! use. Any I/O failure is a miss.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::SystemTime;

use blake3::Hash;
use etcetera::BaseStrategy;

const DEFAULT_MEGABYTES: u64 = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Kernel,
    Plan,
}

impl Kind {
    /// Ends the name of every file that is ours to evict, half-written ones included.
    fn suffix(self) -> &'static str {
        match self {
            Self::Kernel => ".opforge-kernel",
            Self::Plan => ".opforge-plan",
        }
    }
}

pub struct DiskCache {
    folder: PathBuf,
    capacity: u64,
    /// Bytes that this process may still add before it must measure the folder again.
    allowance: Mutex<u64>,
}

impl DiskCache {
    pub fn new(folder: PathBuf, capacity: u64) -> Self {
        Self {
            folder,
            capacity,
            allowance: Mutex::new(0),
        }
    }

    /// The cache that the environment asks for, or why there is none.
    pub fn configured() -> Result<&'static Self, &'static str> {
        static CACHE: LazyLock<Result<DiskCache, String>> = LazyLock::new(|| {
            DiskCache::from_environment()
                .inspect_err(|why| tracing::info!(%why, "the disk cache is off"))
        });
        CACHE.as_ref().map_err(String::as_str)
    }

    fn from_environment() -> Result<Self, String> {
        let setting = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let megabytes = match setting("OPFORGE_CACHE_MB") {
            None => DEFAULT_MEGABYTES,
            Some(text) => (text.to_str().and_then(|text| text.parse().ok()))
                .ok_or_else(|| format!("OPFORGE_CACHE_MB is {text:?}, not a whole number"))?,
        };
        if megabytes == 0 {
            return Err("OPFORGE_CACHE_MB is 0".into());
        }
        let folder = match setting("OPFORGE_CACHE_DIR") {
            Some(folder) => folder.into(),
            None => etcetera::base_strategy::choose_native_strategy()
                .map_err(|_| "there is no home folder, and OPFORGE_CACHE_DIR is not set")?
                .cache_dir()
                .join("opforge"),
        };
        Ok(Self::new(folder, megabytes.saturating_mul(1 << 20)))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn load(&self, kind: Kind, key: &Hash) -> Option<Vec<u8>> {
        let path = self.path(kind, key);
        let mut contents = fs::read(&path).ok()?;
        let (sum, payload) = contents.split_at_checked(blake3::OUT_LEN)?;
        if checksum(key, payload) != *sum {
            tracing::warn!(path = %path.display(), "an entry of the disk cache is damaged");
            return None;
        }
        // A read-only cache still serves; it only loses its order of use.
        let file = File::options().write(true).open(&path);
        _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        Some(contents.split_off(blake3::OUT_LEN))
    }

    pub fn store(&self, kind: Kind, key: &Hash, payload: &[u8]) {
        if let Err(error) = self.publish(kind, key, payload) {
            tracing::warn!(%error, ?kind, "the disk cache could not be written");
        }
    }

    fn publish(&self, kind: Kind, key: &Hash, payload: &[u8]) -> io::Result<()> {
        let size = (blake3::OUT_LEN + payload.len()) as u64;
        if size > self.capacity {
            return Err(io::Error::other("the entry is larger than the whole cache"));
        }
        let mut file = self.temporary_file()?;
        self.make_room(size)?;
        file.write_all(checksum(key, payload).as_bytes())?;
        file.write_all(payload)?;
        file.persist(self.path(kind, key))?;
        Ok(())
    }

    /// A new file in the folder, which only this user can read and which goes when dropped.
    pub fn temporary_file(&self) -> io::Result<tempfile::NamedTempFile> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.folder)?;
        tempfile::Builder::new()
            .suffix(Kind::Kernel.suffix())
            .tempfile_in(&self.folder)
    }

    /// Evicts until `size` bytes fit, and some slack, so that the folder is not listed each time.
    fn make_room(&self, size: u64) -> io::Result<()> {
        let mut allowance = self
            .allowance
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if *allowance < size {
            let wanted = size.max(self.capacity / 32);
            let mut files = self.files()?;
            files.sort();
            let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
            for (_, size, path) in files {
                if total <= self.capacity - wanted {
                    break;
                }
                // Another process may have evicted it first.
                _ = fs::remove_file(path);
                total -= size;
            }
            *allowance = wanted;
        }
        *allowance -= size;
        Ok(())
    }

    /// The last use, size and path of each file.
    pub fn files(&self) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
        let entries = fs::read_dir(&self.folder)?.flatten();
        let ours = entries.filter(|entry| {
            let name = entry.file_name();
            let suffixes = [Kind::Kernel, Kind::Plan].map(Kind::suffix);
            suffixes
                .iter()
                .any(|suffix| name.to_string_lossy().ends_with(suffix))
        });
        let described = ours.filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        });
        Ok(described.collect())
    }

    fn path(&self, kind: Kind, key: &Hash) -> PathBuf {
        self.folder.join(format!("{key}{}", kind.suffix()))
    }
}

/// Covers the key too, so that a file under the wrong name is a miss.
fn checksum(key: &Hash, payload: &[u8]) -> Hash {
    blake3::keyed_hash(key.as_bytes(), payload)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Kind::Kernel;
    use super::*;

    fn key(number: u32) -> Hash {
        blake3::hash(&number.to_le_bytes())
    }

    fn cache(capacity: u64) -> (tempfile::TempDir, DiskCache) {
        let parent = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(parent.path().join("cache"), capacity);
        (parent, cache)
    }

    #[test]
    fn a_thousand_kernels_stay_under_the_cap() {
        let (_parent, cache) = cache(1 << 20);
        for number in 0..1000 {
            cache.publish(Kernel, &key(number), &[7; 5000]).unwrap();
            assert_eq!(cache.load(Kernel, &key(number)).unwrap(), [7; 5000]);
            let total: u64 = cache.files().unwrap().iter().map(|file| file.1).sum();
            assert!(total <= 1 << 20, "{total} bytes after {number} kernels");
        }
        assert!(cache.files().unwrap().len() > 150);
    }

    #[test]
    fn eviction_takes_the_least_recently_used_and_spares_other_files() {
        let (_parent, cache) = cache(3500);
        for number in 0..3 {
            cache.publish(Kernel, &key(number), &[0; 1000]).unwrap();
            let file = File::options()
                .write(true)
                .open(cache.path(Kernel, &key(number)));
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1000 + u64::from(number));
            file.unwrap().set_modified(time).unwrap();
        }
        let notes = cache.folder().join("notes.txt");
        fs::write(&notes, [0; 9000]).unwrap();
        cache.load(Kernel, &key(0)).unwrap();
        cache.publish(Kernel, &key(3), &[0; 1000]).unwrap();
        let kept = [0, 1, 2, 3].map(|number| cache.load(Kernel, &key(number)).is_some());
        assert_eq!(kept, [true, false, true, true]);
        assert!(notes.exists());
    }

    #[test]
    fn a_file_under_another_name_is_a_miss() {
        let (_parent, cache) = cache(1 << 20);
        cache.publish(Kernel, &key(0), b"kernel").unwrap();
        fs::rename(cache.path(Kernel, &key(0)), cache.path(Kernel, &key(1))).unwrap();
        assert_eq!(cache.load(Kernel, &key(1)), None);
    }

    #[cfg(unix)]
    #[test]
    fn only_the_user_has_access() {
        use std::os::unix::fs::PermissionsExt;

        let (_parent, cache) = cache(1 << 20);
        cache.publish(Kernel, &key(0), b"kernel").unwrap();
        for path in [cache.folder(), &cache.path(Kernel, &key(0))] {
            assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
        }
    }
}
