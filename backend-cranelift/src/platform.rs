//! The systems and processors that an object file can be written for.

use cranelift_codegen::isa::{self, LookupError};
use cranelift_codegen::settings::Configurable;
use tenfuse_ir::{Result, bail, ensure, error, list};
use tenfuse_runtime_cpu::Isa;

use crate::codegen::Codegen;

const X86_64: &str = "x86_64";
const AARCH64: &str = "aarch64";

/// Rust's name for each system. All have 64 bits and are little-endian, so a descriptor has the same
/// layout on each.
const TRIPLES: [&str; 8] = [
    "x86_64-unknown-linux-gnu",
    "x86_64-unknown-linux-musl",
    "x86_64-apple-darwin",
    "x86_64-pc-windows-gnu",
    "x86_64-pc-windows-msvc",
    "aarch64-unknown-linux-gnu",
    "aarch64-unknown-linux-musl",
    "aarch64-apple-darwin",
];

struct Level {
    name: &'static str,
    architecture: &'static str,
    /// The features that generated code gains over the level before.
    adds: &'static [&'static str],
    /// The instruction set of the contraction routines.
    routines: &'static str,
}

/// The first level of x86-64 lacks the rounding instructions that kernels need.
const LEVELS: [Level; 5] = [
    Level {
        name: "x86-64-v2",
        architecture: X86_64,
        adds: &["sse3", "ssse3", "sse41", "sse42", "popcnt", "cmpxchg16b"],
        routines: "portable",
    },
    Level {
        name: "x86-64-v3",
        architecture: X86_64,
        adds: &["avx", "avx2", "fma", "bmi1", "bmi2", "lzcnt"],
        routines: "avx2",
    },
    Level {
        name: "x86-64-v4",
        architecture: X86_64,
        adds: &["avx512f", "avx512dq", "avx512vl"],
        routines: "avx2",
    },
    Level { name: "armv8-a", architecture: AARCH64, adds: &[], routines: "neon" },
    Level { name: "armv8.4-a", architecture: AARCH64, adds: &[], routines: "neon-dot" },
];

/// How to compile for one system and processor.
pub struct Platform {
    pub codegen: Codegen,
    /// The name of the instruction set whose routines will run.
    pub routines: &'static str,
    /// One that this machine has, and that packs weights in the same way.
    pub packer: Isa,
}

impl Platform {
    /// `cpu` is a level or `native`. Without a triple it is this system.
    pub fn new(triple: Option<&str>, cpu: Option<&str>) -> Result<Self> {
        let here = std::env::consts::ARCH;
        let architecture = triple.map_or(Ok(here), architecture_of)?;
        let own = |name: &str| Isa::available().find(|isa| isa.name() == name);
        let cpu = cpu.unwrap_or(match triple {
            None if own("avx2").is_none() => "native",
            Some("aarch64-apple-darwin") => "armv8.4-a",
            _ if architecture == AARCH64 => "armv8-a",
            _ => "x86-64-v3",
        });
        let refusal = |why| error!(Device, "cannot compile for this CPU: {why}");
        let mut builder = match triple {
            Some(triple) => look_up(triple)?,
            None => cranelift_native::builder_with_options(false).map_err(refusal)?,
        };
        let levels = || LEVELS.iter().filter(|level| level.architecture == architecture);
        let names = || list(levels().map(|level| level.name));
        if cpu == "native" {
            ensure!(architecture == here, Input, "no {architecture} is native; choose {}", names());
            cranelift_native::infer_native_flags(&mut builder).map_err(refusal)?;
            let isa = Isa::chosen()?;
            return Ok(Self { codegen: Codegen::new(builder)?, routines: isa.name(), packer: isa });
        }
        let Some((before, level)) = levels().enumerate().find(|(_, level)| level.name == cpu)
        else {
            bail!(
                Input,
                "cannot compile for '{cpu}' on {architecture}; choose {} or native",
                names()
            );
        };
        for feature in levels().take(before + 1).flat_map(|level| level.adds) {
            builder.enable(&format!("has_{feature}")).map_err(|why| error!(Internal, "{why}"))?;
        }
        // The layout of packed weights depends only on the lanes in a vector, and the portable
        // routines have as many as NEON.
        let packer = own(level.routines).or((architecture == AARCH64).then_some(Isa::PORTABLE));
        let packer = packer.ok_or_else(|| {
            let advice = "compile on one, or for x86-64-v2";
            error!(Device, "packing weights for {cpu} needs a processor with AVX2; {advice}")
        })?;
        Ok(Self { codegen: Codegen::new(builder)?, routines: level.routines, packer })
    }
}

fn architecture_of(triple: &str) -> Result<&'static str> {
    ensure!(
        TRIPLES.contains(&triple),
        Input,
        "cannot compile for '{triple}'; choose {}",
        list(TRIPLES)
    );
    Ok(if triple.starts_with(X86_64) { X86_64 } else { AARCH64 })
}

fn look_up(triple: &str) -> Result<isa::Builder> {
    isa::lookup_by_name(triple).map_err(|why| match why {
        LookupError::SupportDisabled => error!(
            Unsupported,
            "this build of tenfuse cannot compile for {triple}; build it with the cargo feature \
             `aarch64-objects`"
        ),
        LookupError::Unsupported => error!(Internal, "cannot compile for {triple}: {why}"),
    })
}
