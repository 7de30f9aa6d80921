//! Where NVIDIA's libraries may be.

use std::env;
use std::path::{Path, PathBuf};

use crate::system;

/// A library that is loaded at run time.
#[derive(Clone, Copy)]
pub(crate) struct Sought {
    /// The variable that names it or its folder.
    pub variable: &'static str,
    /// The names of its file, the newest first.
    pub names: &'static [&'static str],
    /// Its folder among pip's packages for CUDA 12. Those for 13 share one.
    pub package: &'static str,
}

impl Sought {
    /// The files that its variable names, if that is set. Nothing else is tried then.
    pub fn requested(self) -> Option<Vec<PathBuf>> {
        let path = variable(self.variable)?;
        Some(if path.is_dir() { self.files_in(&path) } else { vec![path] })
    }

    /// The files to try, best first: the system's, then pip's. Folders are read only when reached.
    pub fn installed(self) -> impl Iterator<Item = PathBuf> {
        let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
        let toolkits = toolkits.chain(system::TOOLKITS.iter().map(PathBuf::from));
        let system = toolkits.flat_map(|root| within(root, system::IN_TOOLKIT));
        let pip = python_prefixes().into_iter().flat_map(move |at| pip_folders(&at, self.package));
        let files = system.chain(pip).flat_map(move |at| self.files_in(&at));
        self.names.iter().map(PathBuf::from).chain(files)
    }

    /// Why nothing was found in a folder that was asked for.
    pub fn absence(self) -> String {
        format!("the folder holds no {}", self.file())
    }

    /// What to call its file in a message.
    pub fn file(self) -> &'static str {
        self.names[self.names.len() - 1]
    }

    fn files_in(self, folder: &Path) -> Vec<PathBuf> {
        self.names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()).collect()
    }
}

/// Why the library at `path` could not be loaded, or lacks a function.
pub(crate) fn explain(path: &Path, error: &libloading::Error) -> String {
    match std::error::Error::source(error) {
        Some(cause) => cause.to_string(),
        None => format!("{}: {error}", path.display()),
    }
}

pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn python_prefixes() -> Vec<PathBuf> {
    // A program that pip installed, or a Python that loaded us, is in the `bin` of its prefix.
    let own = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let chosen = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), own];
    chosen.into_iter().flatten().chain(system::python_prefixes()).collect()
}

/// The folders under a Python prefix in which pip puts a library for CUDA 13 and 12.
fn pip_folders(prefix: &Path, package: &str) -> Vec<PathBuf> {
    let sites = system::python_sites(prefix).into_iter();
    let packages = sites.flat_map(|at| ["cu13", package].map(|name| at.join("nvidia").join(name)));
    packages.flat_map(|at| within(at, system::IN_PACKAGE)).collect()
}

fn within(root: PathBuf, folders: &'static [&str]) -> impl Iterator<Item = PathBuf> {
    folders.iter().map(move |folder| root.join(folder))
}
