//! Building for other platforms, and running the result in an emulator.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, command, succeeds};
use crate::{python, tools};

pub const PLATFORMS: [&str; 3] = ["macos", "aarch64", "windows"];

const MACOS: &str = "aarch64-apple-darwin";
const EVERY_PRODUCT: [&str; 3] = ["-ptenfuse", "-ptenfuse-rt", "-ptenfuse-python"];
const ENCODER: &str = "examples/encoder.tfir";

struct Emulated {
    name: &'static str,
    triple: &'static str,
    /// What to build.
    selection: &'static [&'static str],
    compiler: &'static str,
    /// The emulator, with its options.
    emulator: &'static [&'static str],
    /// Debian's packages of the compiler and the emulator.
    packages: &'static [&'static str],
    /// What a C program links besides `libtenfuse_rt.a`.
    libraries: &'static [&'static str],
    /// Each processor to write an object for. Any machine can pack weights for the first.
    cpus: [&'static str; 2],
}

const AARCH64: Emulated = Emulated {
    name: "aarch64",
    triple: "aarch64-unknown-linux-gnu",
    selection: &["-ptenfuse", "-ptenfuse-rt"],
    compiler: "aarch64-linux-gnu-gcc",
    // Graviton 2's core. The default has pointer authentication, which is slow to emulate.
    emulator: &["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"],
    packages: &["qemu-user", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
    libraries: &["-lpthread", "-ldl", "-lm"],
    cpus: ["armv8-a", "armv8.4-a"],
};

const WINDOWS: Emulated = Emulated {
    name: "windows",
    triple: "x86_64-pc-windows-gnu",
    selection: &["-ptenfuse", "-ptenfuse-rt", "-ptenfuse-python", "-Ftenfuse/aarch64-objects"],
    compiler: "x86_64-w64-mingw32-gcc",
    emulator: &["wine"],
    packages: &["wine", "wine64", "gcc-mingw-w64-x86-64-win32"],
    libraries: &["-lntdll", "-luserenv", "-lws2_32", "-ldbghelp"],
    cpus: ["x86-64-v2", "native"],
};

/// Tests the platforms with these names, or all of them.
pub fn run(names: &[String]) -> Result<()> {
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|it| it == name);
    if is_wanted("macos") {
        shell::run(cargo_for(MACOS, "check")?.args(EVERY_PRODUCT))?;
    }
    let (mut ran, mut skipped) = (Vec::new(), Vec::new());
    for platform in [&AARCH64, &WINDOWS].into_iter().filter(|it| is_wanted(it.name)) {
        match platform.install() {
            Ok(()) => platform.test().map(|()| ran.push(platform))?,
            Err(lack) => {
                shell::run(cargo_for(platform.triple, "check")?.args(EVERY_PRODUCT))?;
                skipped.push(format!("Compiled for {}, but did not run it: {lack}", platform.name));
            }
        }
    }
    if let [one, other] = ran[..] {
        one.writes_the_same_objects_as(other)?;
        other.writes_the_same_objects_as(one)?;
    }
    skipped.iter().for_each(|line| eprintln!("{line}"));
    Ok(())
}

/// The hub client is left out, since its C needs the platform's own SDK.
fn cargo_for(triple: &str, subcommand: &str) -> Result<Command> {
    let mut cargo = cargo(&[subcommand, "--locked", "--profile=cross", "--no-default-features"]);
    tools::standard_library(triple, cargo.args(["--target", triple]))?;
    Ok(cargo)
}

impl Emulated {
    fn install(&self) -> Result<()> {
        ensure!(cfg!(all(target_os = "linux", target_arch = "x86_64")), "that needs x86-64 Linux");
        let is_present = |program: &str| succeeds(&mut command(program, &["--version"]));
        if is_present(self.compiler) && is_present(self.emulator[0]) {
            return Ok(());
        }
        tools::from_debian(self.packages)
    }

    fn test(&self) -> Result<()> {
        let linker =
            format!("CARGO_TARGET_{}_LINKER", self.triple.to_uppercase().replace('-', "_"));
        shell::run(
            cargo_for(self.triple, "build")?.args(self.selection).env(linker, self.compiler),
        )?;
        fs::create_dir_all(self.folder())?;
        if self.is_windows() {
            let mut cc =
                command(self.compiler, &["-shared", "xtask/cross/bcryptprimitives.c", "-o"]);
            shell::run(cc.arg(self.folder().join("bcryptprimitives.dll")))?;
        }
        self.cases()?;
        self.objects()?;
        python::minilm(&self.tenfuse(&[]))
    }

    /// Compares generated code and microkernels with the interpreter.
    fn cases(&self) -> Result<()> {
        let lowering = fs::read_dir(shell::root().join("passes/tests/filetests/lowering"))?;
        let mut cases = Vec::from_iter(lowering.flatten().map(|entry| entry.path()));
        cases.retain(|path| path.extension().is_some_and(|it| it == "tfir"));
        cases.sort();
        for case in cases {
            shell::run(self.tenfuse(&["check", "--threads=2"]).arg(case))?;
        }
        let mut cases = vec![shell::root().join(ENCODER)];
        for scheme in ["int8", "int4"] {
            cases.push(self.folder().join(format!("{scheme}.tfx")));
            let mut save = self.tenfuse(&["compile", ENCODER, "--quantize", scheme, "-o"]);
            shell::run(save.args(cases.last()))?;
        }
        for case in cases {
            shell::run(self.tenfuse(&["check", "--threads=2", "--dim=length=3"]).arg(case))?;
        }
        Ok(())
    }

    /// Links the C example with an object for each processor, and runs it.
    fn objects(&self) -> Result<()> {
        for cpu in self.cpus {
            let object = self.folder().join("encoder.o");
            let mut compile = self.tenfuse(&["compile", ENCODER, "--emit=object", "--cpu", cpu]);
            shell::run(compile.arg("-o").arg(&object))?;
            let mut cc =
                command(self.compiler, &["examples/c/main.c", "-Iruntime-c/include", "-I"]);
            cc.args([self.folder(), object, self.folder().join("libtenfuse_rt.a")]);
            shell::run(cc.args(self.libraries).arg("-o").arg(self.program("example")))?;
            let text = shell::output(&mut self.start("example"))?;
            ensure!(
                text.contains("8 tokens give 1024 floats: 1.372, 0.605"),
                "the example printed:\n{text}"
            );
        }
        Ok(())
    }

    /// An object for another architecture has its weights packed by other routines than will run it.
    fn writes_the_same_objects_as(&self, other: &Self) -> Result<()> {
        let [int8, int4] = ["int8.tfx", "int4.tfx"].map(|name| self.folder().join(name));
        let convolution = Path::new("passes/tests/filetests/lowering/conv_batch_norm_pool.tfir");
        for model in [Path::new(ENCODER), convolution, &int8, &int4] {
            let write = |writer: &Self| {
                let object = writer.folder().join("compared.o");
                let mut compile = writer.tenfuse(&["compile", "--emit=object"]);
                compile.args(["--triple", other.triple, "--cpu", other.cpus[0]]);
                shell::run(compile.arg(model).arg("-o").arg(&object))?;
                fs::read(object).context("reading the object")
            };
            let (name, model) = (self.name, model.display());
            ensure!(write(self)? == write(other)?, "{name} writes another object for {model}");
        }
        Ok(())
    }

    fn is_windows(&self) -> bool {
        self.triple.contains("windows")
    }

    fn folder(&self) -> PathBuf {
        shell::target().join(self.triple).join("cross")
    }

    fn program(&self, name: &str) -> PathBuf {
        self.folder().join(name).with_extension(if self.is_windows() { "exe" } else { "" })
    }

    fn start(&self, program: &str) -> Command {
        let mut emulator = command(self.emulator[0], &self.emulator[1..]);
        emulator.arg(self.program(program)).envs([
            ("TENFUSE_CACHE", OsString::from("off")),
            ("WINEPREFIX", shell::target().join("wine").into()),
            // Wine would download .NET and a browser, and add to the desktop's menus.
            ("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe=".into()),
            ("WINEDEBUG", "-all".into()),
        ]);
        emulator
    }

    fn tenfuse(&self, arguments: &[&str]) -> Command {
        let mut tenfuse = self.start("tenfuse");
        tenfuse.args(arguments);
        tenfuse
    }
}
