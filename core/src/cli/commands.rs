//! What each command does.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{
    CompileOptions, GradOptions, Graph, GroupBy, HardwareCounters, LoadOptions, Module,
    ObjectOptions, ProfileOptions, QuantizeOptions, Scheme, TrainOptions, Trainer, files, optim,
};
use anyhow::{Context, Result, bail, ensure};
use clap::CommandFactory;

use super::args::{Call, Cli, Command, Format, Method, Model, Object, Source};
use super::inputs::{self, Inputs};
use super::inspect::inspect;
use super::{note, printable};

const WARM_UP: Duration = Duration::from_millis(40);

pub fn execute(command: Command, out: &mut dyn Write) -> Result<()> {
    match command {
        Command::Run { call, output } => run(&call, output.as_deref(), out),
        Command::Bench { call, seconds, json } => bench(&call, seconds, json, out),
        Command::Profile { call, format, group_by, counters } => {
            profile(&call, format, group_by, counters, out)
        }
        Command::Check { call } => match call.model.quantize {
            Some(scheme) => check_quantized(&call, scheme, out),
            None => check(&call, out),
        },
        Command::Inspect { call } => inspect(&open_model(&call.model)?, &call, out),
        Command::Compile { model, emit: Some(emit), output, object, dim } if emit == "object" => {
            let path = output.expect("the grammar requires it");
            write_object(&model, &model.options_at(&dim), &path, &object)
        }
        Command::Compile { object, .. }
            if [&object.name, &object.cpu, &object.triple, &object.train]
                .iter()
                .any(|it| it.is_some()) =>
        {
            let kind = clap::error::ErrorKind::ArgumentConflict;
            Cli::command()
                .error(kind, "--name, --cpu, --triple and --train need --emit object")
                .exit()
        }
        Command::Compile { model, emit: None, output, dim, .. } => {
            save(&model, &model.options_at(&dim), &output.expect("the grammar requires it"))
        }
        Command::Compile { model, emit: Some(emit), output, dim, .. } => {
            print_stage(&model, &model.options_at(&dim), &emit, output.as_deref(), out)
        }
        Command::Grad { model, of, wrt, cotangent, output } => {
            let options = cotangent.iter().fold(GradOptions::new(), |all, x| all.cotangent(x));
            ensure_other(&model.path, &output)?;
            save_graph(&crate::grad_with(&open(&model)?, &of, &wrt, &options)?, &output)
        }
        #[cfg(feature = "generate")]
        Command::Generate(request) => super::generate::generate(&request, out),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tenfuse", &mut script);
            Ok(out.write_all(&script)?)
        }
        Command::Targets => crate::targets().iter().try_for_each(|target| {
            let state = if target.available { "available" } else { "unavailable" };
            Ok(writeln!(out, "{:8}{state:13}{}", target.name, target.detail)?)
        }),
    }
}

fn open(Source { path, revision }: &Source) -> Result<Graph> {
    let options = revision.iter().fold(LoadOptions::new(), |options, name| options.revision(name));
    Ok(crate::load_with(path, &LoadOptions { shows_progress: true, ..options })?)
}

/// Opens a model, and quantises it if that is asked for.
fn open_model(model: &Model) -> Result<Graph> {
    let graph = open(&model.source)?;
    let Some(scheme) = model.quantize else { return Ok(graph) };
    let quantized = crate::quantize_with(&graph, scheme, &quantize_options(&graph, model)?);
    quantized.with_context(|| format!("quantising {}", model.source.path.display()))
}

fn quantize_options(graph: &Graph, model: &Model) -> Result<QuantizeOptions> {
    let options = QuantizeOptions::new().full_range(model.full_range).progress(true);
    let options = model.threads.into_iter().fold(options, QuantizeOptions::threads);
    let options = model.block_size.into_iter().fold(options, QuantizeOptions::block_size);
    let options = model.keep.iter().fold(options, |options, pattern| options.keep(pattern));
    if model.calibration.is_empty() {
        return Ok(options);
    }
    let samples = model.calibration.iter().map(|path| inputs::sample(graph, path));
    Ok(options.calibration(samples.collect::<Result<Vec<_>>>()?))
}

fn compile(graph: &Graph, model: &Model, options: &CompileOptions) -> Result<Module> {
    let module = crate::compile(graph, options);
    let module = module.with_context(|| format!("compiling {}", model.source.path.display()))?;
    for (name, time) in module.compile_times().filter(|_| model.time_passes) {
        note(format_args!("{:9.2} ms  {name}", milliseconds(time)));
    }
    Ok(module)
}

fn prepare(call: &Call) -> Result<(Module, Inputs)> {
    let graph = open_model(&call.model)?;
    let inputs = inputs::gather(&graph, call)?;
    Ok((compile(&graph, &call.model, &call.options(&graph, &inputs))?, inputs))
}

fn run(call: &Call, output: Option<&Path>, out: &mut dyn Write) -> Result<()> {
    let (module, inputs) = prepare(call)?;
    let outputs = module.run_with(&inputs, &call.limits())?;
    if let Some(path) = output {
        files::write_tensors(path, outputs.iter())?;
    }
    outputs
        .iter()
        .try_for_each(|(name, tensor)| Ok(writeln!(out, "{}: {tensor:?}", printable(name))?))
}

fn profile(
    call: &Call,
    format: Format,
    group_by: Option<GroupBy>,
    counters: bool,
    out: &mut dyn Write,
) -> Result<()> {
    let (module, inputs) = prepare(call)?;
    let options = || ProfileOptions::new().run_options(&call.limits());
    // Caches and clock speeds take more than one short run to settle.
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        module.run_with(&inputs, &call.limits())?;
    }
    let profile = match counters.then(HardwareCounters::new) {
        Some(Ok(mut hardware)) => module.profile_with(&inputs, options().collector(&mut hardware)),
        unavailable => {
            unavailable.and_then(Result::err).into_iter().for_each(note);
            module.profile_with(&inputs, options())
        }
    }?;
    let profile = group_by.map(|by| profile.group_by(by)).unwrap_or(profile);
    let text = match format {
        Format::Table => profile.to_string(),
        Format::Csv => profile.to_csv(),
        Format::Json => profile.to_json() + "\n",
        Format::Trace => profile.to_trace() + "\n",
    };
    Ok(out.write_all(text.as_bytes())?)
}

fn check(call: &Call, out: &mut dyn Write) -> Result<()> {
    let graph = open_model(&call.model)?;
    let inputs = inputs::gather(&graph, call)?;
    let comparison = crate::check(&graph, &inputs, &call.options(&graph, &inputs))?;
    for (name, error) in &comparison.errors {
        writeln!(out, "{}: relative error {error:.1e}", printable(name))?;
    }
    if let Some(culprit) = &comparison.non_finite {
        writeln!(out, "{culprit}")?;
    }
    if let Some(divergence) = comparison.divergence {
        bail!("{divergence}; try -O 0, then --disable-pass, to find the cause");
    }
    Ok(writeln!(out, "every output is within {:.0e} of the interpreter's", comparison.tolerance)?)
}

fn check_quantized(call: &Call, scheme: Scheme, out: &mut dyn Write) -> Result<()> {
    let graph = open(&call.model.source)?;
    let quantizing = quantize_options(&graph, &call.model)?.run_options(&call.limits());
    let inputs = inputs::gather(&graph, call)?;
    let options = call.options(&graph, &inputs);
    Ok(write!(out, "{}", crate::check_quantized(&graph, scheme, &quantizing, &inputs, &options)?)?)
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn bench(call: &Call, seconds: f64, json: bool, out: &mut dyn Write) -> Result<()> {
    let opening = Instant::now();
    let graph = open_model(&call.model)?;
    let opened = opening.elapsed();
    let inputs = inputs::gather(&graph, call)?;
    let compiling = Instant::now();
    let module = compile(&graph, &call.model, &call.options(&graph, &inputs))?;
    drop(graph);
    module.run_with(&inputs, &call.limits())?;
    let first_result = milliseconds(opened + compiling.elapsed());

    // One more untimed run, since the first found nothing in the caches.
    module.run_with(&inputs, &call.limits())?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed().as_secs_f64() < seconds {
        let before = Instant::now();
        module.run_with(&inputs, &call.limits())?;
        times.push(milliseconds(before.elapsed()));
    }
    times.sort_by(f64::total_cmp);
    let (runs, fastest, peak) = (times.len(), times[0], peak_rss_mib());
    let median = f64::midpoint(times[(runs - 1) / 2], times[runs / 2]);
    if json {
        let figures = serde_json::json!({
            "median_ms": median,
            "min_ms": fastest,
            "runs": runs,
            "first_result_ms": first_result,
            "peak_rss_mib": peak,
            "device": module.device(),
            "kernels": module.kernel_count(),
        });
        return Ok(writeln!(out, "{figures}")?);
    }
    writeln!(out, "median        {median:.3} ms over {runs} runs on {}", module.device())?;
    writeln!(out, "fastest       {fastest:.3} ms")?;
    writeln!(out, "first result  {first_result:.1} ms, with {} kernels", module.kernel_count())?;
    peak.map_or(Ok(()), |peak| Ok(writeln!(out, "peak memory   {peak:.0} MiB")?))
}

/// The most memory that has been resident, where the system tells.
fn peak_rss_mib() -> Option<f64> {
    tenfuse_host::peak_resident_bytes().map(|bytes| bytes as f64 / f64::from(1 << 20))
}

fn save(model: &Model, options: &CompileOptions, path: &Path) -> Result<()> {
    match files::extension(path).as_str() {
        "tfx" => {}
        "onnx" => return export(model, options, path),
        _ => bail!("{}: a model's name must end in .tfx or .onnx", path.display()),
    }
    let graph = open_model(model)?;
    // Kernels for a GPU are compiled as they are saved, and the GPU need not be here.
    if crate::targets::select_for_saving(options)?.is_some() {
        return Ok(crate::save_with(&graph, path, options)?);
    }
    Ok(compile(&graph, model, options)?.save(path)?)
}

fn export(model: &Model, options: &CompileOptions, path: &Path) -> Result<()> {
    ensure_other(&model.source.path, path)?;
    let is_mixed = options.numerics.precision.is_some_and(|dtype| dtype.is_half());
    ensure!(!is_mixed, "ONNX cannot record --precision; leave it out, or write a .tfx file");
    ensure!(
        options.tune.is_none(),
        "ONNX cannot record --tune; leave it out, or write a .tfx file"
    );
    save_graph(&open_model(model)?, path)
}

fn save_graph(graph: &Graph, path: &Path) -> Result<()> {
    crate::save(graph, path)?;
    if let Some(warning) = crate::save_warning(graph, path) {
        note(format_args!("warning: {}", printable(&warning)));
    }
    Ok(())
}

fn print_stage(
    model: &Model,
    options: &CompileOptions,
    stage: &str,
    path: Option<&Path>,
    out: &mut dyn Write,
) -> Result<()> {
    let mut graph = open_model(model)?;
    let Some(path) = path else {
        return Ok(out.write_all(crate::emit(&graph, stage, options)?.as_bytes())?);
    };
    ensure_other(&model.source.path, path)?;
    let text = crate::emit(&graph, stage, options)?;
    match stage {
        "graph" => {}
        "optimized" => graph = options.pipeline(&graph)?.simplify(&graph)?,
        _ => return Ok(files::write_bytes(path, text.as_bytes())?),
    }
    Ok(crate::save::save_text(&graph, path)?)
}

fn write_object(
    model: &Model,
    compile: &CompileOptions,
    path: &Path,
    object: &Object,
) -> Result<()> {
    let options = ObjectOptions::new().compile_options(compile);
    let options = object.name.iter().fold(options, |options, name| options.name(name));
    let options = object.cpu.iter().fold(options, |options, cpu| options.cpu(cpu));
    let options = object.triple.iter().fold(options, |options, triple| options.triple(triple));
    let graph = open_model(model)?;
    let Some(loss) = &object.train else { return Ok(crate::write_object(&graph, path, &options)?) };
    let optimizer: optim::Optimizer = match object.optimizer {
        Method::Sgd => optim::Sgd::new(object.learning_rate).into(),
        Method::Adam => optim::Adam::new(object.learning_rate).into(),
        Method::Adamw => optim::Adam::adamw(object.learning_rate).into(),
    };
    let training = TrainOptions::new().compile_options(compile);
    let training = object.parameters.iter().fold(training, |all, names| all.parameters(names));
    let half = model.precision.filter(|dtype| dtype.is_half());
    let training = half.into_iter().fold(training, TrainOptions::precision);
    Ok(Trainer::new(&graph, loss, optimizer, &training)?.write_object(path, &options)?)
}

fn ensure_other(model: &Path, output: &Path) -> Result<()> {
    let is_model = output.canonicalize().is_ok_and(|path| model.canonicalize().ok() == Some(path));
    ensure!(!is_model, "{} is the model itself; choose another output", output.display());
    Ok(())
}
