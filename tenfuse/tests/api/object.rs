//! Writing object files. `cargo xtask c` links and runs them.

use std::fs;

use tenfuse::{ErrorKind, ObjectOptions, write_object};

use crate::cli::tenfuse;
use crate::{ENCODER, cpu, graph};

const NEGATE: &str = "%x = input : f32[n]\n%y = neg %x\noutput %y";

#[test]
fn the_same_model_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let encoder = tenfuse::load(ENCODER).unwrap();
    let [one, two] = [1, 2].map(|threads| {
        let path = folder.path().join("2 b.o");
        let options = ObjectOptions::new().compile_options(&cpu().threads(threads));
        write_object(&encoder, &path, &options).unwrap();
        fs::read(path).unwrap()
    });
    assert!(one == two);
    let header = fs::read_to_string(folder.path().join("2 b.h")).unwrap();
    assert!(header.contains("tenfuse_object tenfuse_object_2_b;"), "{header}");
    assert!(header.contains("\"input_ids\": i64[batch, length]\n"), "{header}");
}

#[test]
fn a_refusal_names_its_cause_and_leaves_files_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("m.o"), "old").unwrap();
    fs::create_dir(folder.path().join("m.h")).unwrap();
    let plain = ObjectOptions::new;
    for (name, options, cause) in [
        ("m.o", plain(), "m.h: it is not a regular file"),
        ("m.h", plain(), "must end in .o"),
        ("tenfuse.o", plain(), "would hide tenfuse.h"),
        ("m.o", plain().name("a;b"), "ASCII letters"),
        ("m.o", plain().cpu("x86-64"), "choose x86-64-v2"),
        ("m.o", plain().triple("sparc"), "x86_64-pc-windows-msvc"),
        ("m.o", plain().triple("x86_64-apple-darwin").cpu("armv8-a"), "choose x86-64-v2"),
        ("m.o", plain().compile_options(&cpu().target("interp")), "only the cpu target"),
    ] {
        let error = write_object(&graph(NEGATE), folder.path().join(name), &options).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let unspellable = graph(&NEGATE.replace("output", r#"output "a\0b" ="#));
    let error = write_object(&unspellable, folder.path().join("n.o"), &plain()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(fs::read(folder.path().join("m.o")).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn an_object_needs_a_path_and_its_options_need_an_object() {
    assert_eq!(tenfuse(&["compile", ENCODER, "--emit", "object"]).status, 2);
    assert_eq!(tenfuse(&["compile", ENCODER, "--emit", "asm", "--cpu", "native"]).status, 2);
}
