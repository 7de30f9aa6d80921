//! Coverage-guided fuzzing of the parsers, with libFuzzer on stable Rust. It needs a C++ compiler.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::python;
use crate::shell::{self, cargo, command};

pub const PARSERS: [&str; 5] = ["tensors", "tfx", "text", "pt2", "onnx"];
/// The folders of the fixtures that serve as samples.
const FIXTURES: [&str; 2] = ["ir/tests/ir/fixtures", "tenfuse/tests/models"];
/// What the debug profile would leave too slow.
const OPTIMISED: [&str; 6] =
    ["annotate-snippets", "libfuzzer-sys", "prost", "serde_json", "zip", "zlib-rs"];
/// Going past the seconds or the megabytes for one input is a finding.
const LIMITS: [&str; 3] = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=8192"];
/// Weighing inputs costs more than it gains with so many branches, and few inputs survive more than
/// three changes.
const SEARCH: [&str; 2] = ["-entropic=0", "-mutate_depth=3"];

/// Fuzzes each parser that is named, or else each of all, for this long, and stops at the first
/// finding. The corpora in `target/fuzz-parsers` grow from run to run.
pub fn run(names: &[String], seconds: u64) -> Result<()> {
    let folder = shell::target().join("fuzz-parsers");
    build()?;
    let fuzzer = |parser: &str, arguments: &[&str]| {
        let mut fuzzer = command(shell::target().join("debug/fuzz-parsers"), arguments);
        fuzzer.current_dir(&folder).env("TENFUSE_FUZZ", parser);
        fuzzer
    };
    if !folder.join("seeds").exists() {
        samples(&folder.join("samples"))?;
    }
    shell::run(&mut fuzzer("seeds", &[]))?;
    let is_wanted = |parser: &&str| names.is_empty() || names.iter().any(|name| name == parser);
    for parser in PARSERS.into_iter().filter(is_wanted) {
        let corpus = format!("corpus/{parser}");
        fs::create_dir_all(folder.join(&corpus))?;
        let mut fuzzer = fuzzer(parser, &LIMITS);
        // To libFuzzer, no time means for ever.
        fuzzer.arg(format!("-max_total_time={}", seconds.max(1)));
        fuzzer.args([format!("-artifact_prefix={parser}-"), corpus, format!("seeds/{parser}")]);
        shell::run(fuzzer.args(SEARCH).arg("-print_final_stats=1")).with_context(|| {
            format!(
                "to run the input again: cd {} && TENFUSE_FUZZ={parser} ../debug/fuzz-parsers FILE",
                folder.display()
            )
        })?;
    }
    Ok(())
}

fn build() -> Result<()> {
    let mut build = cargo(&["build", "--locked", "-p", "tenfuse-fuzz-parsers", "-F", "libfuzzer"]);
    for package in OPTIMISED {
        build.arg(format!("--config=profile.dev.package.{package}.opt-level=2"));
    }
    shell::run(
        build.env("RUSTC_WORKSPACE_WRAPPER", shell::root().join("fuzz/parsers/instrument.sh")),
    )
}

/// Gathers the fixtures, the models of the importer's tests, and what the ONNX package makes.
fn samples(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for (number, fixtures) in FIXTURES.iter().enumerate() {
        for entry in fs::read_dir(shell::root().join(fixtures))? {
            let entry = entry?;
            fs::copy(
                entry.path(),
                folder.join(format!("{number}{}", entry.file_name().display())),
            )?;
        }
    }
    let mut tests = cargo(&["test", "--locked", "--quiet", "-p", "tenfuse-onnx", "--test", "onnx"]);
    shell::run(tests.env("TENFUSE_TEST_KEEP_MODELS", folder))?;
    shell::run(python::interpreter(&["fuzz/parsers/samples.py"])?.arg(folder))
}
