//! Finding the driver and its devices.
//!
//! This crate uses cudarc's raw bindings, which panic on a missing library or symbol. [`version`]
//! looks for every symbol first, and nothing is called unless it succeeds. `call!` refuses at
//! compile time a function that is not on its list.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tenfuse_ir::{Error, ErrorKind, Result, bail, ensure};

use crate::arch::Arch;
use crate::system::DRIVER;

/// CUDA 12.0, as the driver counts.
const OLDEST_DRIVER: i32 = 12_000;

macro_rules! functions {
    ($($name:ident)+) => {
        /// The driver's functions that [`version`] has found.
        pub(super) mod found {
            pub(in crate::device) use cudarc::driver::sys::{$($name),+};
        }
        const SYMBOLS: &[&str] = &[$(stringify!($name)),+];
    };
}
functions! {
    cuInit cuDriverGetVersion cuGetErrorString
    cuDeviceGet cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute
    cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxSetCurrent cuCtxSynchronize
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel
    cuMemAlloc_v2 cuMemFree_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2
    cuMemHostAlloc cuMemFreeHost cuMemHostGetDevicePointer_v2 cuPointerGetAttribute
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventElapsedTime
    cuGraphCreate cuGraphAddKernelNode_v2 cuGraphExecKernelNodeSetParams_v2
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy
}

/// Calls the driver, and turns its status into a result.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::device::driver::check(
            stringify!($name),
            $crate::device::driver::found::$name($($argument),*),
        )
    };
}
pub(super) use call;

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    let kind = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::Memory,
        _ => ErrorKind::Device,
    };
    let mut text = ptr::null();
    // SAFETY: the driver either leaves the pointer null or points it at a static string.
    let text = unsafe {
        let _ = found::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let (text, code) = (text.to_string_lossy(), status as u32);
    Err(Error::new(kind, format!("CUDA error {code} in {function}: {text}")))
}

/// The CUDA version of a usable driver, as 1000 times the major plus 10 times the minor. This does
/// not initialise the driver.
pub(crate) fn version() -> Result<i32> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    let find = || {
        const ADVICE: &str = "install NVIDIA's driver, version 525 or later";
        // SAFETY: loading runs the driver's initialisers, which we trust as we trust its code.
        let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
        let Some(library) = library else {
            bail!(Device, "no CUDA driver ({DRIVER}) was found; {ADVICE}");
        };
        for name in SYMBOLS {
            // SAFETY: the symbol is only looked up.
            let present = unsafe { library.get::<*const ()>(*name) }.is_ok();
            ensure!(present, Device, "the CUDA driver lacks {name}; {ADVICE}");
        }
        let mut version = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { call!(cuDriverGetVersion(&mut version)) }?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(version >= OLDEST_DRIVER, Device, "the driver has CUDA {major}.{minor}; {ADVICE}");
        Ok(version)
    };
    VERSION.get_or_init(find).clone()
}

/// The number of devices, which is at least 1.
pub(crate) fn count() -> Result<usize> {
    version()?;
    let mut count = 0;
    // SAFETY: the flags must be 0, and the pointer is to an integer.
    let counted = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
    const NONE: &str = "no CUDA device is usable (see nvidia-smi and CUDA_VISIBLE_DEVICES)";
    counted.map_err(|error| error.at(NONE))?;
    ensure!(count > 0, Device, "{NONE}");
    Ok(count as usize)
}

/// A device that the driver knows. Holding one takes none of its resources.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub ordinal: usize,
    pub model: String,
    pub arch: Arch,
    pub processors: i64,
    pub(super) handle: sys::CUdevice,
}

impl Gpu {
    pub fn find(ordinal: usize) -> Result<Self> {
        let last = count()? - 1;
        ensure!(
            ordinal <= last,
            Device,
            "there is no CUDA device {ordinal}; the last is cuda:{last}"
        );
        let (mut handle, mut name) = (0, [0_u8; 256]);
        // SAFETY: the driver is initialised, and the name has room for more than it is told.
        unsafe {
            call!(cuDeviceGet(&mut handle, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, handle))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to an integer.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, handle)) }.map(|()| value as u32)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            ordinal,
            model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            arch: Arch(10 * major + minor),
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.into(),
            handle,
        })
    }
}
