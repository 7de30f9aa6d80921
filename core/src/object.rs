//! Compiling ahead of time, to an object file and its C header.

use std::io::Write;
use std::path::Path;

use tenfuse_backend_cranelift::{Contents, CpuTarget, Object, Stamp};
use tenfuse_ir::{Graph, Port, Result, ensure};
use tenfuse_passes::{Lowered, update_in_place};

use crate::files::{Draft, io_error};
use crate::load::reading;
use crate::tune::{records, tune};
use crate::{CompileOptions, compile, files, targets, weights};

/// The header of `libtenfuse_rt.a`.
const RUNTIME_HEADER: &str = "tenfuse.h";

/// How to write an object file.
#[derive(Clone, Debug, Default)]
pub struct ObjectOptions {
    compile: CompileOptions,
    name: Option<String>,
    cpu: Option<String>,
    triple: Option<String>,
}

impl ObjectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the precision and the passes. The target must be `auto` or `cpu`, which mean the same
    /// here. The threads that run the model are chosen by the program that links it.
    #[must_use]
    pub fn compile_options(self, options: &CompileOptions) -> Self {
        Self { compile: options.clone(), ..self }
    }

    /// Makes the exported symbol `tenfuse_object_{name}`. The default is the object file's stem,
    /// with `_` for each character that C does not allow.
    #[must_use]
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Chooses the least processor to run on: `x86-64-v2`, `x86-64-v3`, `x86-64-v4`, `armv8-a`,
    /// `armv8.4-a` or `native`. The default is `x86-64-v3` if this machine has it, and otherwise
    /// `native`. With a [triple](Self::triple) it is `x86-64-v3`, `armv8-a`, or for macOS `armv8.4-a`.
    #[must_use]
    pub fn cpu(self, cpu: &str) -> Self {
        Self { cpu: Some(cpu.into()), ..self }
    }

    /// Chooses the system to run on, by Rust's name for it, such as `x86_64-pc-windows-msvc`. The
    /// default is this one. AArch64 on another machine needs the cargo feature `aarch64-objects`.
    #[must_use]
    pub fn triple(self, triple: &str) -> Self {
        Self { triple: Some(triple.into()), ..self }
    }
}

/// Compiles a graph to an object file, which a C program links with `libtenfuse_rt.a`, and writes
/// its header beside it, with the extension `.h`. If it fails, existing files are untouched.
pub fn write_object(graph: &Graph, path: impl AsRef<Path>, options: &ObjectOptions) -> Result<()> {
    let path = path.as_ref();
    let shown = path.display();
    let is_object = matches!(files::extension(path).as_str(), "o" | "obj");
    ensure!(is_object, Input, "{shown}: an object's name must end in .o or .obj");
    let header_path = path.with_extension("h");
    let hides = header_path.ends_with(RUNTIME_HEADER);
    ensure!(!hides, Input, "{shown}: its header would hide {RUNTIME_HEADER}; choose another name");
    let symbol = symbol(path, options.name.as_deref())?;
    ensure!(targets::writes_objects(&options.compile), Input, "only the cpu target writes objects");
    graph.require_specialized()?;
    let (inputs, outputs) = (graph.input_ports(), graph.output_ports());
    for Port { name, .. } in inputs.iter().chain(&outputs) {
        ensure!(!name.contains('\0'), Unsupported, "C cannot spell the name {name:?}");
    }

    let object = reading(graph, || {
        let object = build(graph, &symbol, options)?;
        Draft::new(path, |file| object.write(file))
    })?;
    let text = header(&symbol, &inputs, &outputs);
    Draft::new(&header_path, |file| file.write_all(text.as_bytes()).map_err(io_error))?
        .commit_after(object)
}

fn build(graph: &Graph, symbol: &str, options: &ObjectOptions) -> Result<Object> {
    let target = CpuTarget::for_object(options.triple.as_deref(), options.cpu.as_deref())?;
    let mut pipeline = options.compile.pipeline(graph)?;
    let Lowered { mut program, constants, .. } =
        compile::lower_for(&mut pipeline, graph, &target, &options.compile)?;
    update_in_place(&mut program, &options.compile.updates);
    program.verify()?;
    let defaults = graph.inputs().iter().map(|input| input.default.clone()).collect();
    let pool = compile::thread_pool(&options.compile)?;
    let packed: Vec<_> = constants.iter().map(|constant| constant.packing.is_some()).collect();
    let constants = pool.install(|| weights::prepare(constants, &target))?;
    // An object may be for any machine, so it gets this one's winners only if tuning is asked for.
    if options.compile.tune.is_some() {
        let mut options = options.compile.for_graph(graph);
        let here = target.for_timing(targets::threads(&options)?)?;
        tune(&program, &constants, &here, &mut options)?;
        if let Some(tuned) = records::applied(&options.records, &program.kernels, &here) {
            program.kernels = tuned;
        }
    }
    let constants = constants.into_iter().zip(packed).collect();
    let stamp = Stamp::current(tenfuse_runtime::FINGERPRINT);
    pool.install(|| target.object(symbol, Contents { stamp, program, constants, defaults }))
}

fn symbol(path: &Path, name: Option<&str>) -> Result<String> {
    let is_foreign = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let stem = path.file_stem().unwrap_or_default().to_string_lossy().replace(is_foreign, "_");
    let name = name.unwrap_or(&stem);
    let is_valid = !name.is_empty() && !name.contains(is_foreign);
    ensure!(is_valid, Input, "the name {name:?} must be made of ASCII letters, digits and '_'");
    Ok(format!("tenfuse_object_{name}"))
}

fn header(symbol: &str, inputs: &[Port], outputs: &[Port]) -> String {
    // A model's names appear only in line comments, with no line breaks. A line ends with a bracket,
    // so no backslash or trigraph in a name can continue it.
    let describe = |port: &Port| {
        let optional = if port.optional { " (optional)" } else { "" };
        let ty = port.ty.to_string();
        format!("//   \"{}\": {}{optional}\n", port.name.escape_default(), ty.escape_default())
    };
    let [inputs, outputs] =
        [inputs, outputs].map(|all| all.iter().map(describe).collect::<String>());
    let version = env!("CARGO_PKG_VERSION");
    format!(
        "// Written by tenfuse {version}. Link its object with the same version's libtenfuse_rt.a.\n\
         //\n// Inputs:\n{inputs}// Outputs:\n{outputs}\n\
         #ifndef TENFUSE_HAS_{symbol}\n#define TENFUSE_HAS_{symbol}\n\n\
         #include \"{RUNTIME_HEADER}\"\n\n\
         #ifdef __cplusplus\nextern \"C\" {{\n#endif\n\n\
         // Pass its address to tenfuse_model_create.\n\
         extern const tenfuse_object {symbol};\n\n\
         #ifdef __cplusplus\n}}\n#endif\n\n#endif\n"
    )
}
