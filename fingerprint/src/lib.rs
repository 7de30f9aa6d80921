//! The build script of the crates that an object file depends on (internal).
//!
//! Their bytecode, calling conventions and packed formats may differ between two checkouts that have
//! one version number. Each crate hashes only itself, since it may be built far from the others.

#![forbid(unsafe_code)]

use std::path::Path;
use std::{fs, io};

/// Sets `TENFUSE_FINGERPRINT` to 12 hexadecimal digits that depend on the crate's `src` folder.
pub fn emit() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=TENFUSE_FINGERPRINT={:012x}", hash(Path::new("src"))? >> 16);
    Ok(())
}

/// FNV-1a of each file, summed so that their order does not matter.
fn hash(path: &Path) -> io::Result<u64> {
    if path.is_dir() {
        let add =
            |sum: u64, entry: io::Result<fs::DirEntry>| Ok(sum.wrapping_add(hash(&entry?.path())?));
        return fs::read_dir(path)?.try_fold(0, add);
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Ok(0);
    }
    let bytes = fs::read(path)?.into_iter().filter(|&byte| byte != b'\r');
    Ok(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    }))
}
