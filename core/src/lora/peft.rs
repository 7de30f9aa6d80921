//! The folders in which PEFT keeps adapters.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use serde_json::{Value as Json, json};
use tenfuse_ir::{Graph, Result, Tensor, bail, ensure, error};
use tenfuse_passes::lora::{Adaptable, Adapter, SUFFIXES};
use tenfuse_passes::training::replace_weights;

use super::{adapted, no_layer, require_adapters};
use crate::files::{self, Draft, io_error};
use crate::load::reading;

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
/// What PEFT puts before the path of each module.
const PREFIX: &str = "base_model.model.";
/// PEFT's settings under which an adapter computes something else.
const OTHER_METHODS: [&str; 4] =
    ["use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"];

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
    let mut tensors = BTreeMap::from_iter(files::read_tensors(folder.join(TENSORS))?);
    let path = folder.join(CONFIG);
    let config = read_config(&path).map_err(|error| error.at(path.display()))?;
    let saved = take_adapters(&config, &mut tensors).map_err(|error| error.at(folder.display()))?;
    adapted(graph, move |graph| {
        let model = Adaptable::new(&with_whole_weights(graph, &tensors)?)?;
        for (module, Adapter { factors: [first, second], .. }) in &saved {
            let layer = model.layers.iter().find(|layer| layer.module == *module);
            let [inputs, outputs] = layer.ok_or_else(|| no_layer(&model, module))?.widths();
            let (from, to) = (first.shape()[1], second.shape()[0]);
            ensure!(
                [from, to] == [inputs, outputs],
                Input,
                "the adapter of '{module}' goes from {from} values to {to}, and the layer from \
                 {inputs} to {outputs}"
            );
        }
        model.adapt(&saved)
    })
}

/// PEFT also saves whole weights: those of its `modules_to_save`, and those of an adapted last layer.
fn with_whole_weights(graph: &Graph, tensors: &BTreeMap<String, Tensor>) -> Result<Graph> {
    let (weights, mut changed) = (graph.weight_views(), Vec::new());
    for (key, tensor) in tensors {
        let name = key.strip_prefix(PREFIX).unwrap_or(key).replace(".base_layer.", ".");
        let mut alike = weights.iter().filter(|(_, own)| own.shape() == tensor.shape());
        if let Some((name, own)) = alike.clone().find(|(own, _)| **own == name) {
            changed.push((&**name, tensor.cast(own.dtype())?));
        } else {
            // A weight that is tied goes by another name, and may be unchanged.
            let is_known =
                alike.any(|(_, own)| tensor.cast(own.dtype()).is_ok_and(|it| it == *own));
            let ty = tensor.ty();
            ensure!(
                is_known,
                Input,
                "the adapters come with '{name}', {ty}, which is no weight of the model"
            );
        }
    }
    replace_weights(graph, &changed.iter().map(|(name, tensor)| (*name, tensor)).collect())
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

fn take_adapters(
    config: &Json,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<BTreeMap<String, Adapter>> {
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
    ensure!(!found.is_empty(), Input, "it holds no adapters");
    Ok(found)
}
