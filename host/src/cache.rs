//! Where downloads and compiled kernels are kept.

use std::env;
use std::path::PathBuf;

/// The cache folder: `TENFUSE_CACHE`, or `tenfuse` in the user's cache. There is none if that
/// variable is `off` or the user has no home.
pub fn cache_folder() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    match set("TENFUSE_CACHE") {
        Some(folder) => (folder.as_os_str() != "off").then_some(folder),
        None => Some(
            set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?.join("tenfuse"),
        ),
    }
}
