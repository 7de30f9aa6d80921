//! Testing object files and the C library, as C programs use them.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, command};

const STRICT: [&str; 5] = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"];
const LIBRARIES: [&str; 3] = ["-lpthread", "-ldl", "-lm"];
const ERROR_CPU: i32 = 4;
const ERROR_VERSION: i32 = 5;

pub fn test() -> Result<()> {
    // With an example, Cargo picks the features that `cargo test` does, and so reuses its work.
    let mut build = cargo(&["build", "--workspace", "--locked", "--lib", "--example", "shapes"]);
    shell::run(build.args(["--bin", "tenfuse"]))?;
    if folder().exists() {
        fs::remove_dir_all(folder())?;
    }
    fs::create_dir_all(folder())?;
    example()?;
    training()?;
    manual()?;
    interface()?;
    same_bits_as_the_jit()?;
    unfit_objects_are_refused()
}

fn folder() -> PathBuf {
    shell::target().join("c-tests")
}

fn here(program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Command {
    let mut command = command(program, arguments);
    command.current_dir(folder());
    command
}

fn tenfuse(subcommand: &str, model: &str) -> Command {
    let mut command = here(shell::target().join("debug/tenfuse"), &[subcommand, "--target=cpu"]);
    command.arg(shell::root().join(model));
    command
}

fn compile(model: &str, object: &str, options: &[&str]) -> Result<()> {
    shell::run(tenfuse("compile", model).args(["--emit=object", "-o", object]).args(options))
}

/// Starts a command line that builds one source file, and links what follows it.
fn build(compiler: &str, standard: &str, source: &str, output: &str) -> Command {
    let mut cc = here(compiler, &[standard, "-fPIC", "-o", output, "-I.", "-I"]);
    cc.arg(shell::root().join("runtime-c/include")).args(STRICT).arg(shell::root().join(source));
    cc
}

fn link(cc: &mut Command) -> Result<()> {
    let library = shell::target().join("debug/libtenfuse_rt.a");
    // `-z text` refuses relocations in read-only memory.
    shell::run(cc.arg(library).args(LIBRARIES).arg("-Wl,--gc-sections,--strip-debug,-z,text"))
}

fn start(program: &str, arguments: &[&str]) -> Result<(Output, String)> {
    let output = here(folder().join(program), arguments).output()?;
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    Ok((output, text))
}

fn printed(program: &str, arguments: &[&str]) -> Result<String> {
    let (output, text) = start(program, arguments)?;
    ensure!(output.status.success(), "{program} failed ({}):\n{text}", output.status);
    Ok(text)
}

/// The example prints the same as C with a static library, and as C++ with a shared one.
fn example() -> Result<()> {
    const SOURCE: &str = "examples/c/main.c";
    compile("examples/encoder.tfir", "encoder.o", &[])?;
    link(build("cc", "-std=c99", SOURCE, "example").args(["-pie", "encoder.o"]))?;
    let text = printed("example", &[])?;
    let is_right = text.contains("input_ids [batch, length]") && text.contains("8 tokens give");
    ensure!(is_right, "the example printed:\n{text}");

    let mut shared = here("cc", &["-shared", "-o", "libencoder.so", "encoder.o"]);
    link(shared.arg("-Wl,--undefined=tenfuse_model_create"))?;
    let mut language = ["c++", "-std=c++11"];
    if !shell::succeeds(&mut command("c++", &["--version"])) {
        eprintln!("Skipped compiling the header as C++: there is no c++");
        language = ["cc", "-std=c99"];
    }
    let mut cxx = build(language[0], language[1], SOURCE, "example-shared");
    shell::run(cxx.args(["-L.", "-lencoder", "-Wl,-rpath,$ORIGIN"]))?;
    ensure!(printed("example-shared", &[])? == text, "the shared library gives other results");
    Ok(())
}

/// The training example finds the plane that its points come from.
fn training() -> Result<()> {
    compile("examples/regression.tfir", "step.o", &["--train=loss", "--learning-rate=0.1"])?;
    link(build("cc", "-std=c99", "examples/c/train.c", "train").args(["-pie", "step.o"]))?;
    let text = printed("train", &[])?;
    ensure!(text.contains("slopes 2.00 and -3.00, offset 1.00"), "the example printed:\n{text}");
    Ok(())
}

/// The fragment in the docs gives the shape that it says.
fn manual() -> Result<()> {
    let page = fs::read_to_string(shell::root().join("docs/deploy.md"))?;
    let block = page.split("```").find_map(|block| block.strip_prefix("c\n"));
    let (run, end) = block.and_then(|it| it.rsplit_once("\n\n")).context("the page has no C")?;
    let source = folder().join("manual.c");
    let start = "#include <stdio.h>\n#include \"encoder.h\"\nint main(void) {";
    let is_right = "y.rank == 3 && y.shape[1] == 3 && y.shape[2] == 128";
    fs::write(&source, format!("{start}\n{run}\nif (!({is_right})) return 1;\n{end}}}\n"))?;
    let mut cc = build("cc", "-std=c99", &source.to_string_lossy(), "manual");
    link(cc.args(["-pie", "encoder.o"]))?;
    printed("manual", &[]).map(drop)
}

fn interface() -> Result<()> {
    let oldest = if cfg!(target_arch = "x86_64") { "--cpu=x86-64-v2" } else { "--cpu=native" };
    compile("runtime-c/tests/lookup.tfir", "look-up.o", &[oldest])?;
    compile("runtime-c/tests/doubling.tfir", "doubling.o", &["--name=second"])?;
    let mut cc = build("cc", "-std=c99", "runtime-c/tests/api.c", "api");
    link(cc.args(["-pie", "look-up.o", "doubling.o"]))?;
    printed("api", &[]).map(drop)
}

fn link_replay() -> Result<()> {
    link(build("cc", "-std=c99", "runtime-c/tests/replay.c", "replay").arg("model.o"))
}

fn same_bits_as_the_jit() -> Result<()> {
    const MODEL: &str = "examples/encoder.tfir";
    for option in ["-O3", "--precision=bf16"] {
        compile(MODEL, "model.o", &[option, "--cpu=native"])?;
        link_replay()?;
        for size in ["2", "19"] {
            let inputs = printed("replay", &[size])?;
            let mut run = tenfuse("run", MODEL);
            shell::run(run.args(inputs.lines()).args([option, "--output=jit.safetensors"]))?;
            let ours = fs::read(folder().join("output.bin"))?;
            let theirs = fs::read(folder().join("jit.safetensors"))?;
            let same = !ours.is_empty() && theirs.windows(ours.len()).any(|part| part == ours);
            ensure!(same, "with {option} and sizes of {size}, the object differs from the JIT");
        }
    }
    Ok(())
}

fn unfit_objects_are_refused() -> Result<()> {
    let refusal = |status: i32, words: &str| {
        link_replay()?;
        let (output, text) = start("replay", &["1"])?;
        let is_right = output.status.code() == Some(status) && text.contains(words);
        ensure!(is_right, "expected status {status} and '{words}', not {}: {text}", output.status);
        Ok(())
    };
    let version = concat!("tenfuse\0", env!("CARGO_PKG_VERSION"));
    patch(version.as_bytes(), b"tenfuse\0x")?;
    refusal(ERROR_VERSION, "the object is from tenfuse x")?;

    #[cfg(target_arch = "x86_64")]
    {
        compile("runtime-c/tests/doubling.tfir", "model.o", &["--cpu=x86-64-v4"])?;
        let mut missing = "avx512vl";
        if is_x86_feature_detected!("avx512vl") {
            // This processor has every level, so the object must ask for what none has.
            missing = "avx999vl";
            patch(b"avx512vl", missing.as_bytes())?;
        }
        refusal(ERROR_CPU, missing)?;
    }
    Ok(())
}

/// Overwrites the start of the first `old` in `model.o`.
fn patch(old: &[u8], new: &[u8]) -> Result<()> {
    let path = folder().join("model.o");
    let mut bytes = fs::read(&path)?;
    let at = bytes.windows(old.len()).position(|part| part == old).context("nothing to patch")?;
    bytes[at..][..new.len()].copy_from_slice(new);
    Ok(fs::write(path, bytes)?)
}
