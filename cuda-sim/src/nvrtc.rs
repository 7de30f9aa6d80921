//! NVRTC's functions. They call the real ones, and put the source behind each cubin.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use libloading::Library;

use crate::image;

type Program = usize;

/// The source of each live program, and the architecture that it was compiled for.
static PROGRAMS: Mutex<BTreeMap<Program, (CString, u32)>> = Mutex::new(BTreeMap::new());

/// NVRTC's library of built-ins, which it finds only if it is already loaded, and NVRTC.
static REAL: LazyLock<[Library; 2]> = LazyLock::new(|| {
    let folder = std::env::var_os("CUDA_SIM_NVRTC").expect("`cargo xtask cuda-sim` sets it");
    ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"].map(|name| {
        // SAFETY: NVRTC's initialisers have no preconditions.
        let library = unsafe { Library::new(PathBuf::from(&folder).join(name)) };
        library.expect("CUDA_SIM_NVRTC is the folder of NVRTC 13.0")
    })
});

/// Declares the real functions in `real`, and exports unchanged those with the attribute for it.
macro_rules! functions {
    ($($(#[$export:meta])? fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        mod real {
            use super::*;
            $($(#[$export])?
            pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: the signature is the one in nvrtc.h, whose rules the caller follows.
                unsafe {
                    let function = REAL[1].get::<Function>(stringify!($name).as_bytes());
                    function.expect("NVRTC has this function")($($argument),*)
                }
            })*
        }
    };
}

type Strings = *const *const c_char;

functions! {
    #[unsafe(no_mangle)] fn nvrtcVersion(major: *mut i32, minor: *mut i32) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetErrorString(result: i32) -> *const c_char;
    #[unsafe(no_mangle)] fn nvrtcGetNumSupportedArchs(count: *mut i32) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetSupportedArchs(archs: *mut i32) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetProgramLogSize(program: Program, size: *mut usize) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetProgramLog(program: Program, log: *mut u8) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetPTXSize(program: Program, size: *mut usize) -> i32;
    #[unsafe(no_mangle)] fn nvrtcGetPTX(program: Program, ptx: *mut u8) -> i32;
    fn nvrtcCreateProgram(
        program: *mut Program, source: *const c_char, name: *const c_char,
        count: i32, headers: Strings, names: Strings
    ) -> i32;
    fn nvrtcDestroyProgram(program: *mut Program) -> i32;
    fn nvrtcCompileProgram(program: Program, count: i32, options: Strings) -> i32;
    fn nvrtcGetCUBINSize(program: Program, size: *mut usize) -> i32;
    fn nvrtcGetCUBIN(program: Program, cubin: *mut u8) -> i32;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    program: *mut Program,
    source: *const c_char,
    name: *const c_char,
    count: i32,
    headers: Strings,
    names: Strings,
) -> i32 {
    // SAFETY: the caller follows NVRTC's rules, and success means that no pointer was null.
    unsafe {
        let result = real::nvrtcCreateProgram(program, source, name, count, headers, names);
        if result == 0 {
            PROGRAMS.lock().unwrap().insert(*program, (CStr::from_ptr(source).into(), 0));
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcDestroyProgram(program: *mut Program) -> i32 {
    // SAFETY: the caller follows NVRTC's rules.
    unsafe {
        if let Some(program) = program.as_ref() {
            PROGRAMS.lock().unwrap().remove(program);
        }
        real::nvrtcDestroyProgram(program)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(program: Program, count: i32, options: Strings) -> i32 {
    let arch = (0..count as usize).find_map(|index| {
        // SAFETY: the caller passes `count` strings.
        let option = unsafe { CStr::from_ptr(*options.add(index)) }.to_str().ok()?;
        option.split_once("sm_")?.1.trim_end_matches(char::is_alphabetic).parse().ok()
    });
    if let Some(entry) = PROGRAMS.lock().unwrap().get_mut(&program) {
        entry.1 = arch.unwrap_or(0);
    }
    // SAFETY: the caller follows NVRTC's rules.
    unsafe { real::nvrtcCompileProgram(program, count, options) }
}

/// The real cubin with the source attached, or NVRTC's error.
unsafe fn cubin(program: Program) -> Result<Vec<u8>, i32> {
    let check = |result| if result == 0 { Ok(()) } else { Err(result) };
    let mut size = 0;
    // SAFETY: the caller passes a program.
    check(unsafe { real::nvrtcGetCUBINSize(program, &mut size) })?;
    let mut cubin = vec![0; size];
    // A virtual architecture has no cubin.
    if size > 0 {
        // SAFETY: the buffer has the size that NVRTC asked for.
        check(unsafe { real::nvrtcGetCUBIN(program, cubin.as_mut_ptr()) })?;
        let (source, arch) = &PROGRAMS.lock().unwrap()[&program];
        image::attach(&mut cubin, *arch, source);
    }
    Ok(cubin)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBINSize(program: Program, size: *mut usize) -> i32 {
    // SAFETY: the caller follows NVRTC's rules.
    unsafe { cubin(program).map(|cubin| *size = cubin.len()) }.err().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcGetCUBIN(program: Program, to: *mut u8) -> i32 {
    // SAFETY: the caller's buffer has the size that `nvrtcGetCUBINSize` gave.
    unsafe { cubin(program).map(|cubin| to.copy_from(cubin.as_ptr(), cubin.len())) }
        .err()
        .unwrap_or(0)
}
