//! Naming inputs and outputs by their places in what the module takes and returns.

use serde::Deserialize;
use serde_json::Value;

/// A pytree's structure. A leaf has no type.
#[derive(Deserialize)]
struct Tree {
    #[serde(rename = "type")]
    kind: Option<String>,
    context: Value,
    children_spec: Vec<Tree>,
}

/// A name for each leaf: its keys and positions, with dots between. Those that would start with a
/// position start with `output`.
pub(crate) fn leaves(spec: &str) -> Option<Vec<String>> {
    let (_, tree): (u32, Tree) = serde_json::from_str(spec).ok()?;
    let mut names = Vec::new();
    tree.collect(None, &mut names);
    Some(names)
}

/// As [`leaves`], for a pair of positional and keyword arguments that have these names.
pub(crate) fn arguments(spec: &str, own: &[String]) -> Option<Vec<String>> {
    let (_, tree): (u32, Tree) = serde_json::from_str(spec).ok()?;
    let arguments = Vec::from_iter(tree.children_spec.iter().flat_map(|x| &x.children_spec));
    let mut names = Vec::new();
    arguments.iter().zip(own).for_each(|(tree, name)| tree.collect(Some(name), &mut names));
    (arguments.len() == own.len()).then_some(names)
}

impl Tree {
    fn collect(&self, path: Option<&str>, names: &mut Vec<String>) {
        if self.kind.is_none() {
            return names.push(path.unwrap_or("output").into());
        }
        // A dict has its keys as JSON within a string, and a dataclass has those first in a pair.
        let context =
            self.context.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let keys = context.as_ref().and_then(|all| all[0].as_array().or(all.as_array()));
        let keys = keys.filter(|keys| keys.len() == self.children_spec.len());
        let is_dict = self.kind.as_ref().is_some_and(|kind| kind.to_lowercase().ends_with("dict"));
        for (position, child) in self.children_spec.iter().enumerate() {
            let key = keys.map(|keys| &keys[position]);
            let number = key.filter(|_| is_dict).and_then(Value::as_i64).unwrap_or(position as i64);
            let name = match (path, key.and_then(Value::as_str)) {
                (None, Some(key)) => key.into(),
                (Some(path), Some(key)) => format!("{path}.{key}"),
                (None, None) if self.children_spec.len() == 1 => "output".into(),
                (path, None) => format!("{}.{number}", path.unwrap_or("output")),
            };
            child.collect(Some(&name), names);
        }
    }
}
