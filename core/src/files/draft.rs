//! Replacing files so that nobody sees half of one.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tempfile::TempPath;
use tenfuse_ir::{Result, bail, error};

use super::{in_file, io_error};

/// The temporary names so far, in a process that tracks them. Files are made and renamed under its
/// lock. Other processes have no such lock, which a fork could leave held for ever.
static TRACKED: OnceLock<Mutex<Vec<PathBuf>>> = OnceLock::new();

fn tracked() -> Option<MutexGuard<'static, Vec<PathBuf>>> {
    TRACKED.get().map(|names| names.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A file that is whole and on the disk, under a temporary name. Dropping it removes it.
pub(crate) struct Draft {
    temporary: TempPath,
    /// The name that it was given, and where that leads.
    name: PathBuf,
    place: PathBuf,
}

impl Draft {
    /// Writes a temporary file beside `path`.
    pub fn new(
        path: &Path,
        write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
    ) -> Result<Self> {
        in_file(path, |name| {
            // A link is written through, as an ordinary write would be.
            let place = fs::canonicalize(name).unwrap_or_else(|_| name.into());
            let existing = fs::metadata(&place).ok();
            if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
                bail!(Io, "it is not a regular file");
            }
            let names = tracked();
            let (file, temporary) = beside(&place)?;
            names.into_iter().for_each(|mut names| names.push(temporary.to_path_buf()));
            let mut writer = BufWriter::new(&file);
            write(&mut writer)?;
            writer.into_inner().map_err(|failure| io_error(failure.into_error()))?;
            let permitted = existing.map_or(Ok(()), |old| file.set_permissions(old.permissions()));
            permitted.and_then(|()| file.sync_all()).map_err(io_error)?;
            Ok(Self { temporary, name: name.into(), place })
        })
    }

    /// Renames it into place. Whoever has mapped the earlier file keeps that one's contents.
    pub fn commit(self) -> Result<()> {
        let _uninterrupted = tracked();
        self.rename()
    }

    fn rename(self) -> Result<()> {
        let renamed = self.temporary.persist(&self.place);
        renamed.map_err(|failure| io_error(failure.error).at(self.name.display()))?;
        // This makes the new name outlast a power cut, where the file system allows it.
        let _ = File::open(folder(&self.place)).and_then(|folder| folder.sync_all());
        Ok(())
    }

    /// Commits a file that this one refers to, and then this one. Two renames are not atomic, so
    /// the earlier version of this one stands aside meanwhile: it is never seen beside the new other.
    pub fn commit_after(self, other: Self) -> Result<()> {
        let _uninterrupted = tracked();
        if !self.place.exists() {
            return other.rename().and_then(|()| self.rename());
        }
        let aside = in_file(&self.name, |_| {
            let (_, aside) = beside(&self.place)?;
            fs::rename(&self.place, &aside).map(|()| aside).map_err(io_error)
        })?;
        if let Err(error) = other.rename() {
            let _ = aside.persist(&self.place).map_err(|failure| failure.path.keep());
            return Err(error);
        }
        self.rename()
    }
}

#[cfg(feature = "cli")]
impl Draft {
    /// Starts to note temporary files, for [`Draft::discard_all_and`].
    pub fn track() {
        TRACKED.get_or_init(Mutex::default);
    }

    /// Removes every temporary file, and lets no draft be begun or committed while `end` runs.
    pub fn discard_all_and(end: impl FnOnce()) {
        let names = tracked();
        for name in names.iter().flat_map(|names| names.iter()) {
            let _ = fs::remove_file(name);
        }
        end();
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

fn beside(path: &Path) -> Result<(File, TempPath)> {
    let create = |path: &Path| File::options().write(true).create_new(true).open(path);
    let made = tempfile::Builder::new().prefix(".tenfuse").make_in(folder(path), create);
    Ok(made.map_err(|cause| error!(Io, "cannot write there: {}", cause.kind()))?.into_parts())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failure_to_commit_the_other_file_brings_back_the_first() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["text", "weights"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "old").unwrap();
        let draft = |path| Draft::new(path, |file| file.write_all(b"new").map_err(io_error));
        let [text, weights] = paths.each_ref().map(|path| draft(path).unwrap());
        fs::create_dir(&paths[1]).unwrap();
        assert!(text.commit_after(weights).unwrap_err().to_string().contains("weights"));
        assert_eq!(fs::read(&paths[0]).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }
}
