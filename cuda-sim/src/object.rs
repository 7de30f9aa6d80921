//! A kernel compiled for the host by g++, cached on disk, and loaded.

use std::ffi::{CStr, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use libloading::Library;

use crate::error::{Code, Result};

const HEADER: &str = concat!(
    include_str!("../include/scheduler.h"),
    include_str!("../include/builtins.h"),
    include_str!("../include/maths.h"),
    include_str!("../include/twins.h"),
);

/// The sanitizers are used for their instrumentation alone: `scheduler.h` supplies what they call.
/// A unique symbol would make the `__shared__` variable of a template one for all kernels.
const FLAGS: &str = "-std=c++17 -w -pipe -fPIC -fwhole-program -ftoplevel-reorder -ffixed-r15 \
    -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fno-stack-protector \
    -fno-gnu-unique -fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno \
    -fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero -fno-sanitize-recover=all \
    --param=tsan-instrument-func-entry-exit=0";

/// Whether g++ is to be quick or its code is.
#[derive(Clone, Copy)]
pub enum Tier {
    Quick,
    Optimised,
}

#[derive(Clone, Copy)]
pub enum Parameter {
    Pointer,
    Number { bytes: usize },
}

/// A loaded kernel.
pub struct Object {
    /// The address of a function that takes an array of arguments, each in 64 bits.
    pub entry: usize,
    pub parameters: Vec<Parameter>,
    pub launch_bound: u32,
    pub layout: Layout,
    _library: Library,
}

/// Where the dynamic linker put an object.
#[derive(Default)]
pub struct Layout {
    /// Its constants and `__device__` variables.
    pub image: Range<usize>,
    /// The size of its `__shared__` variables, which are its only thread-local ones.
    pub static_shared: usize,
    tls_module: usize,
}

impl Object {
    pub fn new(source: &str, tier: Tier) -> Result<Self> {
        let path = build(source, tier).map_err(|error| Code::InvalidImage.because(error))?;
        // SAFETY: the object was built with `SIM_EXPORT`, which defines both symbols. A
        // `sim::Signature` is the bound, a count, and that many sizes.
        let load = || unsafe {
            let library = Library::new(&path)?;
            let signature = *library.get::<*const u32>(b"sim_signature")?;
            let sizes = std::slice::from_raw_parts(signature.add(2), *signature.add(1) as usize);
            let parameters = sizes.iter().map(|&size| match size {
                0 => Parameter::Pointer,
                _ => Parameter::Number { bytes: size as usize },
            });
            Ok(Self {
                entry: *library.get::<*const u8>(b"sim_entry")? as usize,
                parameters: parameters.collect(),
                launch_bound: *signature,
                layout: Layout::of(&path),
                _library: library,
            })
        };
        load().map_err(|error: libloading::Error| Code::InvalidImage.because(format!("{error:?}")))
    }

    /// The calling thread's copy of the `__shared__` variables.
    pub fn static_shared(&self) -> Range<usize> {
        unsafe extern "C" {
            fn __tls_get_addr(module_and_offset: &[usize; 2]) -> usize;
        }
        if self.layout.static_shared == 0 {
            return 0..0;
        }
        // SAFETY: the module is loaded and has thread-local storage.
        let start = unsafe { __tls_get_addr(&[self.layout.tls_module, 0]) };
        start..start + self.layout.static_shared
    }
}

impl Layout {
    fn of(path: &Path) -> Self {
        type Search<'a> = (&'a Path, Layout);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            data: *mut c_void,
        ) -> i32 {
            // SAFETY: the linker passes a valid description, and the `Search` that it was given.
            let (info, name, headers, (path, layout)) = unsafe {
                let info = &*info;
                let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                (info, CStr::from_ptr(info.dlpi_name), headers, &mut *data.cast::<Search>())
            };
            if name.to_bytes() != path.as_os_str().as_bytes() {
                return 0;
            }
            let end = headers.iter().map(|header| header.p_vaddr + header.p_memsz).max();
            let tls = headers.iter().find(|header| header.p_type == libc::PT_TLS);
            *layout = Layout {
                image: info.dlpi_addr as usize..(info.dlpi_addr + end.unwrap_or(0)) as usize,
                static_shared: tls.map_or(0, |header| header.p_memsz as usize),
                tls_module: info.dlpi_tls_modid,
            };
            1
        }
        let mut search: Search = (path, Layout::default());
        // SAFETY: `visit` expects a `Search`.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }
}

/// The path of the shared object for a source, which is compiled unless it is in the cache.
fn build(source: &str, tier: Tier) -> io::Result<PathBuf> {
    let mut flags: Vec<_> = FLAGS.split_whitespace().collect();
    flags.push(match tier {
        Tier::Quick => "-O0",
        Tier::Optimised => "-O2",
    });
    if is_x86_feature_detected!("fma") {
        flags.push("-mfma");
    }
    let cache = std::env::var_os("CUDA_SIM_CACHE");
    let cache = cache.ok_or_else(|| io::Error::other("CUDA_SIM_CACHE is not set"))?;
    let folder = Path::new(&cache).join(digest((HEADER, &flags)));
    fs::create_dir_all(&folder)?;
    let gxx = |arguments: &[&str], input: &Path, output: &Path| {
        let mut command = Command::new("g++");
        command.current_dir(&folder).args(&flags).arg(input).args(arguments).arg("-o").arg(output);
        let ran = command.output().map_err(|error| io::Error::other(format!("g++: {error}")))?;
        let log = String::from_utf8_lossy(&ran.stderr);
        ran.status.success().then_some(()).ok_or(io::Error::other(format!("g++ failed:\n{log}")))
    };
    let header = create(folder.join("sim.h"), |to| fs::write(to, HEADER))?;
    create(folder.join("sim.h.gch"), |to| gxx(&[], &header, to))?;
    let stem = folder.join(digest(source));
    create(stem.with_extension("so"), |to| {
        let file = create(stem.with_extension("cpp"), |to| fs::write(to, source))?;
        gxx(&["-include", "sim.h", "-shared", "-nostdlib", "-s", "-lm"], &file, to)
    })
}

/// Makes a file unless it exists. Other processes see all of it or nothing.
fn create(path: PathBuf, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<PathBuf> {
    if !path.exists() {
        let scratch = tempfile::tempdir_in(path.parent().expect("it is in the cache"))?;
        let draft = scratch.path().join("draft");
        write(&draft)?;
        fs::rename(draft, &path)?;
    }
    Ok(path)
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
