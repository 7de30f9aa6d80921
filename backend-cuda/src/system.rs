//! What NVIDIA's libraries are called on this system, and where its installers put them.

pub(crate) use here::*;

#[cfg(not(windows))]
mod here {
    use std::path::{Path, PathBuf};

    use crate::find::variable;

    pub const DRIVER: &str = "libcuda.so.1";
    /// The names of a library's file, the newest first.
    pub const NVRTC: &[&str] = &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
    pub const CUBLASLT: &[&str] = &["libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"];
    /// The toolkits that no variable names.
    pub const TOOLKITS: &[&str] = &["/usr/local/cuda", "/opt/cuda"];
    /// Where the libraries are within a toolkit, and within one of pip's packages.
    pub const IN_TOOLKIT: &[&str] = &["lib64", "lib"];
    pub const IN_PACKAGE: &[&str] = &["lib"];

    pub fn nvrtc_builtins((major, minor): (i32, i32)) -> String {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }

    /// The prefixes of Python outside any environment.
    pub fn python_prefixes() -> impl Iterator<Item = PathBuf> {
        let user = variable("PYTHONUSERBASE").or_else(|| Some(variable("HOME")?.join(".local")));
        user.into_iter().chain(["/usr/local", "/usr"].map(PathBuf::from))
    }

    /// The folders that pip installs in, under a prefix.
    pub fn python_sites(prefix: &Path) -> Vec<PathBuf> {
        let entries = ["lib", "lib64"].into_iter().flat_map(|lib| prefix.join(lib).read_dir());
        let pythons = entries.flatten().flatten();
        let pythons = pythons.filter(|it| it.file_name().to_string_lossy().starts_with("python"));
        let mut pythons: Vec<PathBuf> = pythons.map(|entry| entry.path()).collect();
        pythons.sort();
        pythons.iter().flat_map(|at| [at.join("site-packages"), at.join("dist-packages")]).collect()
    }
}

#[cfg(windows)]
mod here {
    use std::path::{Path, PathBuf};

    pub const DRIVER: &str = "nvcuda.dll";
    pub const NVRTC: &[&str] = &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"];
    pub const CUBLASLT: &[&str] = &["cublasLt64_13.dll", "cublasLt64_12.dll"];
    /// The installer always sets `CUDA_PATH`.
    pub const TOOLKITS: &[&str] = &[];
    pub const IN_TOOLKIT: &[&str] = &[r"bin\x64", "bin", r"Library\bin\x64", r"Library\bin"];
    pub const IN_PACKAGE: &[&str] = &[r"bin\x86_64", "bin"];

    pub fn nvrtc_builtins((major, minor): (i32, i32)) -> String {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    }

    /// Outside an environment, python.exe is in its prefix.
    pub fn python_prefixes() -> impl Iterator<Item = PathBuf> {
        std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.to_owned())).into_iter()
    }

    pub fn python_sites(prefix: &Path) -> Vec<PathBuf> {
        vec![prefix.join(r"Lib\site-packages")]
    }
}
