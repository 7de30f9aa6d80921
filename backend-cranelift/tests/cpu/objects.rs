//! Object files for other systems. `cargo xtask c` and `cargo xtask cross` link and run them.

use std::mem::offset_of;

use cranelift_object::object::{
    Architecture, BinaryFormat, File, Object, ObjectSection, ObjectSymbol, RelocationTarget,
};
use tenfuse_backend_cranelift::{Contents, CpuTarget, Stamp};
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::program::Program;
use tenfuse_ir::{DType, Result, Tensor, UnaryOp};
use tenfuse_runtime_cpu::image::{ALIGNMENT, Descriptor};

use crate::build::Case;

const HAS_AARCH64: bool = cfg!(any(target_arch = "aarch64", feature = "aarch64-objects"));
const WEIGHTS: [u8; 4] = [3, 1, 4, 1];

/// Its code calls a routine.
fn sine() -> Kernel {
    let mut case = Case::default();
    let at = case.axis(64usize);
    let x = case.read(DType::F32, 64, at.clone());
    let y = case.unary(UnaryOp::Sin, x);
    case.write(64, at, y);
    case.kernel
}

fn object(triple: &str, cpu: &str) -> Result<Vec<u8>> {
    let contents = Contents {
        stamp: Stamp::current(""),
        program: Program { kernels: vec![sine()], ..Program::default() },
        constants: vec![(Tensor::new(&[4], WEIGHTS.to_vec())?, false)],
        defaults: Vec::new(),
    };
    let mut bytes = Vec::new();
    CpuTarget::for_object(Some(triple), Some(cpu))?.object("m", contents)?.write(&mut bytes)?;
    Ok(bytes)
}

#[test]
fn each_system_gets_its_format_with_one_symbol_that_leads_to_the_weights() {
    use Architecture::{Aarch64, X86_64};
    use BinaryFormat::{Coff, Elf, MachO};
    for (triple, architecture, format, name) in [
        ("x86_64-unknown-linux-gnu", X86_64, Elf, "m"),
        ("x86_64-unknown-linux-musl", X86_64, Elf, "m"),
        ("x86_64-apple-darwin", X86_64, MachO, "_m"),
        ("x86_64-pc-windows-gnu", X86_64, Coff, "m"),
        ("x86_64-pc-windows-msvc", X86_64, Coff, "m"),
        ("aarch64-unknown-linux-gnu", Aarch64, Elf, "m"),
        ("aarch64-unknown-linux-musl", Aarch64, Elf, "m"),
        ("aarch64-apple-darwin", Aarch64, MachO, "_m"),
    ] {
        let bytes = object(triple, if architecture == X86_64 { "x86-64-v2" } else { "armv8-a" });
        if architecture == Aarch64 && !HAS_AARCH64 {
            assert!(bytes.unwrap_err().to_string().contains("aarch64-objects"));
            continue;
        }
        let bytes = bytes.unwrap();
        let file = File::parse(&*bytes).unwrap();
        assert_eq!((file.architecture(), file.format()), (architecture, format));
        let exported: Vec<_> = file.symbols().filter(|symbol| symbol.is_global()).collect();
        assert_eq!(Vec::from_iter(exported.iter().map(|it| it.name().unwrap())), [name]);

        let section = file.section_by_index(exported[0].section_index().unwrap()).unwrap();
        let start = exported[0].address() - section.address();
        assert!(section.data().unwrap()[start as usize..].starts_with(b"tenfuse\0"), "{triple}");
        let field = start + offset_of!(Descriptor, tensors) as u64;
        let (_, pointer) = section.relocations().find(|(at, _)| *at == field).unwrap();
        let RelocationTarget::Symbol(target) = pointer.target() else { panic!("{triple}") };
        let target = file.symbol_by_index(target).unwrap().section_index().unwrap();
        let tensors = file.section_by_index(target).unwrap();
        assert_eq!(pointer.size(), 64);
        assert_eq!((tensors.data().unwrap(), tensors.align()), (&WEIGHTS[..], ALIGNMENT as u64));
    }
}

/// Unoptimised callers keep nothing in the registers that Windows has a function save, so running
/// under Wine would not show that one was lost.
#[test]
#[cfg(target_arch = "x86_64")]
fn wide_code_for_windows_saves_its_registers_and_leaves_shadow_space() {
    use tenfuse_ir::Target;
    let target = CpuTarget::for_object(Some("x86_64-pc-windows-msvc"), None);
    match target {
        Ok(target) if target.width() == 256 => {
            insta::assert_snapshot!(target.emit("asm", &[sine()]).unwrap());
        }
        Ok(_) => assert!(std::env::var_os("TENFUSE_WIDTH").is_some()),
        Err(error) => assert!(!is_x86_feature_detected!("avx2"), "{error}"),
    }
}
