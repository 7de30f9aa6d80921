//! Low-rank adapters, and PEFT's files for them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};
use tenfuse_ir::{DType, Graph, Result, Tensor, bail, ensure, error, list};
use tenfuse_nn::layers::Init;
use tenfuse_passes::lora::{Adapter, Candidate, SUFFIXES, adapt, adapters, merge};
use tenfuse_passes::{NamePattern, no_such};

use crate::files::{self, Draft, io_error};
use crate::load::reading;

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
/// What PEFT puts before the path of each module.
const PREFIX: &str = "base_model.model.";
/// PEFT's settings under which an adapter computes something else.
const OTHER_METHODS: [&str; 4] =
    ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"];

/// The size and the strength of new adapters. The defaults are a rank of 8 and an alpha of 16.
#[derive(Clone, Debug)]
pub struct LoraOptions {
    rank: usize,
    alpha: f64,
    dropout: f64,
    seed: u64,
}

impl Default for LoraOptions {
    fn default() -> Self {
        Self { rank: 8, alpha: 16.0, dropout: 0.0, seed: 0 }
    }
}

impl LoraOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the rank of each adapter.
    #[must_use]
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// Multiplies each adapter's term by this over the rank.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Drops this share of each adapter's input in training.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Seeds the first values.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// As in PEFT, B starts as zeros, so that the model's answers start as they were.
    fn adapter(&self, layer: &Candidate) -> Result<Adapter> {
        let Self { rank, alpha, dropout, seed } = *self;
        let seed = seed.rotate_left(32) ^ u64::from(crc32fast::hash(layer.module.as_bytes()));
        let bound = (layer.inputs.max(1) as f64).sqrt().recip();
        let factors = [
            Init::Uniform(bound).tensor(&[rank, layer.inputs], seed)?,
            Tensor::from_fill(DType::F32, &[layer.outputs, rank], |_| Ok(()))?,
        ];
        Ok(Adapter { factors, scale: alpha / rank as f64, dropout })
    }
}

/// The graph with a low-rank adapter beside each matrix that a target names, quantised or not. Only the
/// adapters are then trainable.
///
/// A target is a pattern for a weight, a node or a module, such as `*.mlp.*`, or the end of a module's
/// path, such as `q_proj`. One that fits no product with a fixed matrix is an error.
pub fn lora(graph: &Graph, targets: &[impl AsRef<str>], options: &LoraOptions) -> Result<Graph> {
    let LoraOptions { rank, alpha, dropout, .. } = *options;
    ensure!(rank > 0, Input, "an adapter's rank must be at least 1");
    ensure!(alpha.is_finite(), Input, "an adapter's alpha must be finite, not {alpha}");
    ensure!((0.0..1.0).contains(&dropout), Input, "an adapter cannot drop a share of {dropout}");
    ensure!(!targets.is_empty(), Input, "name at least one layer to adapt, such as 'q_proj'");
    let (targets, options) =
        (Vec::from_iter(targets.iter().map(|x| x.as_ref().to_owned())), options.clone());
    adapted(graph, move |graph| {
        let patterns = Vec::from_iter(targets.iter().map(|target| NamePattern::new(target)));
        let (mut unused, mut modules) = (BTreeSet::from_iter(&targets), BTreeSet::new());
        let graph = adapt(graph, &mut |layer| {
            modules.insert(layer.module.to_owned());
            let fitting = targets.iter().zip(&patterns).filter(|(target, pattern)| {
                layer.module.ends_with(&format!(".{target}"))
                    || [layer.module]
                        .iter()
                        .chain(layer.names)
                        .any(|name| name == target || pattern.means(name))
            });
            let count = fitting.inspect(|(target, _)| _ = unused.remove(target)).count();
            (count > 0).then(|| options.adapter(layer)).transpose()
        })?;
        match unused.first() {
            Some(target) => {
                Err(no_such("linear layer", target, modules.iter().map(String::as_str)))
            }
            None => Ok(graph),
        }
    })
}

fn adapted(
    graph: &Graph,
    change: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'static,
) -> Result<Graph> {
    graph.require_specialized()?;
    ensure!(adapters(graph).is_empty(), Input, "the model has adapters already; merge them first");
    reading(graph, || graph.changed(Arc::new(change)))
}

fn require_adapters(graph: &Graph) -> Result<BTreeMap<&str, Adapter>> {
    let found = adapters(graph);
    ensure!(!found.is_empty(), Input, "the model has no adapters");
    Ok(found)
}

/// The graph with each adapter added into its matrix, which then costs nothing to run. A quantised
/// matrix becomes a float one, so quantise the result again.
pub fn merge_lora(graph: &Graph) -> Result<Graph> {
    require_adapters(graph)?;
    reading(graph, || graph.changed(Arc::new(merge)))
}

/// Writes a graph's adapters to a folder, in the two files that PEFT loads.
pub fn save_lora(graph: &Graph, folder: impl AsRef<Path>) -> Result<()> {
    let (folder, found) = (folder.as_ref(), require_adapters(graph)?);
    let tensors = found.iter().flat_map(|(module, adapter)| {
        SUFFIXES.iter().map(move |suffix| format!("{PREFIX}{module}{suffix}")).zip(&adapter.factors)
    });
    let tensors: Vec<(String, &Tensor)> = tensors.collect();
    // The scale was rounded to f32 in the graph.
    let settings = |adapter: &Adapter| {
        let rank = adapter.factors[0].shape()[0];
        (rank, (adapter.scale * rank as f64) as f32)
    };
    let first = found.values().next().expect("there is one");
    let (rank, alpha) = settings(first);
    let unusual = || found.iter().filter(|(_, x)| settings(x) != (rank, alpha));
    let config = json!({
        "peft_type": "LORA",
        "target_modules": Vec::from_iter(found.keys()),
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": first.dropout,
        "rank_pattern": BTreeMap::from_iter(unusual().map(|(module, x)| (module, settings(x).0))),
        "alpha_pattern": BTreeMap::from_iter(unusual().map(|(module, x)| (module, settings(x).1))),
    });
    std::fs::create_dir_all(folder).map_err(|cause| io_error(cause).at(folder.display()))?;
    let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor)));
    let tensors = reading(graph, || files::draft_tensors(&folder.join(TENSORS), &tensors))?;
    Draft::new(&folder.join(CONFIG), |file| writeln!(file, "{config:#}").map_err(io_error))?
        .commit_after(tensors)
}

/// The graph with the adapters in a folder that [`save_lora`] or PEFT wrote.
pub fn load_lora(graph: &Graph, folder: impl AsRef<Path>) -> Result<Graph> {
    let folder = folder.as_ref();
    let tensors = files::read_tensors(folder.join(TENSORS))?;
    let path = folder.join(CONFIG);
    let config = read_config(&path).map_err(|error| error.at(path.display()))?;
    let saved = saved_adapters(&config, tensors).map_err(|error| error.at(folder.display()))?;
    adapted(graph, move |graph| {
        let (mut unused, mut modules) = (BTreeSet::from_iter(saved.keys()), BTreeSet::new());
        let graph = adapt(graph, &mut |&Candidate { module, inputs, outputs, .. }| {
            modules.insert(module.to_owned());
            let Some((module, adapter)) = saved.get_key_value(module) else { return Ok(None) };
            let [first, second] = adapter.factors.each_ref().map(Tensor::shape);
            ensure!(
                [first[1], second[0]] == [inputs, outputs],
                Input,
                "the adapter of '{module}' goes from {} values to {}, and the layer from {inputs} to {outputs}",
                first[1],
                second[0]
            );
            unused.remove(module);
            Ok(Some(adapter.clone()))
        })?;
        match unused.first() {
            Some(module) => {
                Err(no_such("linear layer", module, modules.iter().map(String::as_str)))
            }
            None => Ok(graph),
        }
    })
}

fn read_config(path: &Path) -> Result<Json> {
    let text = std::fs::read_to_string(path).map_err(io_error)?;
    let config: Json = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(Input, "not valid JSON: {cause}"))?;
    let method = &config["peft_type"];
    ensure!(method == "LORA", Unsupported, "the peft_type is {method}, and only LORA is supported");
    for setting in OTHER_METHODS {
        let is_off = matches!(config[setting], Json::Null | Json::Bool(false));
        ensure!(is_off, Unsupported, "adapters with {setting} are not supported");
    }
    // These change the model's own weights as well, which the folder does not hold.
    if let Some(method) = config["init_lora_weights"].as_str()
        && ["pissa", "olora", "corda", "loftq"].iter().any(|own| method.starts_with(own))
    {
        bail!(Unsupported, "an adapter that started by {method} fits only weights that it changed");
    }
    Ok(config)
}

fn saved_adapters(
    config: &Json,
    tensors: Vec<(String, Tensor)>,
) -> Result<BTreeMap<String, Adapter>> {
    let mut tensors = BTreeMap::from_iter(tensors);
    let modules =
        tensors.keys().filter_map(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIXES[0]));
    let mut found = BTreeMap::new();
    for module in Vec::from_iter(modules.map(String::from)) {
        let factors = SUFFIXES.map(|suffix| tensors.remove(&format!("{PREFIX}{module}{suffix}")));
        let [Some(first), Some(second)] = factors else { bail!(Input, "'{module}' has no lora_B") };
        let (&[rank @ (1..), _], &[_, same]) = (first.shape(), second.shape()) else {
            bail!(Unsupported, "the adapter of '{module}' is not two matrices")
        };
        ensure!(rank == same, Input, "the adapter of '{module}' has the ranks {rank} and {same}");
        let mut alpha = &config["lora_alpha"];
        for (key, own) in config["alpha_pattern"].as_object().into_iter().flatten().rev() {
            let is_plain = key.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
            ensure!(is_plain, Unsupported, "the alpha_pattern '{key}' is a regular expression");
            alpha = if format!(".{module}").ends_with(&format!(".{key}")) { own } else { alpha };
        }
        let alpha = alpha.as_f64().ok_or_else(|| error!(Input, "the lora_alpha is {alpha}"))?;
        let divisor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
        let dropout = config["lora_dropout"].as_f64().unwrap_or(0.0);
        found.insert(module, Adapter { factors: [first, second], scale: alpha / divisor, dropout });
    }
    ensure!(
        tensors.is_empty(),
        Unsupported,
        "it holds tensors that belong to no linear layer's adapter: {}",
        list(tensors.keys().take(3))
    );
    ensure!(!found.is_empty(), Input, "it holds no adapters");
    Ok(found)
}
