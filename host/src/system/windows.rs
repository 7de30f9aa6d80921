//! Windows.

use std::ffi::CStr;
use std::fs::Metadata;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};
use windows_sys::Win32::System::Memory::VirtualUnlock;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::cache::variable;
use crate::mapped::Status;

/// Large pages need a privilege that users do not have.
pub(crate) fn ask_for_huge_pages(_map: &MmapMut, _range: Range<usize>) {}

/// Takes part of a mapped file out of the resident set.
pub(crate) fn release_mapped(map: &Mmap, range: Range<usize>) {
    // SAFETY: the bytes are those of a mapped file.
    unsafe { release_file_backed(&map[range]) }
}

/// Whether releasing the bytes would leave them as they are, which holds for any memory here.
pub fn is_file_backed(_bytes: &[u8]) -> bool {
    true
}

/// Takes the pages of `bytes` out of the resident set. It is only a hint, and may fail.
///
/// # Safety
/// Nothing is needed here, but other systems need the bytes to be an unchanged part of a mapped file.
pub unsafe fn release_file_backed(bytes: &[u8]) {
    // SAFETY: unlocking pages that are not locked only takes them out of the working set.
    unsafe { VirtualUnlock(bytes.as_ptr().cast(), bytes.len()) };
}

/// The system's allocator hands free pages back unasked.
pub fn trim_heap() {}

/// The most bytes that have been resident.
pub fn peak_resident_bytes() -> Option<u64> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let len = size_of_val(&counters) as u32;
    // SAFETY: there is room for that many bytes.
    let done = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, len) };
    (done != 0).then_some(counters.PeakWorkingSetSize as u64)
}

/// What tells this model of processor from others.
pub fn processor_model() -> Vec<String> {
    Vec::from_iter(std::env::var("PROCESSOR_IDENTIFIER"))
}

/// The folder for all of the user's caches.
pub(crate) fn user_caches() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| variable("LOCALAPPDATA"))
}

/// A library cannot be asked for the symbols of those that it uses.
pub(crate) fn loaded_symbol(_library: &Path, _name: &CStr) -> Option<usize> {
    None
}

/// A mapped file cannot be replaced, so its path is enough to tell it from others.
pub(crate) fn file_identity(_metadata: &Metadata) -> (u64, u64) {
    (0, 0)
}

pub(crate) fn file_status(_metadata: &Metadata) -> Status {
    Status::default()
}
