//! A cubin with its source behind it.
//!
//! `cuModuleLoadData` is not told a length, so the offset of the source is kept in the padding of
//! the ELF identification. The result is still a valid cubin.

use std::ffi::CStr;

use crate::error::{Result, require};

/// Where in the ELF header the offset is.
const OFFSET: usize = 12;

/// Appends the architecture (as in `sm_80`) and the source to a cubin.
pub fn attach(cubin: &mut Vec<u8>, arch: u32, source: &CStr) {
    let end = cubin.len() as u32;
    cubin[OFFSET..][..4].copy_from_slice(&end.to_le_bytes());
    cubin.extend(arch.to_le_bytes());
    cubin.extend(source.to_bytes_with_nul());
}

/// The architecture and the source that [`attach`] appended.
///
/// # Safety
/// `image` points to a whole cubin, or to at least four bytes that do not start one.
pub unsafe fn detach(image: *const u8) -> Result<(u32, String)> {
    // SAFETY: an ELF file has a whole header, and the offset is zero unless `attach` set it.
    unsafe {
        let number = |offset| image.add(offset).cast::<u32>().read_unaligned();
        require!(number(0).to_le_bytes() == *b"\x7fELF", InvalidImage, "this is not a cubin");
        let end = number(OFFSET) as usize;
        require!(end != 0, InvalidImage, "this cubin was not compiled under the simulator");
        Ok((number(end), CStr::from_ptr(image.add(end + 4).cast()).to_string_lossy().into()))
    }
}
