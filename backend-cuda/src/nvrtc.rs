//! NVRTC, loaded at run time. cudarc's binding cannot be pointed at a path, so this one is ours.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{panic, ptr, thread};

use libloading::Library;
use tenfuse_ir::{Result, bail, error};

use crate::arch::Arch;
use crate::device::driver;
use crate::find::{Sought, explain};
use crate::system;

const SOUGHT: Sought =
    Sought { variable: "TENFUSE_NVRTC", names: system::NVRTC, package: "cuda_nvrtc" };

type Handle = *mut c_void;
type Strings = *const *const c_char;

/// The pair of functions that gives one result of a compilation.
struct Getter {
    size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
    data: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
}

/// The library. Different threads may compile different programs at once.
pub(crate) struct Nvrtc {
    pub path: PathBuf,
    pub version: (i32, i32),
    /// The architectures that it compiles for.
    archs: Vec<Arch>,
    create: unsafe extern "C" fn(
        *mut Handle,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    log: Getter,
    ptx: Getter,
    cubin: Getter,
}

/// A compiled program.
pub(crate) struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
}

// SAFETY: a program is not tied to the thread that made it, and only one thread at a time uses it.
unsafe impl Send for Program<'_> {}

impl Nvrtc {
    /// Finds the library, once for the process. A driver runs no code from an NVRTC of a later
    /// major version, so those are passed over.
    pub fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let search = || Self::search(driver::version().ok().map(|version| version / 1000));
        FOUND.get_or_init(search).as_ref().map_err(Clone::clone)
    }

    fn search(driver: Option<i32>) -> Result<Self> {
        let open = |path: &Path| {
            let nvrtc = Self::open(path)?;
            match (nvrtc.version.0, driver) {
                (..12, _) => Err(format!("{} is older than CUDA 12", path.display())),
                (major, Some(driver)) if major > driver => {
                    Err(format!("{} needs a driver for CUDA {major}", path.display()))
                }
                _ => Ok(nvrtc),
            }
        };
        if let Some(paths) = SOUGHT.requested() {
            let mut cause = SOUGHT.absence();
            let found = paths.iter().find_map(|path| open(path).map_err(|why| cause = why).ok());
            let variable = SOUGHT.variable;
            return found.ok_or_else(|| {
                error!(Device, "{variable} names no usable CUDA compiler: {cause}")
            });
        }
        let mut refused = String::new();
        for path in SOUGHT.installed() {
            match open(&path) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(cause) if path.is_absolute() => refused = format!(" ({cause})"),
                Err(_) => {}
            }
        }
        let package = if driver == Some(12) {
            "nvidia-cuda-nvrtc-cu12"
        } else {
            "'nvidia-cuda-nvrtc==13.0.*'"
        };
        bail!(
            Device,
            "NVRTC, the CUDA compiler, was not found{refused}; run `pip install {package}`, or set \
             {} to its {}",
            SOUGHT.variable,
            SOUGHT.file()
        )
    }

    fn open(path: &Path) -> Result<Self, String> {
        let explain = |error| explain(path, &error);
        // SAFETY: loading runs the library's initialisers, which we trust as we trust its code.
        let library = unsafe { Library::new(path) }.map_err(explain)?;
        // It is never unloaded: it keeps state in other threads, and we keep its functions.
        let library = Box::leak(Box::new(library));
        macro_rules! symbol {
            ($name:literal) => {
                // SAFETY: each use has the type that `nvrtc.h` declares for this name.
                *unsafe { library.get($name) }.map_err(explain)?
            };
        }
        let ask: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int = symbol!("nvrtcVersion");
        let mut version = (0, 0);
        // SAFETY: both pointers are to integers.
        unsafe { ask(&mut version.0, &mut version.1) };
        // NVRTC opens this by name, which fails outside the loader's search path unless it is loaded.
        let builtins = system::nvrtc_builtins(version);
        // SAFETY: as for the library itself. If this is missing, NVRTC may yet find its own.
        std::mem::forget(unsafe { Library::new(path.with_file_name(builtins)) });
        type List = unsafe extern "C" fn(*mut c_int) -> c_int;
        let (count, list): (List, List) =
            (symbol!("nvrtcGetNumSupportedArchs"), symbol!("nvrtcGetSupportedArchs"));
        let mut length = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { count(&mut length) };
        let mut archs = vec![0; length.max(0) as usize];
        // SAFETY: there is room for the number that NVRTC just gave.
        unsafe { list(archs.as_mut_ptr()) };
        Ok(Self {
            archs: archs.into_iter().map(|arch| Arch(arch as u32)).collect(),
            path: path.into(),
            version,
            create: symbol!("nvrtcCreateProgram"),
            compile: symbol!("nvrtcCompileProgram"),
            destroy: symbol!("nvrtcDestroyProgram"),
            describe: symbol!("nvrtcGetErrorString"),
            log: Getter {
                size: symbol!("nvrtcGetProgramLogSize"),
                data: symbol!("nvrtcGetProgramLog"),
            },
            ptx: Getter { size: symbol!("nvrtcGetPTXSize"), data: symbol!("nvrtcGetPTX") },
            cubin: Getter { size: symbol!("nvrtcGetCUBINSize"), data: symbol!("nvrtcGetCUBIN") },
        })
    }

    /// The newest architecture that it compiles for and that runs on a device.
    pub fn arch_for(&self, device: Arch) -> Result<Arch> {
        let best = self.archs.iter().copied().filter(|arch| arch.runs_on(device)).max();
        best.ok_or_else(|| {
            let (major, minor) = self.version;
            let age = if self.archs.iter().all(|&arch| arch > device) { "an older" } else { "a newer" };
            let variable = SOUGHT.variable;
            error!(Device, "NVRTC {major}.{minor} cannot compile CUDA for {device}; set {variable} to {age} one")
        })
    }

    /// The options that programs are compiled with. None of them is fast-math.
    pub fn options(&self, arch: Arch) -> Vec<String> {
        let mut options = vec![format!("--gpu-architecture={arch}")];
        options.extend(["--std=c++17", "--ptxas-options=-v"].map(String::from));
        // NVRTC would raise the whole process's stack limit, and threads would race to restore it.
        options.push("--modify-stack-limit=false".into());
        // NVRTC's own cache would duplicate ours, and its hits lose the report from ptxas.
        options.extend((self.version >= (12, 9)).then(|| "--no-cache".into()));
        options
    }

    /// Compiles a program for an architecture.
    pub fn compile(&self, source: &str, arch: Arch) -> Result<Program<'_>> {
        // NVRTC recurses over the program, and expects more stack than a pool's threads have.
        const STACK_BYTES: usize = 64 << 20;
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let compiler = builder.spawn_scoped(scope, || self.compile_here(source, arch));
            let compiler = compiler
                .map_err(|cause| error!(Device, "cannot start the CUDA compiler: {cause}"))?;
            compiler.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }

    fn compile_here(&self, source: &str, arch: Arch) -> Result<Program<'_>> {
        const INVALID_OPTION: c_int = 5;
        let text = |text: &str| CString::new(text).map_err(|_| error!(Internal, "a NUL in CUDA C"));
        let options = self.options(arch).into_iter().map(|option| text(&option));
        let (source, options) = (text(source)?, options.collect::<Result<Vec<_>>>()?);
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut handle, name, none) = (ptr::null_mut(), c"tenfuse.cu".as_ptr(), ptr::null());
        // SAFETY: the strings end in NUL, and there are no headers.
        self.check(unsafe { (self.create)(&mut handle, source.as_ptr(), name, 0, none, none) })?;
        let program = Program { nvrtc: self, handle };
        // SAFETY: the program is live, and the array holds that many strings.
        let status = unsafe { (self.compile)(handle, options.len() as c_int, options.as_ptr()) };
        let (major, minor) = self.version;
        let error = match self.check(status) {
            Ok(()) => return Ok(program),
            Err(_) if status == INVALID_OPTION => {
                error!(Device, "NVRTC {major}.{minor} cannot compile CUDA for {arch}")
            }
            Err(error) => error,
        };
        // The cause may follow pages of warnings.
        let log = program.log()?;
        let cause = log.lines().position(|line| line.contains("error")).unwrap_or(0);
        Err(error.with_lines(Vec::from_iter(log.lines().skip(cause)).join("\n").trim()))
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.describe)(status)) };
        bail!(Device, "the CUDA compiler failed: {}", name.to_string_lossy())
    }
}

impl Program<'_> {
    /// The machine code.
    pub fn cubin(&self) -> Result<Vec<u8>> {
        self.bytes(&self.nvrtc.cubin)
    }

    /// The assembly.
    pub fn ptx(&self) -> Result<String> {
        self.text(&self.nvrtc.ptx)
    }

    /// Errors, warnings, and what ptxas says of each function's registers and memory.
    pub fn log(&self) -> Result<String> {
        self.text(&self.nvrtc.log)
    }

    fn text(&self, getter: &Getter) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes(getter)?).trim_end_matches('\0').into())
    }

    fn bytes(&self, getter: &Getter) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live.
        self.nvrtc.check(unsafe { (getter.size)(self.handle, &mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: there is room for the size that NVRTC just gave.
        self.nvrtc.check(unsafe { (getter.data)(self.handle, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is live, and nothing uses it afterwards.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}
