//! The size of this processor's caches, from which the routines size their blocks.
//!
//! It decides only how rows and columns are grouped. It changes neither the layout of packed weights
//! nor the order of any sum, so object files and results are the same on every machine.

use std::sync::OnceLock;

/// What is assumed where the system does not say.
const USUAL: usize = 512 << 10;
/// The least size that is believed. A smaller report is taken to be wrong.
const LEAST: usize = 256 << 10;
/// The most that is used. A larger cache is taken to be shared between cores.
const MOST: usize = 2 << 20;

/// The floats that fit in one core's level 2 cache.
pub(crate) fn level2() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    let bytes = || reported().filter(|&bytes| bytes > 0).unwrap_or(USUAL).clamp(LEAST, MOST);
    BYTES.get_or_init(bytes) / size_of::<f32>()
}

fn reported() -> Option<usize> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: any name may be asked for.
    if let Ok(bytes @ 1..) = usize::try_from(unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) })
    {
        return Some(bytes);
    }
    // The C library knows the caches only on x86.
    let read = |index: usize, name: &str| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"))
    };
    let index =
        (0..4).find(|&index| read(index, "level").is_ok_and(|level| level.trim() == "2"))?;
    read(index, "size").ok()?.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
}
