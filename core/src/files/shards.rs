//! Tensors that are spread over several safetensors files, with an index as Hugging Face writes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path};

use tenfuse_ir::{Result, Tensor, ensure, error};

use super::io_error;

type Tensors = Result<Vec<(String, Tensor)>>;

/// The tensors that the index lists, by name. `open` gives those of the shard with a name.
pub(crate) fn read(index: &Path, open: &dyn Fn(&str) -> Tensors) -> Tensors {
    let invalid = |cause| error!(Input, "not a safetensors index with a \"weight_map\": {cause}");
    let text = fs::read_to_string(index).map_err(io_error)?;
    let json = serde_json::from_str::<serde_json::Value>(text.trim_start_matches('\u{feff}'));
    let places = json.map_err(invalid)?.get_mut("weight_map").map(serde_json::Value::take);
    let places: BTreeMap<String, String> =
        serde_json::from_value(places.unwrap_or_default()).map_err(invalid)?;
    let mut shards = BTreeMap::<&str, BTreeMap<String, Tensor>>::new();
    let tensors = places.iter().map(|(name, file)| {
        if !shards.contains_key(&**file) {
            let mut parts = Path::new(file).components();
            let inside = parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(inside, Input, "the shard '{file}' is outside the index's folder");
            shards.insert(file, open(file)?.into_iter().collect());
        }
        let tensor = shards[&**file].get(name).cloned();
        Ok((
            name.clone(),
            tensor.ok_or_else(|| error!(Input, "the shard '{file}' lacks '{name}'"))?,
        ))
    });
    tensors.collect()
}
