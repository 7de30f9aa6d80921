//! Running compiled kernels through the CUDA driver.

mod context;
pub(crate) mod cublas;
mod delegate;
pub(crate) mod driver;
mod graph;
mod launch;
mod queue;
mod replay;
mod run;
mod staging;

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
use cudarc::driver::sys::{self, CUfunction_attribute};
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Address, Device, DeviceStream, Memory, Queue, Result, error};

use self::context::{Context, Owned};
use self::delegate::Blas;
use self::driver::{Gpu, call, found};
use self::launch::{Entry, Loaded};
use self::queue::CudaQueue;
use crate::chain::Chain;
use crate::code::Function;
use crate::compile::Cubin;
use crate::plan::Generated;

/// A GPU with a module's kernels loaded.
pub(crate) struct CudaDevice {
    name: String,
    library: Arc<Library>,
}

/// What the device and its queues share.
struct Library {
    kernels: Vec<Loaded>,
    processors: i64,
    blas: Blas,
    _modules: Vec<Owned<sys::CUmodule>>,
    context: Arc<Context>,
}

impl CudaDevice {
    /// Loads `cubins`, which hold the functions of `generated` in order.
    pub fn open(
        gpu: &Gpu,
        kernels: &[Kernel],
        generated: Vec<(Generated, Vec<Chain>)>,
        cubins: &[Cubin],
    ) -> Result<Self> {
        let context = Context::retain(gpu)?;
        let _current = context.enter()?;
        let (mut modules, mut homes) = (Vec::new(), Vec::new());
        for Cubin { image, functions, .. } in cubins {
            // The driver reads the image as an ELF file, in place.
            let mut aligned = tenfuse_host::HostBuffer::zeroed(image.len())?;
            aligned.as_mut().copy_from_slice(image);
            // SAFETY: the image is all that NVRTC made, and the driver copies what it needs.
            let module = unsafe {
                let load = |module| call!(cuModuleLoadData(module, aligned.as_ptr().cast()));
                context.own(load, found::cuModuleUnload)
            }?;
            homes.extend(std::iter::repeat_n(module.handle, *functions));
            modules.push(module);
        }
        let mut homes = homes.into_iter();
        let kernels = kernels.iter().zip(generated).map(|(kernel, (generated, chains))| {
            let entries =
                generated.functions.into_iter().zip(&mut homes).map(|(f, at)| entry(f, at));
            Ok(Loaded::new(kernel, entries.collect::<Result<_>>()?, generated.planner, chains))
        });
        let library = Library {
            kernels: kernels.collect::<Result<_>>()?,
            processors: gpu.processors,
            blas: Blas::default(),
            _modules: modules,
            context: context.clone(),
        };
        Ok(Self { name: format!("cuda:{}", gpu.ordinal), library: Arc::new(library) })
    }
}

/// Looks a function up in a loaded module of the current context.
fn entry(function: Function, module: sys::CUmodule) -> Result<Entry> {
    let parameters = function.split_parameters();
    let [passed, tabled] = parameters.map(|all| all.iter().map(|(x, _)| x.clone()).collect());
    let Function { name, threads, shared, .. } = function;
    let symbol = CString::new(name.as_str()).map_err(|_| error!(Internal, "a NUL in {name}"))?;
    let mut handle = ptr::null_mut();
    // SAFETY: the module is loaded, and the name ends in NUL.
    unsafe { call!(cuModuleGetFunction(&mut handle, module, symbol.as_ptr())) }?;
    // A function that needs over 48 KiB of shared memory, static and dynamic together, must opt in.
    if shared > 0 {
        let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function was just found.
        let asked = unsafe { call!(cuFuncSetAttribute(handle, most, shared as i32)) };
        asked.map_err(|error| {
            error.at(format_args!("{shared} bytes of shared memory for {name}"))
        })?;
    }
    Ok(Entry { handle, name, passed, tabled, threads, shared })
}

// SAFETY: it is not the host.
unsafe impl Device for CudaDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_host(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.library.context.allocate(bytes)?))
    }

    fn holder(&self, address: Address) -> Result<String> {
        let (_current, mut ordinal) = (self.library.context.enter()?, 0_i32);
        let (answer, which) = ((&raw mut ordinal).cast(), CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: this attribute is an int.
        match unsafe { found::cuPointerGetAttribute(answer, which, address) } {
            sys::CUresult::CUDA_ERROR_INVALID_VALUE => {
                Err(error!(Input, "{address:#x} is not an address on any CUDA device"))
            }
            status => {
                driver::check("cuPointerGetAttribute", status).map(|()| format!("cuda:{ordinal}"))
            }
        }
    }

    fn order(&self, first: DeviceStream, then: DeviceStream) -> Result<()> {
        // SAFETY: whoever made the two vouched for them.
        unsafe { self.library.context.order(first.handle() as _, then.handle() as _) }
    }

    fn synchronize(&self) -> Result<()> {
        let _current = self.library.context.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(self.library.clone())?))
    }
}
