//! Linux, macOS and their like.

use std::ffi::{CStr, CString};
use std::fs::{self, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use memmap2::{Mmap, MmapMut, UncheckedAdvice};

use crate::cache::variable;
use crate::mapped::Status;

/// Only a hint: without huge pages the memory works all the same.
pub(crate) fn ask_for_huge_pages(_map: &MmapMut, _range: Range<usize>) {
    #[cfg(target_os = "linux")]
    let _ = _map.advise_range(memmap2::Advice::HugePage, _range.start, _range.len());
}

/// Takes part of a mapped file out of the resident set.
pub(crate) fn release_mapped(map: &Mmap, range: Range<usize>) {
    // SAFETY: the mapping is never written, so a later read finds the file's bytes again. It is
    // only a hint, and may fail.
    let _ =
        unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
}

/// Whether the bytes are known to lie in one read-only mapping of a file. Some loaders copy a program
/// to anonymous memory, where releasing a page would zero it.
pub fn is_file_backed(bytes: &[u8]) -> bool {
    let wanted = bytes.as_ptr_range();
    let holds = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
        let within = start? <= wanted.start.addr() && wanted.end.addr() <= end?;
        let (permissions, inode) = (fields.next()?, fields.nth(2)?);
        Some(within && !permissions.contains('w') && inode != "0")
    };
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| holds(line) == Some(true))
}

/// Takes the whole pages within `bytes` out of the resident set. It is only a hint, and may fail.
///
/// # Safety
/// The bytes must be an unchanged part of a mapped file, so that a later read finds them again.
pub unsafe fn release_file_backed(bytes: &[u8]) {
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let pages = bytes.get(bytes.as_ptr().align_offset(page)..).unwrap_or_default();
    let (start, len) = (pages.as_ptr().cast_mut().cast(), pages.len() / page * page);
    // SAFETY: the caller's promise.
    unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) };
}

/// Has the allocator hand its free pages back to the system.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: no memory that is in use is touched.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The most bytes that have been resident.
pub fn peak_resident_bytes() -> Option<u64> {
    if cfg!(target_os = "macos") {
        // SAFETY: zeros are a valid `rusage`, which the call only fills in.
        return unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage.ru_maxrss as u64)
        };
    }
    // Linux's `getrusage` would include the program that this one replaced.
    let status = fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// What tells this model of processor from others. A virtual machine may give a whole family one
/// name, so its numbers follow.
#[cfg(not(target_os = "macos"))]
pub fn processor_model() -> Vec<String> {
    const FIELDS: [&str; 5] = ["model name", "cpu family", "model", "CPU implementer", "CPU part"];
    let listing = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let fields = || listing.lines().filter_map(|line| line.split_once(':'));
    let value = |name: &&str| Some(fields().find(|(key, _)| key.trim() == *name)?.1.trim().into());
    FIELDS.iter().filter_map(value).collect()
}

/// What tells this model of processor from others.
#[cfg(target_os = "macos")]
pub fn processor_model() -> Vec<String> {
    let (key, mut name) = (c"machdep.cpu.brand_string", [0u8; 128]);
    let (to, mut len) = (name.as_mut_ptr().cast(), name.len());
    // SAFETY: there is room for that many bytes, and nothing is set.
    let status = unsafe { libc::sysctlbyname(key.as_ptr(), to, &mut len, std::ptr::null_mut(), 0) };
    let name = CStr::from_bytes_until_nul(&name).ok().filter(|_| status == 0);
    Vec::from_iter(name.map(|name| name.to_string_lossy().into()))
}

/// The folder for all of the user's caches.
pub(crate) fn user_caches() -> Option<PathBuf> {
    let usual = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(usual)))
}

/// The address of a symbol of a loaded library, or of one that it uses. The library then stays loaded.
pub(crate) fn loaded_symbol(library: &Path, name: &CStr) -> Option<usize> {
    let path = CString::new(library.as_os_str().as_bytes()).ok()?;
    // SAFETY: both strings end in NUL, and nothing is loaded, so no initialiser runs.
    unsafe {
        let handle = NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD))?;
        NonNull::new(libc::dlsym(handle.as_ptr(), name.as_ptr())).map(|at| at.as_ptr() as usize)
    }
}

/// What tells a file from another at the same path.
pub(crate) fn file_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

pub(crate) fn file_status(metadata: &Metadata) -> Status {
    let attributes = (metadata.nlink(), metadata.mode(), metadata.uid(), metadata.gid());
    Status { touched: (metadata.ctime(), metadata.ctime_nsec()), attributes }
}
