//! Cranelift's settings, and turning its IR into machine code.

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context};
use tenfuse_ir::{Result, ensure, error};

/// A processor to compile for.
#[derive(Clone)]
pub struct Machine {
    pub isa: OwnedTargetIsa,
    /// Whether it fuses a multiply and an add.
    pub fma: bool,
}

impl Machine {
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

    fn new(builder: isa::Builder) -> Result<Self> {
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
    pub fn compile(&self, function: Function, listing: bool) -> Result<CompiledCode> {
        let mut context = Context::for_function(function);
        context.set_disasm(listing);
        context
            .compile(&*self.isa, &mut ControlPlane::default())
            .map_err(|failure| error!(Internal, "Cranelift failed: {:?}", failure.inner))?;
        let code = context.take_compiled_code().filter(|code| code.buffer.relocs().is_empty());
        code.ok_or_else(|| error!(Internal, "generated code refers to an outside symbol"))
    }
}
