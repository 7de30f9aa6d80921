//! Where NVRTC may be.

use std::env;
use std::path::{Path, PathBuf};

/// The variable that names the library or its folder.
pub(super) const VARIABLE: &str = "TENFUSE_NVRTC";
const NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

/// The libraries that [`VARIABLE`] names, if it is set. Nothing else is tried then.
pub(super) fn requested() -> Option<Vec<PathBuf>> {
    let path = variable(VARIABLE)?;
    Some(if path.is_dir() { libraries(&path) } else { vec![path] })
}

/// The libraries to try, best first: the system's, then pip's. Folders are read only when reached.
pub(super) fn installed() -> impl Iterator<Item = PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let system = toolkits.flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let pip = python_prefixes().into_iter().flat_map(|prefix| pip_folders(&prefix));
    NAMES.map(PathBuf::from).into_iter().chain(system.chain(pip).flat_map(|at| libraries(&at)))
}

/// The library of built-in functions beside `library`. NVRTC opens it by name, which fails outside
/// the loader's search path unless it is loaded already.
pub(super) fn builtins(library: &Path, (major, minor): (i32, i32)) -> PathBuf {
    library.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn libraries(folder: &Path) -> Vec<PathBuf> {
    NAMES.iter().map(|name| folder.join(name)).filter(|path| path.is_file()).collect()
}

fn python_prefixes() -> Vec<PathBuf> {
    // A program that pip installed, or a Python that loaded us, is in the `bin` of its prefix.
    let own = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let user = variable("PYTHONUSERBASE").or_else(|| Some(variable("HOME")?.join(".local")));
    let chosen = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), own, user];
    chosen.into_iter().flatten().chain(["/usr/local", "/usr"].map(PathBuf::from)).collect()
}

/// The folders under a Python prefix in which pip puts NVRTC 13 and 12.
fn pip_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = ["lib", "lib64"].into_iter().flat_map(|lib| prefix.join(lib).read_dir());
    let pythons = entries.flatten().flatten();
    let pythons = pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut pythons: Vec<PathBuf> = pythons.map(|entry| entry.path()).collect();
    pythons.sort();
    let sites = pythons.iter().flat_map(|at| [at.join("site-packages"), at.join("dist-packages")]);
    sites.flat_map(|at| [at.join("nvidia/cu13/lib"), at.join("nvidia/cuda_nvrtc/lib")]).collect()
}
