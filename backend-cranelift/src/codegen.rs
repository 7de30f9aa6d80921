//! Cranelift's settings, and turning its IR into machine code.

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use tenfuse_ir::{Result, ensure, error};

use crate::walk::{MOST_LANES, NARROW};

/// A function's machine code.
pub struct Compiled {
    pub bytes: Vec<u8>,
    /// Its assembly text, if that was asked for.
    pub listing: String,
}

/// Cranelift, set up to generate code for one kind of processor.
#[derive(Clone)]
pub struct Codegen {
    pub isa: OwnedTargetIsa,
    /// Whether it fuses a multiply and an add.
    pub fma: bool,
}

impl Codegen {
    /// A function starts on a cache line, so that its speed does not depend on its neighbours.
    pub const ALIGNMENT: u64 = 64;

    /// The processor that this process runs on.
    pub fn host() -> Result<Self> {
        let builder = cranelift_native::builder();
        Self::new(builder.map_err(|why| error!(Device, "cannot compile for this CPU: {why}"))?)
    }

    /// An x86-64 processor with AVX2 and FMA, under Linux.
    pub fn x86_64_avx2() -> Result<Self> {
        let mut builder = isa::lookup_by_name("x86_64-unknown-linux-gnu")
            .map_err(|why| error!(Device, "cannot compile for x86-64: {why}"))?;
        builder.enable("haswell").map_err(|why| error!(Internal, "{why}"))?;
        builder.enable("has_avx").map_err(|why| error!(Internal, "{why}"))?;
        builder.enable("has_avx2").map_err(|why| error!(Internal, "{why}"))?;
        Self::new(builder)
    }

    /// The optional features that its code may use.
    pub fn features(&self) -> Vec<String> {
        let enabled = self.isa.isa_flags().into_iter().filter(|flag| flag.as_bool() == Some(true));
        enabled.filter_map(|flag| Some(flag.name.strip_prefix("has_")?.into())).collect()
    }

    /// The most lanes of f32 that the wide emitter may use.
    pub fn most_lanes(&self) -> usize {
        let features = self.features();
        let has = |names: [&str; 2]| names.iter().all(|name| features.iter().any(|it| it == name));
        match () {
            () if !has(["avx2", "fma"]) => NARROW,
            () if has(["avx512f", "avx512dq"]) => MOST_LANES,
            () => MOST_LANES / 2,
        }
    }

    /// The processor that a builder describes.
    pub fn new(builder: isa::Builder) -> Result<Self> {
        let mut flags = settings::builder();
        for (name, value) in [
            // The lowering shares and hoists values itself, which is all that kernels gain from.
            ("opt_level", "none"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            ("unwind_info", "false"),
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
        ] {
            flags.set(name, value).map_err(|why| error!(Internal, "{why}"))?;
        }
        let isa = builder.finish(settings::Flags::new(flags));
        let isa = isa.map_err(|why| error!(Device, "cannot compile for this CPU: {why}"))?;
        ensure!(isa.has_round(), Device, "the cpu target needs a processor with SSE4.1");
        Ok(Self { fma: isa.has_native_fma(), isa })
    }

    /// Compiles a function, and with `listing` keeps its assembly text.
    pub fn compile(&self, function: Function, listing: bool) -> Result<Compiled> {
        let mut context = Context::for_function(function);
        context.set_disasm(listing);
        context
            .compile(&*self.isa, &mut ControlPlane::default())
            .map_err(|failure| error!(Internal, "Cranelift failed: {:?}", failure.inner))?;
        let code = context.take_compiled_code().filter(|code| code.buffer.relocs().is_empty());
        let code =
            code.ok_or_else(|| error!(Internal, "generated code refers to an outside symbol"))?;
        Ok(Compiled { bytes: code.code_buffer().into(), listing: code.vcode.unwrap_or_default() })
    }
}
