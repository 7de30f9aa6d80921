//! RNN, GRU and LSTM.

use tenfuse_ops::recurrent::{Activation, Cell, Kind};

use super::activation;
use super::prelude::*;

/// Reads `count` activations. Each takes as many of the listed parameters as it has.
fn activations(n: &mut Call, defaults: &[&str], count: usize) -> Result<Vec<Activation>> {
    const LISTS: [&str; 2] = ["activation_alpha", "activation_beta"];
    let defaults = || defaults.iter().copied().cycle().take(count).collect();
    let names: Vec<&str> = n.strings("activations")?.unwrap_or_else(defaults);
    ensure!(names.len() >= count, Model, "there must be {count} activations");
    let lists = [n.floats(LISTS[0])?, n.floats(LISTS[1])?];
    let mut lists = lists.map(|list| list.into_iter().flatten().map(f64::from));
    let parameter = &mut |at: usize, default| required(LISTS[at], lists[at].next().or(default));
    names[..count].iter().map(|name| activation::named(name, parameter)).collect()
}

pub fn recurrent(b: &mut Builder, n: &mut Call, kind: Kind) -> Result {
    let (gates, states, defaults, variant): (usize, usize, &[&str], _) = match kind {
        Kind::Plain => (1, 1, &["Tanh"], false),
        Kind::Gru => (3, 1, &["Sigmoid", "Tanh"], n.flag("linear_before_reset", false)?),
        Kind::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"], n.flag("input_forget", false)?),
    };
    let directions: [(&str, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let directions = n.choice("direction", &directions)?;
    let activations = activations(n, defaults, defaults.len() * directions.len())?;
    let (clip, batch_first) = (n.optional_float("clip")?.map(f64::from), n.flag("layout", false)?);
    let order = if batch_first { [1, 0, 2] } else { [0, 1, 2] };
    let [x, _, weights] = n.operands()?;
    let dtype = b.dtype(x);
    ensure!(dtype.is_float(), Model, "it does not apply to {dtype}");
    let (x, wide) = (b.permute(x, &order)?, dtype.computed());
    let x = b.cast(x, wide)?;
    let ([_, batch, width], [_, _, size]) = (dimensions(b, x)?, dimensions(b, weights)?);
    if let Some(declared) = n.count("hidden_size")? {
        b.require(Condition::equal(&size, declared), "hidden_size is not that of the weights")?;
    }
    let lengths = n.optional(4).map(|lengths| {
        let lengths = as_indices(b, lengths)?;
        let lengths =
            b.conform(lengths, std::slice::from_ref(&batch), "there is not one length per sample")?;
        b.along(lengths, 0, 2)
    });
    let (lengths, all) = (lengths.transpose()?, &size * gates);

    let mut results = vec![Vec::new(); 1 + states];
    for (direction, &backward) in directions.iter().enumerate() {
        // This direction's share of an operand.
        let mut share = |b: &mut Builder, index: usize, shape: &[&Size]| {
            let Some(mut x) = n.optional(index) else { return Ok(None) };
            if matches!(index, 5 | 6) {
                x = b.permute(x, &order)?;
            }
            let shape = shape.iter().map(|&size| size.clone());
            let shape: Vec<Size> = [directions.len().into()].into_iter().chain(shape).collect();
            let x = b.conform(x, &shape, &format!("operand {index} has the wrong shape"))?;
            let x = b.slice(x, 0, Span::new(direction, 1))?;
            let x = without_axes(b, x, &[0])?;
            b.cast(x, wide).map(Some)
        };
        let projection = required("W", share(b, 1, &[&all, &width])?)?;
        let weights = required("R", share(b, 2, &[&all, &size])?)?;
        let peepholes = if kind == Kind::Lstm { share(b, 7, &[&(&size * 3)])? } else { None };
        let biases = share(b, 3, &[&(&all * 2)])?;
        let biases = biases.map(|x| ops::view::split(b, x, 0, &[all.clone(), all.clone()]));
        let biases = biases.transpose()?.map(|halves| [halves[0], halves[1]]);
        let mut initial = Vec::new();
        for index in 5..5 + states {
            let given = share(b, index, &[&batch, &size])?;
            initial.push(given.map_or_else(|| zeros(b, wide, &[batch.clone(), size.clone()]), Ok)?);
        }
        let (activations, weights) =
            (&activations[direction * defaults.len()..], [projection, weights]);
        let (order, narrowing) = (&[0, 1, 2, 3], None);
        let cell =
            Cell { kind, order, activations, clip, variant, weights, biases, peepholes, narrowing };
        let given = cell.run(b, x, &initial, lengths, backward)?;
        results.iter_mut().zip(given).for_each(|(all, one)| all.push(one));
    }
    for (index, last) in results.iter().enumerate().skip(1) {
        let last = stack(b, last, usize::from(batch_first))?;
        n.give(index, b.cast(last, dtype)?);
    }
    let outputs = stack(b, &results[0], 1)?;
    let outputs = if batch_first { b.permute(outputs, &[2, 0, 1, 3])? } else { outputs };
    b.cast(outputs, dtype)
}
