//! Changes that keep a file well formed, which changing its bytes seldom does.

use prost::Message;
use tenfuse_onnx::proto::{Attribute, Dimension, Graph, Model, Node, Tensor, ValueInfo};

/// Small generator of choices (xorshift).
struct Dice(u64);

impl Dice {
    fn new(seed: u32) -> Self {
        Self((u64::from(seed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn below(&mut self, count: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) as usize % count.max(1)
    }

    fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<T> = items.into_iter().collect();
        let position = self.below(items.len());
        items.into_iter().nth(position)
    }

    /// Small, or beside a power of two.
    fn integer(&mut self) -> i64 {
        let near = self.below(3) as i64 - 1;
        match self.below(8) {
            0..4 => self.below(9) as i64 - 2,
            4 => [i64::MIN, i64::MAX, 1 << 31, 1 << 32][self.below(4)].saturating_add(near),
            5 => -(1 << self.below(63)),
            _ => (1 << self.below(63)) + near,
        }
    }

    fn float(&mut self) -> f32 {
        let odd = [f32::NAN, f32::INFINITY, f32::MIN, f32::MAX, 1e-30, 0.5, 0.7];
        odd.get(self.below(2 * odd.len())).copied().unwrap_or_else(|| self.integer() as f32)
    }

    /// Replaces, adds, repeats or removes entries.
    fn edit<T: Clone>(&mut self, list: &mut Vec<T>, new: T) {
        let at = self.below(list.len());
        match self.below(12) {
            _ if list.is_empty() => list.push(new),
            0 => list.insert(at, new),
            1 => list.push(new),
            2 => drop(list.remove(at)),
            3 => list.fill(new),
            4 => *list = [&list[..], list].concat(),
            _ => list[at] = new,
        }
    }
}

/// A model with one of its numbers, types, shapes or connections changed.
pub fn model(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut model, mut dice) = (Model::decode(bytes).ok()?, Dice::new(seed));
    let dice = &mut dice;
    match dice.below(24) {
        0 => dice.pick(&mut model.opset_import)?.version = dice.below(30) as i64,
        1 if !model.functions.is_empty() => {
            let function = dice.pick(&mut model.functions)?;
            node(dice.pick(&mut function.node)?, &function.input, dice)?;
        }
        _ => graph(model.graph.as_mut()?, dice)?,
    }
    Some(model.encode_to_vec())
}

/// A model in which one of the second's inputs is a result of the first.
pub fn chain(first: &[u8], second: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut model, mut dice) = (Model::decode(first).ok()?, Dice::new(seed));
    let (graph, mut next) = (model.graph.as_mut()?, Model::decode(second).ok()?.graph?);
    let (from, to) = (dice.pick(&graph.output)?, dice.pick(&next.node.first()?.input)?.clone());
    let rename = |name: &mut String| match name.as_str() {
        "" => {}
        _ if *name == to => name.clone_from(&from.name),
        _ => name.push(char::from(b'a' + (seed % 26) as u8)),
    };
    next.input.retain(|input| input.name != to);
    next.initializer.retain(|tensor| tensor.name != to);
    next.input.iter_mut().chain(&mut next.output).for_each(|value| rename(&mut value.name));
    next.initializer.iter_mut().for_each(|tensor| rename(&mut tensor.name));
    next.node.iter_mut().flat_map(|x| x.input.iter_mut().chain(&mut x.output)).for_each(rename);
    graph.input.extend(next.input);
    graph.initializer.extend(next.initializer);
    graph.node.extend(next.node);
    graph.output = next.output;
    Some(model.encode_to_vec())
}

fn graph(graph: &mut Graph, dice: &mut Dice) -> Option<()> {
    match dice.below(10) {
        0 | 1 => shape(dice.pick(&mut graph.input)?, dice),
        2..5 if !graph.initializer.is_empty() => tensor(dice.pick(&mut graph.initializer)?, dice),
        5 => {
            // Sizes that must agree change together.
            let mut all: Vec<_> = graph.input.iter_mut().filter_map(dimensions).flatten().collect();
            let (old, new) = ((**dice.pick(&all)?).clone(), dimension(dice));
            all.retain(|size| **size == old);
            all.into_iter().for_each(|size| size.clone_from(&new));
            Some(())
        }
        _ => {
            let given = graph.input.iter().map(|input| &input.name);
            let given = given.chain(graph.initializer.iter().map(|tensor| &tensor.name));
            let names = given.chain(graph.node.iter().flat_map(|node| &node.output));
            let names: Vec<String> = names.cloned().chain([String::new()]).collect();
            node(dice.pick(&mut graph.node)?, &names, dice)
        }
    }
}

fn dimensions(value: &mut ValueInfo) -> Option<&mut Vec<Dimension>> {
    Some(&mut value.ty.as_mut()?.tensor_type.as_mut()?.shape.as_mut()?.dim)
}

fn dimension(dice: &mut Dice) -> Dimension {
    match ["n", "m", "n + m", "n*m", ""].get(dice.below(15)) {
        Some(&name) => Dimension { dim_value: None, dim_param: name.into() },
        None => Dimension { dim_value: Some(dice.integer()), dim_param: String::new() },
    }
}

fn shape(value: &mut ValueInfo, dice: &mut Dice) -> Option<()> {
    let new = dimension(dice);
    match dice.below(8) {
        0 => value.ty.as_mut()?.tensor_type.as_mut()?.elem_type = dice.below(18) as i32,
        _ => dice.edit(dimensions(value)?, new),
    }
    Some(())
}

fn tensor(tensor: &mut Tensor, dice: &mut Dice) -> Option<()> {
    let element = match tensor.data_type {
        1 => dice.float().to_le_bytes().to_vec(),
        6 => (dice.integer() as i32).to_le_bytes().to_vec(),
        7 => dice.integer().to_le_bytes().to_vec(),
        _ => return None,
    };
    let mut elements: Vec<&[u8]> = tensor.raw_data.chunks(element.len()).collect();
    let before = elements.len();
    dice.edit(&mut elements, &element);
    if elements.len() != before {
        tensor.dims = vec![elements.len() as i64];
    }
    tensor.raw_data = elements.concat().into();
    Some(())
}

fn node(node: &mut Node, names: &[String], dice: &mut Dice) -> Option<()> {
    let (name, integer, float) = (dice.pick(names)?.clone(), dice.integer(), dice.float());
    match dice.below(if node.attribute.is_empty() { 3 } else { 12 }) {
        0 | 1 => dice.edit(&mut node.input, name),
        2 => dice.edit(&mut node.output, format!("y{integer}")),
        3 => drop(node.attribute.remove(dice.below(node.attribute.len()))),
        _ => {
            let attribute = dice.pick(&mut node.attribute)?;
            match attribute.kind {
                Attribute::INT => attribute.i = integer,
                Attribute::INTS => dice.edit(&mut attribute.ints, integer),
                Attribute::FLOAT => attribute.f = float,
                Attribute::FLOATS => dice.edit(&mut attribute.floats, float),
                Attribute::TENSOR => tensor(attribute.t.as_mut()?, dice)?,
                Attribute::GRAPH => graph(attribute.g.as_mut()?, dice)?,
                _ => return None,
            }
        }
    }
    Some(())
}

/// Text in which a number has become another, or a size, once or everywhere. Half the time the
/// types that would then contradict it are left out.
pub fn text(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut dice = Dice::new(seed);
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.%".contains(byte);
    let mut words: Vec<&[u8]> = bytes.chunk_by(|a, b| is_word(a) == is_word(b)).collect();
    let is_size = |word: &[u8]| word.iter().all(u8::is_ascii_digit) || matches!(word, b"n" | b"m");
    // The first few words are the version.
    let at = dice.pick((3..words.len()).filter(|&at| is_size(words[at])))?;
    let depth = dice.below(4);
    let (old, new) = (words[at], size(&mut dice, depth));
    words[at] = new.as_bytes();
    if dice.below(2) == 0 {
        words[3..].iter_mut().filter(|word| **word == old).for_each(|word| *word = new.as_bytes());
    }
    let changed = words.concat();
    let Some(text) = str::from_utf8(&changed).ok().filter(|_| dice.below(2) == 0) else {
        return Some(changed);
    };
    let typed = ["= input", "= weight", "= constant", "= call", "= if", "= loop"];
    let lines = text.lines().map(|line| match line.rsplit_once(" : ") {
        Some((untyped, _)) if !typed.iter().any(|op| line.contains(op)) => untyped,
        _ => line,
    });
    Some(lines.collect::<Vec<_>>().join("\n").into())
}

fn size(dice: &mut Dice, depth: usize) -> String {
    if depth == 0 {
        return ["n", "m"].get(dice.below(5)).map_or(dice.integer().to_string(), |&x| x.into());
    }
    let other = dice.below(depth);
    let (a, b) = (size(dice, depth - 1), size(dice, other));
    match ["div", "mod", "min", "max", "broadcast", "+", "-", "*"][dice.below(8)] {
        sign if sign.len() == 1 => format!("({a} {sign} {b})"),
        function => format!("{function}({a}, {b})"),
    }
}

/// Changes a list, an operator or a number in JSON, or makes one word another that follows the same punctuation.
pub fn json(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut dice = Dice::new(seed);
    if dice.below(3) == 0
        && let Ok(mut json) = serde_json::from_slice(bytes)
    {
        let path = dice.pick(lists(&json, ""))?;
        let list = json.pointer_mut(&path)?.as_array_mut()?;
        match dice.below(8) {
            0 => list.clear(),
            1..4 => drop(list.pop()),
            _ => {
                let new = dice.pick(&*list)?.clone();
                dice.edit(list, new);
            }
        }
        return Some(json.to_string().into());
    }
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    let mut words: Vec<&[u8]> = bytes.chunk_by(|a, b| is_word(a) == is_word(b)).collect();
    if dice.below(6) == 0 {
        let at = dice.pick((2..words.len()).filter(|&at| words[at - 2] == b"aten"))?;
        words[at] = dice.pick(crate::aten::operators())?.as_bytes();
        return Some(words.concat());
    }
    let (is_number, number) = (dice.below(2) == 0, dice.integer().to_string());
    let fits =
        |word: &[u8]| is_word(&word[0]) && word[word.len() - 1].is_ascii_digit() == is_number;
    let at = dice.pick((2..words.len()).filter(|&at| fits(words[at])))?;
    let alike =
        dice.pick((2..words.len()).filter(|&other| words[other - 2..other] == words[at - 2..at]))?;
    words[at] = if is_number { number.as_bytes() } else { words[alike] };
    Some(words.concat())
}

/// The pointer to each list within JSON that is itself at `path`.
fn lists(json: &serde_json::Value, path: &str) -> Vec<String> {
    let items =
        json.as_array().into_iter().flatten().enumerate().map(|(at, x)| (at.to_string(), x));
    let fields = json.as_object().into_iter().flatten().map(|(name, x)| (name.clone(), x));
    let inner = items.chain(fields).flat_map(|(key, x)| lists(x, &format!("{path}/{key}")));
    inner.chain(json.is_array().then(|| path.into())).collect()
}
