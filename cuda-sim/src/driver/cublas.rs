//! A stand-in for the part of cuBLASLt that multiplies real matrices in column order.
//!
//! It is stricter than the library: it refuses whatever would let a sum lose the precision of f32.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::Out;
use super::product::{Element, Matrix, Product};
use super::state::{self, Handle, Table};
use super::work::{Work, submit};
use crate::error::{Code, Result, require};

const COMPUTE_32F: i32 = 68;
const COMPUTE_32F_FAST_TF32: i32 = 77;
/// Of the ways to add up the parts of a split depth, the one that does so in the compute type.
const REDUCTION_IN_COMPUTE_TYPE: i64 = 2;
/// The most workspace that an algorithm asks for.
const WORKSPACE: usize = 4096;
/// The first word of an algorithm. The alignments of four matrices and its workspace follow.
const SEAL: u64 = 0x7e4f_05e0;

/// Exports functions of the library. Their bodies return a [`Result`].
macro_rules! functions {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            status(super::report(stringify!($name), || $body))
        }
    )*};
}

/// The `cublasStatus_t` for a `CUresult`.
fn status(result: i32) -> i32 {
    match result {
        0 => 0,
        _ if result == Code::NotSupported as i32 => 15,
        _ if result == Code::LaunchFailed as i32 => 13,
        _ => 7,
    }
}

/// Whether `CUDA_SIM_CUBLASLT` asks for this fault.
fn is_planted(fault: &str) -> bool {
    std::env::var_os("CUDA_SIM_CUBLASLT").is_some_and(|planted| planted == fault)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Library,
    Layout { element: Element, rows: usize, columns: usize, pitch: usize },
    Operation { tf32: bool },
    Preference,
}

/// An object, with the size and the value of each attribute that it may be given.
#[derive(Clone)]
struct Object(Kind, BTreeMap<i32, (usize, i64)>);

impl Object {
    fn get(&self, attribute: i32) -> i64 {
        self.1[&attribute].1
    }
}

fn objects() -> MutexGuard<'static, Table<Object>> {
    static OBJECTS: LazyLock<Mutex<Table<Object>>> = LazyLock::new(Mutex::default);
    OBJECTS.lock().unwrap()
}

fn create(handle: Out<Handle>, kind: Kind, attributes: &[(i32, (usize, i64))]) -> Result {
    handle.set(objects().add(Object(kind, attributes.iter().copied().collect())))
}

fn find(handle: Handle) -> Result<Object> {
    objects().get(handle).cloned()
}

fn destroy(handle: Handle) -> Result {
    objects().remove(handle).map(drop)
}

fn set(handle: Handle, attribute: i32, value: *const c_void, bytes: usize) -> Result {
    let mut objects = objects();
    let known = objects.get(handle)?.1.get_mut(&attribute);
    let (size, own) =
        known.ok_or(Code::NotSupported.because(format!("no attribute {attribute}")))?;
    require!(bytes == *size, InvalidValue, "attribute {attribute} has {size} bytes, not {bytes}");
    // SAFETY: the caller passes that many bytes.
    *own = unsafe {
        if bytes == 4 { value.cast::<i32>().read().into() } else { value.cast::<i64>().read() }
    };
    Ok(())
}

/// The product that some descriptors ask for, with no addresses yet.
fn describe(library: Handle, operation: Handle, layouts: [Handle; 4]) -> Result<Product> {
    drop(state::current()?);
    let (library, operation) = (find(library)?, find(operation)?);
    let (Kind::Library, Kind::Operation { tf32 }) = (library.0, operation.0) else {
        return Err(Code::InvalidValue.because("a handle is of the wrong kind"));
    };
    let batch = find(layouts[0])?.1.get(&5).map_or(0, |count| count.1);
    let matrix = |handle, transpose: i64| {
        let layout = find(handle)?;
        let Kind::Layout { element, rows, columns, pitch } = layout.0 else {
            return Err(Code::InvalidValue.because("a handle is not a layout"));
        };
        require!(pitch >= rows, InvalidValue, "{rows} rows have a leading dimension of {pitch}");
        require!(
            layout.get(5) == batch && batch > 0,
            InvalidValue,
            "the batches differ or are empty"
        );
        require!(layout.get(6) >= 0, NotSupported, "a batch's stride is negative");
        require!(matches!(transpose, 0 | 1), NotSupported, "the operation {transpose} is unknown");
        let (step, transposed) = (layout.get(6) as usize, transpose == 1);
        Ok(Matrix { address: 0, element, rows, columns, pitch, step, transposed })
    };
    let (a, b) = (matrix(layouts[0], operation.get(3))?, matrix(layouts[1], operation.get(4))?);
    let (c, d) = (matrix(layouts[2], 0)?, matrix(layouts[3], 0)?);
    let ([m, k], [depth, n]) = (a.shape(), b.shape());
    let agree = k == depth && [m, n] == d.shape() && c == d;
    require!(agree, InvalidValue, "{m}x{k} by {depth}x{n} does not give {:?}", d.shape());
    let is_known = a.element == b.element && [a.element, Element::F32].contains(&d.element);
    require!(
        is_known && (!tf32 || a.element == Element::F32),
        NotSupported,
        "the types do not go together"
    );
    require!(batch == 1 || d.step >= d.pitch * n, InvalidValue, "the results overlap");
    let (is_wrong, is_rough) = (is_planted("wrong"), is_planted("rough"));
    Ok(Product {
        matrices: [a, b, d],
        batch: batch as usize,
        workspace: 0..0,
        tf32,
        is_wrong,
        is_rough,
    })
}

/// `cublasLtMatmulHeuristicResult_t`, of which the rest is 0.
#[repr(C)]
struct Heuristic([u64; 8], usize, [i32; 6]);

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_100
}

functions! {
    fn cublasLtCreate(library: Out<Handle>) {
        drop(state::current()?);
        require!(!is_planted("start"), LaunchFailed, "a planted error");
        create(library, Kind::Library, &[])
    }

    fn cublasLtMatrixLayoutCreate(layout: Out<Handle>, dtype: i32, rows: usize, columns: usize, pitch: usize) {
        let element = Element::of(dtype).ok_or(Code::NotSupported.because(format!("no type {dtype}")))?;
        require!(rows > 0 && columns > 0, NotSupported, "a matrix is empty");
        // The count and the stride of a batch.
        create(layout, Kind::Layout { element, rows, columns, pitch }, &[(5, (4, 1)), (6, (8, 0))])
    }

    fn cublasLtMatmulDescCreate(operation: Out<Handle>, compute: i32, scale: i32) {
        let is_f32 = matches!((compute, scale), (COMPUTE_32F | COMPUTE_32F_FAST_TF32, 0));
        require!(is_f32, NotSupported, "compute type {compute} with scale type {scale} is not f32");
        // The two transposes.
        create(operation, Kind::Operation { tf32: compute != COMPUTE_32F }, &[(3, (4, 0)), (4, (4, 0))])
    }

    fn cublasLtMatmulPreferenceCreate(preference: Out<Handle>) {
        // The workspace, the schemes of reduction, and the four alignments.
        let [a, b, c, d] = [5, 6, 7, 8].map(|attribute| (attribute, (4, 256)));
        create(preference, Kind::Preference, &[(1, (8, 0)), (3, (4, 7)), a, b, c, d])
    }

    fn cublasLtMatrixLayoutSetAttribute(of: Handle, attribute: i32, value: *const c_void, bytes: usize) {
        set(of, attribute, value, bytes)
    }

    fn cublasLtMatmulDescSetAttribute(of: Handle, attribute: i32, value: *const c_void, bytes: usize) {
        set(of, attribute, value, bytes)
    }

    fn cublasLtMatmulPreferenceSetAttribute(of: Handle, attribute: i32, value: *const c_void, bytes: usize) {
        set(of, attribute, value, bytes)
    }

    fn cublasLtDestroy(library: Handle) { destroy(library) }
    fn cublasLtMatrixLayoutDestroy(layout: Handle) { destroy(layout) }
    fn cublasLtMatmulDescDestroy(operation: Handle) { destroy(operation) }
    fn cublasLtMatmulPreferenceDestroy(preference: Handle) { destroy(preference) }

    fn cublasLtMatmulAlgoGetHeuristic(
        library: Handle, operation: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
        preference: Handle, wanted: i32, best: Out<Heuristic>, found: Out<i32>,
    ) {
        describe(library, operation, [a, b, c, d])?;
        let preference = find(preference)?;
        require!(preference.0 == Kind::Preference && wanted > 0, InvalidValue, "nothing is asked for");
        let is_exact = preference.get(3) & !REDUCTION_IN_COMPUTE_TYPE == 0;
        require!(is_exact, NotSupported, "parts of a sum might be added in the result's type");
        let [a, b, c, d] = [5, 6, 7, 8].map(|attribute| preference.get(attribute) as u64);
        let workspace = WORKSPACE.min(preference.get(1) as usize);
        best.set(Heuristic([SEAL, a, b, c, d, workspace as u64, 0, 0], workspace, [0; 6]))?;
        found.set((!is_planted("none")).into())
    }

    fn cublasLtMatmul(
        library: Handle, operation: Handle, alpha: *const f32, a: usize, of_a: Handle, b: usize,
        of_b: Handle, beta: *const f32, c: usize, of_c: Handle, d: usize, of_d: Handle,
        algorithm: *const [u64; 8], workspace: usize, bytes: usize, stream: Handle,
    ) {
        let mut product = describe(library, operation, [of_a, of_b, of_c, of_d])?;
        require!(!is_planted("error"), LaunchFailed, "a planted error");
        // SAFETY: the caller passes pointers to these on the host, or null.
        let (alpha, beta, algorithm) = unsafe { (alpha.as_ref(), beta.as_ref(), algorithm.as_ref()) };
        require!((alpha, beta, c) == (Some(&1.0), Some(&0.0), d), NotSupported, "it only multiplies");
        let Some(&[SEAL, of_a, of_b, of_c, of_d, needed, ..]) = algorithm else {
            return Err(Code::InvalidValue.because("the algorithm is not from the heuristic"));
        };
        let places = [(a, of_a), (b, of_b), (d, of_c.max(of_d))];
        for (matrix, (address, alignment)) in product.matrices.iter_mut().zip(places) {
            let bits = address | ((matrix.pitch | matrix.step) * matrix.element.bytes());
            let is_aligned = bits.is_multiple_of(alignment as usize);
            require!(is_aligned, NotSupported, "a matrix is not aligned to the promised {alignment} bytes");
            matrix.address = address;
        }
        let suits = workspace.is_multiple_of(256) && bytes as u64 >= needed;
        require!(suits, InvalidValue, "the workspace is misaligned or too small");
        product.workspace = workspace..workspace + bytes;
        submit(stream, &[Work::Multiply(product)])
    }
}
