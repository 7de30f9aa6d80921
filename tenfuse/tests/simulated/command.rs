//! Finding the device and NVRTC, and the cache. These depend on the environment, so each runs in
//! a process of its own.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use crate::ENCODER;

pub const SCALE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/scale.tfir");
const RUN: [&str; 6] = ["run", SCALE, "--dim", "n=5", "--target", "cuda"];

pub fn tenfuse(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tenfuse"));
    command.args(arguments).env("CUDA_SIM_ARCH", "sm_80");
    command
}

/// What a command prints, which must succeed without a warning.
pub fn output(command: &mut Command) -> String {
    let done = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&done.stderr);
    let quiet = complaint.lines().all(|line| line.starts_with("no inputs given"));
    assert!(done.status.success() && quiet, "{complaint}");
    String::from_utf8(done.stdout).unwrap()
}

#[test]
fn auto_takes_the_device_and_its_architecture() {
    let listed = output(tenfuse(&["targets"]).env("CUDA_SIM_ARCH", "sm_89"));
    assert!(listed.contains("cuda    available") && listed.contains("sm_89 code"), "{listed}");
    let ptx = output(tenfuse(&["compile", SCALE, "--emit", "ptx"]).env("CUDA_SIM_ARCH", "sm_89"));
    assert!(ptx.contains(".target sm_89") && ptx.contains("ld.global.nc.v4"), "{ptx}");
    let bench = output(&mut tenfuse(&["bench", SCALE, "--dim", "n=5", "--seconds", "0", "--json"]));
    assert!(bench.contains("cuda:0"), "{bench}");
}

#[test]
fn a_device_that_is_absent_or_of_another_architecture_is_an_error() {
    for (options, complaint) in [
        (["--target", "cuda:1"], "no CUDA device 1"),
        (["--arch", "sm_90"], "code for sm_90 does not run on"),
    ] {
        let done = tenfuse(&RUN[..4]).args(options).output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        assert!(done.status.code() == Some(1) && said.contains(complaint), "{said}");
    }
}

#[test]
fn a_driver_that_lacks_functions_is_reported_and_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let other = Path::new(&std::env::var_os("CUDA_SIM_NVRTC").unwrap()).join("libnvrtc.so.13");
    symlink(other, folder.path().join("libcuda.so")).unwrap();
    let run = |arguments: &[&str]| output(tenfuse(arguments).env("LD_LIBRARY_PATH", folder.path()));
    let listed = run(&["targets"]);
    assert!(listed.contains("the CUDA driver lacks cuInit; install"), "{listed}");
    let bench = run(&["bench", SCALE, "--dim", "n=5", "--seconds", "0", "--json"]);
    assert!(bench.contains("\"cpu\""), "{bench}");
}

#[test]
fn nvrtc_is_found_where_pip_puts_it() {
    let environment = tempfile::tempdir().unwrap();
    let folder = environment.path().join("lib/python3.12/site-packages/nvidia/cu13");
    fs::create_dir_all(&folder).unwrap();
    symlink(std::env::var_os("CUDA_SIM_NVRTC").unwrap(), folder.join("lib")).unwrap();
    let ptx = || {
        let mut command = tenfuse(&["compile", SCALE, "--emit", "ptx", "--arch", "sm_90"]);
        command.env_clear();
        command
    };
    assert!(output(ptx().env("VIRTUAL_ENV", environment.path())).contains(".target sm_90"));
    assert!(output(ptx().env("TENFUSE_NVRTC", folder.join("lib"))).contains(".target sm_90"));
}

#[test]
fn the_encoder_spills_no_registers() {
    for arch in ["sm_80", "sm_90"] {
        let table =
            output(&mut tenfuse(&["compile", ENCODER, "--emit", "resources", "--arch", arch]));
        assert!(table.lines().count() > 5, "{table}");
        assert!(table.lines().skip(1).all(|row| row.ends_with(" 0")), "{table}");
    }
}

#[test]
fn the_cache_is_reused_and_repaired_and_tells_architectures_apart() {
    let cache = tempfile::tempdir().unwrap();
    let run = |cache: &Path, arch| {
        output(tenfuse(&RUN).env("TENFUSE_CACHE", cache).env("CUDA_SIM_ARCH", arch))
    };
    let entries = || -> Vec<_> {
        let files = cache.path().join("cuda").read_dir().unwrap().map(Result::unwrap);
        files.map(|file| (file.path(), file.metadata().unwrap().ino())).collect()
    };
    let answer = run(cache.path(), "sm_80");
    let first = entries();
    let [(entry, _)] = &first[..] else { panic!("{first:?}") };
    assert_eq!((run(cache.path(), "sm_80"), entries()), (answer.clone(), first.clone()));

    let whole = fs::read(entry).unwrap();
    fs::write(entry, &whole[..whole.len() - 100]).unwrap();
    assert_eq!(run(cache.path(), "sm_80"), answer);
    assert_eq!(fs::read(entry).unwrap().len(), whole.len());

    assert_eq!((run(cache.path(), "sm_90"), entries().len()), (answer.clone(), 2));
    // No folder can be made under a file.
    assert_eq!(run(entry, "sm_80"), answer);
}
