//! Kernels that are saved with a model.

use std::path::Path;
use std::process::Command;

use crate::command::{SCALE, output, tenfuse};

/// A command on a host with this GPU, and no NVRTC unless it `compiles`.
fn on(gpu: &str, compiles: bool, folder: &Path, arguments: &[&str]) -> Command {
    let mut command = tenfuse(arguments);
    command.current_dir(folder).env("CUDA_SIM_ARCH", gpu).env("TENFUSE_CACHE", "off");
    if !compiles {
        command.env("TENFUSE_NVRTC", folder);
    }
    command
}

#[test]
fn saved_kernels_need_no_nvrtc_and_are_compiled_again_if_they_do_not_fit() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let model = "tfir 1\n%x = input : f32[n]\n%e = abs %x\n%y = mul %e, 2\noutput %y";
    std::fs::write(folder.join("m.tfir"), model).unwrap();
    let save = ["compile", "m.tfir", "--target", "cuda", "--arch", "sm_80", "-o", "m.tfx"];
    output(on("sm_80", true, folder, &save).env_remove("LD_LIBRARY_PATH"));
    // Saving it again keeps the kernels.
    output(&mut on("sm_80", false, folder, &["compile", "m.tfx", "-o", "m.tfx"]));
    let expected = output(&mut on("sm_80", true, folder, &["run", "m.tfir", "--target", "cpu"]));

    // Level 0 has other kernels, which is how a change to the compiler looks.
    for (gpu, level, fits) in
        [("sm_80", "3", true), ("sm_86", "3", true), ("sm_90", "3", false), ("sm_80", "0", false)]
    {
        let run = ["run", "m.tfx", "-O", level, "--target", "cuda"];
        assert_eq!(output(&mut on(gpu, !fits, folder, &run)), expected);
        let bench = ["bench", "m.tfx", "-O", level, "--seconds", "0"];
        let device = if fits { "on cuda:0" } else { "on cpu" };
        assert!(output(&mut on(gpu, false, folder, &bench)).contains(device), "{gpu} at {level}");
        if !fits {
            let refused = on(gpu, false, folder, &run).output().unwrap();
            assert!(String::from_utf8_lossy(&refused.stderr).contains("no usable CUDA compiler"));
        }
    }
}

#[test]
fn a_module_on_a_gpu_saves_its_kernels() {
    let folder = tempfile::tempdir().unwrap();
    let options = tenfuse::CompileOptions::new();
    let module = tenfuse::compile(&tenfuse::load(SCALE).unwrap(), &options).unwrap();
    module.save(folder.path().join("m.tfx")).unwrap();
    let gpu = std::env::var("CUDA_SIM_ARCH").unwrap_or("sm_80".into());
    let run = ["run", "m.tfx", "--target", "cuda"];
    assert_eq!(
        output(&mut on(&gpu, false, folder.path(), &run)),
        output(&mut tenfuse(&["run", SCALE]))
    );
}
