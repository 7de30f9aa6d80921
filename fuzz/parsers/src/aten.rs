//! Graphs of ATen operators, from the short lines of `aten.txt`.
//!
//! A line is a whole graph in JSON, or one node: `cat tensors=(f32[2];f32[3]) dim=0 -> f32[5]`.
//! A value is a tensor's type, a list in brackets, or JSON.

use serde_json::{Map, Value, json};

const LINES: &str = include_str!("../aten.txt");

/// The number of each element type in PyTorch's schema.
const TYPES: [(&str, u8); 7] =
    [("u8", 1), ("i32", 4), ("i64", 5), ("f32", 7), ("f64", 8), ("c64", 10), ("bool", 12)];

/// The graph of each line. The importer accepts all of them.
pub fn graphs() -> impl Iterator<Item = String> {
    LINES.lines().map(|line| if line.starts_with('{') { line.into() } else { graph(line, None) })
}

/// The graphs of one node again, with a symbol for the first size. Some then contradict themselves.
pub fn symbolic_graphs() -> impl Iterator<Item = String> {
    let nodes = LINES.lines().filter(|line| !line.starts_with('{'));
    nodes.filter_map(|line| {
        Some(graph(line, Some(line.split(['[', ',', ']']).nth(1)?.parse().ok()?)))
    })
}

/// The operator of each line of one node.
pub fn operators() -> impl Iterator<Item = &'static str> {
    LINES.lines().filter(|line| !line.starts_with('{')).filter_map(|line| line.split(' ').next())
}

fn graph(line: &str, symbolic: Option<i64>) -> String {
    let (call, results) = line.split_once(" ->").expect("a node has results");
    let (mut words, mut tensors) = (call.split(' '), Tensors { symbolic, types: Map::new() });
    let target = format!("torch.ops.aten.{}", words.next().unwrap_or_default());
    let arguments = Vec::from_iter(words.map(|word| {
        let (name, value) = word.split_once('=').expect("an argument has a name");
        json!({"name": name, "arg": tensors.argument(value)})
    }));
    let inputs = Vec::from_iter(tensors.types.keys().map(|name| tensor(name)));
    let results = Vec::from_iter(results.split_whitespace().map(|x| tensors.argument(x)));
    let outputs = Vec::from_iter(results.iter().filter(|x| x.get("as_none").is_none()));
    let node = json!({"target": target, "inputs": arguments, "outputs": results});
    json!({"inputs": inputs, "nodes": [node], "outputs": outputs, "tensor_values": tensors.types})
        .to_string()
}

fn tensor(name: &str) -> Value {
    json!({"as_tensor": {"name": name}})
}

struct Tensors {
    /// The size that is written as a symbol.
    symbolic: Option<i64>,
    types: Map<String, Value>,
}

impl Tensors {
    fn argument(&mut self, text: &str) -> Value {
        if let Some(list) = text.strip_prefix('(') {
            let items = list.split([';', ')']).filter(|item| !item.is_empty());
            return json!({"as_sym_ints": Vec::from_iter(items.map(|item| self.argument(item)))});
        }
        if let Some((dtype, sizes)) = text.split_once('[') {
            return self
                .declare(dtype, &Vec::from_iter(sizes.split([',', ']']).flat_map(str::parse)));
        }
        match serde_json::from_str(text).expect("a value is JSON") {
            Value::Null => json!({"as_none": true}),
            value @ Value::Bool(_) => json!({"as_bool": value}),
            value @ Value::String(_) => json!({"as_string": value}),
            value if value.is_i64() => json!({"as_int": value}),
            value => json!({"as_float": value}),
        }
    }

    fn declare(&mut self, dtype: &str, shape: &[i64]) -> Value {
        let dtype = TYPES.iter().find(|(name, _)| *name == dtype).expect("the type is listed").1;
        let sizes = Vec::from_iter(shape.chunks(1).map(|size| self.product(size)));
        let strides = Vec::from_iter((1..=shape.len()).map(|next| self.product(&shape[next..])));
        // A name that ended in a digit would be mutated as a number.
        let name = format!("{}t", self.types.len());
        let ty = json!({
            "dtype": dtype, "sizes": sizes, "strides": strides, "storage_offset": {"as_int": 0}, "layout": 7
        });
        self.types.insert(name.clone(), ty);
        tensor(&name)
    }

    fn product(&self, sizes: &[i64]) -> Value {
        if !self.symbolic.is_some_and(|size| sizes.contains(&size)) {
            return json!({"as_int": sizes.iter().product::<i64>()});
        }
        let factors = Vec::from_iter(sizes.iter().map(|&size| match Some(size) == self.symbolic {
            true => "Symbol('n', positive=True, integer=True)".into(),
            false => format!("Integer({size})"),
        }));
        let text = if let [only] = &factors[..] {
            only.clone()
        } else {
            format!("Mul({})", factors.join(", "))
        };
        json!({"as_expr": {"expr_str": text}})
    }
}
