//! What each input of an exported decoder is for, by the names that exporters give them.

use std::ops::Range;

use tenfuse_ir::{bail, ensure, error};

use crate::{DType, Graph, Port, Result, Tensor};

const ADVICE: &str = "export the model with its cache, as `optimum-cli export onnx` does";

/// An input with a value for each token.
#[derive(Clone, Copy, PartialEq)]
enum Feed {
    Tokens,
    /// It covers the cached tokens too.
    Mask,
    Positions,
    /// The positions in the cache, which all rows share.
    Columns,
}

/// One row of a batch: `padding` columns that the mask hides, and then tokens.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub padding: usize,
    pub tokens: &'a [u32],
}

pub(super) struct Layout {
    feeds: Vec<(Port, Feed)>,
    /// Each input that is a cache, with its shape for one row and no tokens.
    caches: Vec<(Port, Vec<usize>)>,
    /// The name of each output that is a cache, and of the input that it feeds.
    pub pairs: Vec<(String, String)>,
    /// The inputs that come from an encoder, and stay the same at each step.
    pub encoded: Vec<Port>,
    /// Whether a call may have several rows, and whether those may be padded.
    pub takes_batches: bool,
    pub takes_padding: bool,
    /// Whether a call may have several tokens in each row.
    pub takes_chunks: bool,
}

/// Whether an input holds an encoder's keys or values.
pub(super) fn is_cross(name: &str) -> bool {
    name.starts_with("past") && name.contains(".encoder.")
}

/// The output that gives a cache's next value.
pub(super) fn present(past: &str) -> Option<String> {
    let rest = past.strip_prefix("past_key_values").or(past.strip_prefix("past"))?;
    Some(format!("present{rest}"))
}

impl Layout {
    /// `depth` is that of a head, which some exports leave as a symbol.
    pub fn new(graph: &Graph, has_encoder: bool, depth: Option<usize>) -> Result<Self> {
        let (mut feeds, mut caches, mut pairs, mut encoded) = (vec![], vec![], vec![], vec![]);
        let outputs = graph.output_ports();
        for port in graph.input_ports() {
            let name = port.name.clone();
            let output = present(&name).filter(|name| outputs.iter().any(|x| x.name == *name));
            match (name.strip_prefix("decoder_").unwrap_or(&name), output) {
                ("input_ids", _) => feeds.push((port, Feed::Tokens)),
                ("attention_mask", _) => feeds.push((port, Feed::Mask)),
                ("position_ids", _) => feeds.push((port, Feed::Positions)),
                ("cache_position", _) => feeds.push((port, Feed::Columns)),
                ("encoder_hidden_states" | "encoder_attention_mask", _) if has_encoder => {
                    encoded.push(port)
                }
                _ if has_encoder && is_cross(&name) => encoded.push(port),
                (_, Some(output)) => {
                    caches.push((port.clone(), empty_shape(&port, depth)?));
                    pairs.push((output, port.name));
                }
                _ if port.optional => {}
                _ => bail!(
                    Unsupported,
                    "the cache layout is unknown: the input '{name}' is not input_ids, \
                     attention_mask, position_ids, or a past_* with its present_* output; {ADVICE}"
                ),
            }
        }
        ensure!(
            !pairs.is_empty(),
            Unsupported,
            "the model has no past_key_values inputs; {ADVICE}"
        );
        let find = |wanted| feeds.iter().find(|(_, feed)| *feed == wanted).map(|(port, _)| port);
        let tokens = find(Feed::Tokens).and_then(|port| port.ty.shape.first_chunk::<2>());
        let [rows, columns] =
            tokens.ok_or_else(|| error!(Unsupported, "the model has no input_ids matrix"))?;
        // GroupQueryAttention reads only the sum of a mask, and a state of fixed size reads none.
        let mut sources = graph.nodes().flat_map(|(_, node)| node.origin.sources());
        let obeys_mask = !sources.any(|source| source.op.ends_with("GroupQueryAttention"))
            && caches.iter().all(|(_, shape)| shape.contains(&0));
        Ok(Self {
            takes_batches: rows.as_const().is_none(),
            takes_padding: obeys_mask && find(Feed::Mask).and(find(Feed::Positions)).is_some(),
            takes_chunks: columns.as_const().is_none(),
            feeds,
            caches,
            pairs,
            encoded,
        })
    }

    /// The inputs for some columns of a batch. A row that has ended repeats its last token.
    pub fn inputs(&self, rows: &[Row<'_>], columns: Range<usize>) -> Result<Vec<(String, Tensor)>> {
        let mut inputs = Vec::new();
        for &(ref port, feed) in &self.feeds {
            let columns = if feed == Feed::Mask { 0..columns.end } else { columns.clone() };
            let value = |row: &Row<'_>, column: usize| {
                let position = column.saturating_sub(row.padding);
                match feed {
                    Feed::Tokens => row.tokens[position.min(row.tokens.len() - 1)].into(),
                    Feed::Mask => (column >= row.padding).into(),
                    Feed::Positions => position as i64,
                    Feed::Columns => column as i64,
                }
            };
            let (shape, rows) = match feed {
                Feed::Columns => (vec![columns.len()], &rows[..1]),
                _ => (vec![rows.len(), columns.len()], rows),
            };
            let values = rows.iter().flat_map(|row| columns.clone().map(move |at| value(row, at)));
            let tensor = Tensor::new(&shape, values.collect::<Vec<i64>>())?;
            inputs.push((port.name.clone(), tensor.cast(port.ty.dtype)?));
        }
        for (port, shape) in self.caches.iter().filter(|_| columns.start == 0) {
            inputs.push((port.name.clone(), zeros(port.ty.dtype, shape, rows.len())?));
        }
        Ok(inputs)
    }
}

/// The shape of a cache for one row and no tokens.
pub(super) fn empty_shape(port: &Port, depth: Option<usize>) -> Result<Vec<usize>> {
    let mut sizes = Vec::from_iter(port.ty.shape.iter().map(|size| size.as_usize()));
    if let [batch, ..] = &mut sizes[..] {
        *batch = batch.or(Some(1));
    }
    if let [_, _, None, last] = &mut sizes[..] {
        *last = last.or(depth);
    }
    let lengths = sizes.iter().filter(|size| size.is_none()).count();
    let is_state = lengths == 0
        && !sizes.is_empty()
        && !port.name.contains("key")
        && !port.name.contains("value");
    let Port { name, ty, .. } = port;
    ensure!(
        lengths == 1 || is_state,
        Unsupported,
        "the cache layout is unknown: '{name}' is {ty}, where just the batch and the length should \
         vary; {ADVICE}"
    );
    Ok(sizes.into_iter().map(Option::unwrap_or_default).collect())
}

/// Zeros for several rows, given the shape for one.
pub(super) fn zeros(dtype: DType, shape: &[usize], rows: usize) -> Result<Tensor> {
    Tensor::from_fill(dtype, &[&[shape[0] * rows], &shape[1..]].concat(), |_| Ok(()))
}
