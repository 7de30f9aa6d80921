//! Linear layers, tables and containers.

use tenfuse_ir::{Result, Tensor, ensure};

use super::{Init, Layer, Module, Parameter, Visitor, by_fan_in, enter, module, optional};
use crate::{Var, ops};

/// [`ops::linear`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Parameter,
    /// `[outputs]`.
    pub bias: Option<Parameter>,
}

module!(Linear { weight, bias });

impl Linear {
    /// Makes one with a bias.
    pub fn new(inputs: usize, outputs: usize) -> Self {
        let init = by_fan_in(inputs as f64);
        let weight = Parameter::initialized(&[outputs, inputs], init);
        Self { weight, bias: Some(Parameter::initialized(&[outputs], init)) }
    }

    /// Keeps the bias or drops it.
    #[must_use]
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| bias), ..self }
    }
}

impl Layer for Linear {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("linear", self);
        ops::linear(x, &self.weight, optional(&self.bias))
    }
}

/// [`ops::embedding`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[rows, width]`.
    pub weight: Parameter,
    /// A row that gets no gradient.
    pub padding_idx: Option<i64>,
}

module!(Embedding { weight });

impl Embedding {
    /// Makes a table.
    pub fn new(rows: usize, width: usize) -> Self {
        Self {
            weight: Parameter::initialized(&[rows, width], Init::Normal(1.0)),
            padding_idx: None,
        }
    }

    /// Zeroes a row, and keeps gradients from it. A negative one counts from the end.
    pub fn with_padding_idx(self, row: i64) -> Result<Self> {
        let table = self.weight.tensor()?;
        let rows = table.shape().first().map_or(0, |&rows| rows as i64);
        ensure!((-rows..rows).contains(&row), Input, "a table of {rows} rows has no row {row}");
        let width = table.bytes().len() / rows as usize;
        self.weight.set(Tensor::from_fill(table.dtype(), table.shape(), |bytes| {
            bytes.copy_from_slice(table.bytes());
            bytes[row.rem_euclid(rows) as usize * width..][..width].fill(0);
            Ok(())
        })?);
        Ok(Self { padding_idx: Some(row), ..self })
    }
}

impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, indices: &Var) -> Var {
        let _running = enter("embedding", self);
        ops::embedding(indices, &self.weight, self.padding_idx)
    }
}

/// Modules that are named by their positions.
pub type ModuleList<M> = Vec<M>;

/// Layers that are applied in turn, and named by their positions.
#[derive(Default)]
pub struct Sequential(Vec<Box<dyn Layer + Send + Sync>>);

impl Sequential {
    /// Makes one with no layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    #[must_use]
    pub fn with(mut self, layer: impl Layer + Send + Sync + 'static) -> Self {
        self.0.push(Box::new(layer));
        self
    }
}

impl Module for Sequential {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for Sequential {
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("sequential", self);
        self.0.iter().fold(x.clone(), |x, layer| layer.forward(&x))
    }
}
