//! Recurrent layers.

use tenfuse_ops::recurrent::{Activation, Cell, Kind};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    matches!(name, "lstm" | "gru" | "rnn_tanh" | "rnn_relu").then_some(layers)
}

fn layers(b: &mut Builder, n: &mut Call) -> Result {
    let gate = Activation(|b, x, _, _| b.unary(UnaryOp::Sigmoid, x), 0.0, 0.0);
    let tanh = Activation(|b, x, _, _| b.unary(UnaryOp::Tanh, x), 0.0, 0.0);
    let relu = Activation(|b, x, _, _| ops::activation::relu(b, x), 0.0, 0.0);
    // PyTorch's gates are `i f g o` in an LSTM, and `r z n` in a GRU.
    let (kind, order, activations): (_, &[usize], _) = match n.name {
        "lstm" => (Kind::Lstm, &[0, 3, 1, 2], vec![gate, tanh, tanh]),
        "gru" => (Kind::Gru, &[1, 0, 2], vec![gate, tanh]),
        "rnn_tanh" => (Kind::Plain, &[0], vec![tanh]),
        _ => (Kind::Plain, &[0], vec![relu]),
    };
    let (dtype, batch_first) = (n.dtype()?, n.flag("batch_first", false)?);
    let [states, parameters] =
        ["hx", "params"].map(|x| n.list(x)?.iter().map(|x| x.to(b, dtype)).collect::<Result<_>>());
    let (states, parameters): (Vec<Value>, Vec<Value>) = (states?, parameters?);
    let (count, directions) =
        (n.count("num_layers", 1)?, 1 + usize::from(n.flag("bidirectional", false)?));
    let (each, has_biases) = (parameters.len() / (count * directions), n.flag("has_biases", true)?);
    let least = if has_biases { 4 } else { 2 };
    ensure!(each == least || each == least + 1, Model, "the parameters do not fit the layers");
    ensure!(
        states.len() == 1 + usize::from(kind == Kind::Lstm),
        Model,
        "the states do not fit the cell"
    );
    let (share, trains) = (n.float("dropout", 0.0)?, n.flag("train", false)?);
    ensure!(share == 0.0 || !trains, Unsupported, "dropout is supported only in evaluation mode");

    let swapped =
        |b: &mut Builder, x: Value| if batch_first { b.permute(x, &[1, 0, 2]) } else { Ok(x) };
    let x = n.typed(b, "input")?;
    let (mut x, mut last) = (swapped(b, x)?, vec![Vec::new(); states.len()]);
    for layer in 0..count {
        if layer > 0 && share > 0.0 && share < 1.0 {
            x = b.composite(Composite::Dropout(Real(share)), &[x])?;
        }
        let mut outputs = Vec::new();
        for at in layer * directions..(layer + 1) * directions {
            let own = &parameters[at * each..][..each];
            let cell = Cell {
                kind,
                order,
                activations: &activations,
                clip: None,
                variant: kind == Kind::Gru,
                weights: [own[0], own[1]],
                biases: has_biases.then(|| [own[2], own[3]]),
                peepholes: None,
                narrowing: own.get(least).copied(),
            };
            let first = states.iter().map(|&all| {
                b.slice(all, 0, Span::new(at, 1)).and_then(|x| without_axes(b, x, &[0]))
            });
            let first: Vec<Value> = first.collect::<Result<_>>()?;
            let results = cell.run(b, x, &first, None, at % directions == 1)?;
            outputs.push(results[0]);
            last.iter_mut().zip(&results[1..]).for_each(|(all, &state)| all.push(state));
        }
        x = b.concat(&outputs, 2)?;
    }
    let mut results = vec![swapped(b, x)?];
    for all in last {
        results.push(ops::stack(b, &all, 0)?);
    }
    n.give(results)
}
