//! cuBLASLt, loaded at run time. The numbers and the signatures are those of `cublasLt.h`.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use tenfuse_ir::{Address, DType, Result, ensure, error};

use super::context::Context;
use super::driver;
use crate::find::{Sought, explain};
use crate::gemm::{ALIGNMENT, Gemm, Layout, WORKSPACE};

const SOUGHT: Sought =
    Sought { variable: "TENFUSE_CUBLASLT", names: crate::system::CUBLASLT, package: "cublas" };

const R_32F: c_int = 0;
const R_16F: c_int = 2;
const R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
/// For `x` and `y`. Their value is 1 for a transpose, and otherwise 0.
const DESC_TRANS: [c_int; 2] = [3, 4];
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENT_BYTES: [c_int; 4] = [5, 6, 7, 8];
/// Lets the depth be split only if the parts are added in f32.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

type Handle = *mut c_void;
type Destroy = unsafe extern "C" fn(Handle) -> c_int;
type Set = unsafe extern "C" fn(Handle, c_int, *const c_void, usize) -> c_int;

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

macro_rules! functions {
    ($($name:ident: $type:ty,)+) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: $type,)+
        }

        impl Functions {
            fn of(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each has the type that the header declares for its name.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)+ }) }
            }
        }
    };
}
functions! {
    cublasLtGetVersion: unsafe extern "C" fn() -> usize,
    cublasLtCreate: unsafe extern "C" fn(*mut Handle) -> c_int,
    cublasLtDestroy: Destroy,
    cublasLtMatrixLayoutCreate: unsafe extern "C" fn(*mut Handle, c_int, u64, u64, i64) -> c_int,
    cublasLtMatrixLayoutSetAttribute: Set,
    cublasLtMatrixLayoutDestroy: Destroy,
    cublasLtMatmulDescCreate: unsafe extern "C" fn(*mut Handle, c_int, c_int) -> c_int,
    cublasLtMatmulDescSetAttribute: Set,
    cublasLtMatmulDescDestroy: Destroy,
    cublasLtMatmulPreferenceCreate: unsafe extern "C" fn(*mut Handle) -> c_int,
    cublasLtMatmulPreferenceSetAttribute: Set,
    cublasLtMatmulPreferenceDestroy: Destroy,
    cublasLtMatmulAlgoGetHeuristic: unsafe extern "C" fn(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int,
    ) -> c_int,
    cublasLtMatmul: unsafe extern "C" fn(
        Handle, Handle, *const f32, Address, Handle, Address, Handle, *const f32, Address, Handle,
        Address, Handle, *const [u64; 8], Address, usize, CUstream,
    ) -> c_int,
}

/// Calls the library, and turns its status into a result.
macro_rules! call {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        succeeded(stringify!($name), ($functions.$name)($($argument),*))
    };
}

fn succeeded(function: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, Device, "{function} gave status {status}");
    Ok(())
}

/// The library.
pub(crate) struct Cublas {
    pub path: PathBuf,
    pub version: (usize, usize),
    functions: Functions,
}

impl Cublas {
    /// Looks for the library. There is none if it is turned off or not installed, and it is an
    /// error if the one that was asked for cannot be used.
    pub fn find() -> Result<Option<Self>> {
        let variable = SOUGHT.variable;
        if std::env::var_os(variable).is_some_and(|value| value == "off") {
            return Ok(None);
        }
        let newest = driver::version()? as usize / 1000;
        let open = |path: &Path| Self::open(path, newest);
        let Some(paths) = SOUGHT.requested() else {
            return Ok(SOUGHT.installed().find_map(|path| open(&path).ok()));
        };
        let mut cause = SOUGHT.absence();
        let found = paths.iter().find_map(|path| open(path).map_err(|why| cause = why).ok());
        found.map(Some).ok_or_else(|| error!(Device, "{variable} names no usable library: {cause}"))
    }

    fn open(path: &Path, newest: usize) -> Result<Self, String> {
        let explain = |error| explain(path, &error);
        // SAFETY: loading runs the library's initialisers, which we trust as we trust its code.
        let library = unsafe { libloading::Library::new(path) }.map_err(explain)?;
        // It is never unloaded, since it registers its kernels with the driver.
        let functions = Functions::of(&std::mem::ManuallyDrop::new(library)).map_err(explain)?;
        // SAFETY: it takes nothing.
        let number = unsafe { (functions.cublasLtGetVersion)() };
        let version = (number / 10_000, number / 100 % 100);
        if !(12..=newest).contains(&version.0) {
            return Err(format!("{} is not for CUDA 12 to {newest}", path.display()));
        }
        Ok(Self { path: path.into(), version, functions })
    }
}

/// An object of the library's, which is destroyed when this is dropped.
struct Object(Handle, Destroy);

// SAFETY: the library lets threads share its handle, and no descriptor changes once it is in use.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    /// # Safety
    /// `destroy` must be what frees the object that `create` makes when it succeeds.
    unsafe fn new(
        create: impl FnOnce(*mut Handle) -> Result<()>,
        destroy: Destroy,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&mut handle).map(|()| Self(handle, destroy))
    }

    /// # Safety
    /// `set` must be for this kind of object.
    unsafe fn set<T>(&self, set: Set, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the library reads no more than it is told, and refuses a wrong size.
        let status = unsafe { set(self.0, attribute, (&raw const value).cast(), size_of::<T>()) };
        succeeded("setting an attribute", status)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: `new` was promised that this frees the object. Queued work needs no descriptor.
        unsafe { (self.1)(self.0) };
    }
}

/// The library, started on a device.
pub(super) struct Session {
    handle: Option<Object>,
    functions: Functions,
    context: Arc<Context>,
}

/// A product, with the algorithm that the library has chosen for it.
pub(super) struct Prepared {
    operation: Object,
    layouts: [Object; 3],
    algorithm: [u64; 8],
}

impl Session {
    pub fn new(Cublas { functions, .. }: Cublas, context: &Arc<Context>) -> Result<Self> {
        let (_current, lt) = (context.enter()?, &functions);
        // SAFETY: this pair of functions belongs together.
        let handle =
            unsafe { Object::new(|at| call!(lt, cublasLtCreate(at)), lt.cublasLtDestroy) }?;
        Ok(Self { handle: Some(handle), functions, context: context.clone() })
    }

    fn handle(&self) -> Handle {
        self.handle.as_ref().map_or(ptr::null_mut(), |handle| handle.0)
    }

    fn describe(&self, layout: Layout, batch: i64) -> Result<Object> {
        let (lt, Layout { dtype, length, runs, pitch, step }) = (&self.functions, layout);
        let dtype = match dtype {
            DType::F16 => R_16F,
            DType::BF16 => R_16BF,
            _ => R_32F,
        };
        // SAFETY: these functions belong together.
        unsafe {
            let create = |at| {
                call!(lt, cublasLtMatrixLayoutCreate(at, dtype, length as u64, runs as u64, pitch))
            };
            let layout = Object::new(create, lt.cublasLtMatrixLayoutDestroy)?;
            layout.set(lt.cublasLtMatrixLayoutSetAttribute, LAYOUT_BATCH_COUNT, batch as i32)?;
            layout.set(lt.cublasLtMatrixLayoutSetAttribute, LAYOUT_STRIDED_BATCH_OFFSET, step)?;
            Ok(layout)
        }
    }

    /// Has the library pick an algorithm by its own estimates. The context must be current.
    pub fn prepare(&self, gemm: &Gemm) -> Result<Prepared> {
        let (lt, [x, y, d]) =
            (&self.functions, gemm.layouts.map(|it| self.describe(it, gemm.batch)));
        let (x, y, d) = (x?, y?, d?);
        let compute = if gemm.tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F };
        let (mut best, mut count) = (Heuristic::default(), 0);
        // SAFETY: each object goes with the functions for its kind, and there is room for one result.
        let operation = unsafe {
            let create = |at| call!(lt, cublasLtMatmulDescCreate(at, compute, R_32F));
            let operation = Object::new(create, lt.cublasLtMatmulDescDestroy)?;
            for (attribute, transposed) in DESC_TRANS.into_iter().zip(gemm.transposed) {
                operation.set(
                    lt.cublasLtMatmulDescSetAttribute,
                    attribute,
                    i32::from(transposed),
                )?;
            }
            let create = |at| call!(lt, cublasLtMatmulPreferenceCreate(at));
            let wishes = Object::new(create, lt.cublasLtMatmulPreferenceDestroy)?;
            let set = lt.cublasLtMatmulPreferenceSetAttribute;
            wishes.set(set, PREF_MAX_WORKSPACE_BYTES, WORKSPACE as u64)?;
            wishes.set(set, PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
            for attribute in PREF_MIN_ALIGNMENT_BYTES {
                wishes.set(set, attribute, ALIGNMENT as u32)?;
            }
            let (handle, what, how) = (self.handle(), operation.0, wishes.0);
            call!(
                lt,
                cublasLtMatmulAlgoGetHeuristic(
                    handle, what, x.0, y.0, d.0, d.0, how, 1, &mut best, &mut count
                )
            )?;
            operation
        };
        let is_usable = count > 0 && best.state == 0 && best.workspace <= WORKSPACE;
        ensure!(is_usable, Device, "it has no algorithm for {gemm:?}");
        Ok(Prepared { operation, layouts: [x, y, d], algorithm: best.algorithm })
    }

    /// Queues a product on a stream of the context, which must be current.
    ///
    /// # Safety
    /// The three addresses must hold the matrices that it was prepared for, and the workspace must
    /// be aligned to 256 bytes and have [`WORKSPACE`] of them, until the work has ended.
    pub unsafe fn multiply(
        &self,
        Prepared { operation, layouts, algorithm }: &Prepared,
        [x, y, d]: [Address; 3],
        workspace: Address,
        stream: CUstream,
    ) -> Result<()> {
        let (handle, [of_x, of_y, of_d]) = (self.handle(), layouts.each_ref().map(|it| it.0));
        // SAFETY: the caller vouches for the memory. With a factor of 0, the old `d` is not read.
        unsafe {
            call!(
                self.functions,
                cublasLtMatmul(
                    handle,
                    operation.0,
                    &1.0,
                    x,
                    of_x,
                    y,
                    of_y,
                    &0.0,
                    d,
                    of_d,
                    d,
                    of_d,
                    algorithm,
                    workspace,
                    WORKSPACE,
                    stream
                )
            )
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The library waits for the current device as it frees the handle.
        match self.context.enter() {
            Ok(_current) => self.handle = None,
            Err(_) => std::mem::forget(self.handle.take()),
        }
    }
}
