//! Recurrent layers.

use tenfuse_ops::recurrent::{Activation, Cell, Kind};

use super::prelude::*;

const GATE: Activation = Activation(|b, x, _, _| b.unary(UnaryOp::Sigmoid, x), 0.0, 0.0);
const TANH: Activation = Activation(|b, x, _, _| b.unary(UnaryOp::Tanh, x), 0.0, 0.0);
const RELU: Activation = Activation(|b, x, _, _| ops::activation::relu(b, x), 0.0, 0.0);

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "lstm" | "gru" | "rnn_tanh" | "rnn_relu" => layers,
        "lstm_cell" | "gru_cell" | "rnn_tanh_cell" | "rnn_relu_cell" => step,
        _ => return None,
    })
}

/// The cell of an operator. PyTorch's gates are `i f g o` in an LSTM, and `r z n` in a GRU.
fn cell(name: &str, weights: [Value; 2], biases: Option<[Value; 2]>) -> Cell<'static> {
    let (kind, order, activations): (_, &[usize], &[Activation]) =
        match name.trim_end_matches("_cell") {
            "lstm" => (Kind::Lstm, &[0, 3, 1, 2], &[GATE, TANH, TANH]),
            "gru" => (Kind::Gru, &[1, 0, 2], &[GATE, TANH]),
            "rnn_tanh" => (Kind::Plain, &[0], &[TANH]),
            _ => (Kind::Plain, &[0], &[RELU]),
        };
    let variant = kind == Kind::Gru;
    Cell {
        kind,
        order,
        activations,
        clip: None,
        variant,
        weights,
        biases,
        peepholes: None,
        narrowing: None,
    }
}

fn states(b: &mut Builder, n: &mut Call) -> Result<Vec<Value>> {
    let (states, count) = (n.tensors(b, "hx")?, 1 + usize::from(n.name.starts_with("lstm")));
    ensure!(states.len() == count, Model, "the states do not fit the cell");
    Ok(states)
}

fn step(b: &mut Builder, n: &mut Call) -> Result {
    let (x, states) = (n.typed(b, "input")?, states(b, n)?);
    let weights = [n.typed(b, "w_ih")?, n.typed(b, "w_hh")?];
    let biases = match [n.typed_if_given(b, "b_ih")?, n.typed_if_given(b, "b_hh")?] {
        [Some(outer), Some(inner)] => Some([outer, inner]),
        [None, None] => None,
        _ => bail!(Unsupported, "one bias alone is not supported"),
    };
    let x = with_axis(b, x, 0)?;
    let results = cell(n.name, weights, biases).run(b, x, &states, None, false)?;
    n.give(results.into_iter().skip(1))
}

fn layers(b: &mut Builder, n: &mut Call) -> Result {
    let (states, parameters) = (states(b, n)?, n.tensors(b, "params")?);
    let batch_first = n.flag("batch_first", false)?;
    let (count, directions) =
        (n.count("num_layers", 1)?, 1 + usize::from(n.flag("bidirectional", false)?));
    let (each, has_biases) = (parameters.len() / (count * directions), n.flag("has_biases", true)?);
    let least = if has_biases { 4 } else { 2 };
    ensure!(each == least || each == least + 1, Model, "the parameters do not fit the layers");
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
            let cell = cell(n.name, [own[0], own[1]], has_biases.then(|| [own[2], own[3]]));
            let cell = Cell { narrowing: own.get(least).copied(), ..cell };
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
