//! Compiled programs on disk.
//!
//! An entry is one file: a checksum, the key's length, the key and the value. It appears by an
//! atomic rename, so processes need no lock. The whole key is compared, so a clash of names is a
//! miss. So is anything damaged, and a failure to write only costs the next process some time.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

const MOST_BYTES: u64 = 256 << 20;
/// How the names of entries, and of those being written, end. No other file is ever removed.
const SUFFIX: &str = ".cubin-entry";

pub(crate) struct Cache {
    folder: PathBuf,
    most_bytes: u64,
}

impl Cache {
    /// The user's cache, unless it is turned off.
    pub fn open() -> Option<Self> {
        Some(Self { folder: tenfuse_host::cache_folder()?.join("cuda"), most_bytes: MOST_BYTES })
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.path(key);
        let entry = fs::read(&path).ok()?;
        let (checksum, rest) = entry.split_first_chunk()?;
        let value = rest.strip_prefix(&key.len().to_le_bytes())?.strip_prefix(key.as_bytes())?;
        if u64::from_le_bytes(*checksum) != hash(rest) {
            return None;
        }
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(value.into())
    }

    pub fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let rest = [&key.len().to_le_bytes(), key.as_bytes(), value].concat();
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
        file.write_all(&hash(&rest).to_le_bytes())?;
        file.write_all(&rest)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// Removes the entries that were used longest ago, until the rest are within the bound.
    pub fn trim(&self) {
        let files = self.folder.read_dir().into_iter().flatten().flatten();
        let ours = files.filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX));
        let mut entries: Vec<_> = ours
            .filter_map(|file| {
                let metadata = file.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), file.path()))
            })
            .collect();
        entries.sort();
        let mut total = 0;
        for (_, bytes, path) in entries.into_iter().rev() {
            total += bytes;
            if total > self.most_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{:016x}{SUFFIX}", hash(key.as_bytes())))
    }
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn cache(most_bytes: u64) -> (tempfile::TempDir, Cache) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("cuda");
        (root, Cache { folder, most_bytes })
    }

    #[test]
    fn only_the_same_key_hits() {
        let (_root, cache) = cache(MOST_BYTES);
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"value").unwrap();
        assert_eq!(cache.get("key").unwrap(), b"value");
        for clash in ["ke", "kez", "keyv"] {
            fs::copy(cache.path("key"), cache.path(clash)).unwrap();
            assert_eq!(cache.get(clash), None);
        }
    }

    #[test]
    fn any_damage_is_a_miss_and_can_be_repaired() {
        let (_root, cache) = cache(MOST_BYTES);
        cache.put("key", b"value").unwrap();
        let whole = fs::read(cache.path("key")).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(cache.path("key"), damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
        cache.put("key", b"value").unwrap();
        assert_eq!(cache.get("key").unwrap(), b"value");
    }

    #[test]
    fn trimming_keeps_what_was_used_last_and_files_of_others() {
        let (_root, cache) = cache(2500);
        for (key, age) in [("a", 30), ("b", 20), ("c", 10)] {
            cache.put(key, &[0; 1000]).unwrap();
            let then = SystemTime::now() - Duration::from_secs(age);
            File::open(cache.path(key)).unwrap().set_modified(then).unwrap();
        }
        fs::write(cache.folder.join("notes"), [0; 5000]).unwrap();
        cache.get("a").unwrap();
        cache.trim();
        assert_eq!(["a", "b", "c"].map(|key| cache.get(key).is_some()), [true, false, true]);
        assert!(cache.folder.join("notes").exists());
    }

    #[test]
    fn readers_see_whole_entries_while_others_write() {
        let (_root, cache) = cache(MOST_BYTES);
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let cache = &cache;
                scope.spawn(move || {
                    for _ in 0..20 {
                        cache.put("key", &[writer; 50_000]).unwrap();
                        cache.trim();
                        let value = cache.get("key").unwrap();
                        assert_eq!(value, [value[0]; 50_000]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_folder_that_cannot_be_made_only_misses() {
        let (_root, cache) = cache(MOST_BYTES);
        fs::write(&cache.folder, "a file in the way").unwrap();
        assert!(cache.put("key", b"value").is_err());
        cache.trim();
        assert_eq!(cache.get("key"), None);
    }
}
