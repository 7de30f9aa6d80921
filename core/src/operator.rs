//! Giving an ONNX operator a meaning, by tracing a function.

use std::sync::Arc;

use tenfuse_ir::{Result, bail, error};
use tenfuse_nn::bridge::trace_in;
use tenfuse_nn::{Spec, Var};
pub use tenfuse_onnx::custom::Attribute;
use tenfuse_onnx::custom::{Meaning, Use};

/// A node of an ONNX model, as the function of [`LoadOptions::operator`](crate::LoadOptions::operator)
/// sees it.
#[derive(Debug)]
pub struct OnnxNode {
    inputs: Vec<Option<Var>>,
    attributes: Vec<(String, Attribute)>,
}

impl OnnxNode {
    /// Its inputs, with `None` for an optional one that is left out.
    pub fn inputs(&self) -> &[Option<Var>] {
        &self.inputs
    }

    /// An input that must be there.
    pub fn input(&self, position: usize) -> Result<Var> {
        let input = self.inputs.get(position).cloned().flatten();
        input.ok_or_else(|| error!(Model, "input {position} is missing"))
    }

    /// Its attributes, with their names.
    pub fn attributes(&self) -> &[(String, Attribute)] {
        &self.attributes
    }

    /// An attribute, if the node has it.
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// An attribute that must be a float.
    pub fn float(&self, name: &str) -> Result<f64> {
        match self.attribute(name) {
            Some(&Attribute::Float(value)) => Ok(value.into()),
            _ => bail!(Model, "it has no float attribute '{name}'"),
        }
    }

    /// An attribute that must be an integer.
    pub fn int(&self, name: &str) -> Result<i64> {
        match self.attribute(name) {
            Some(&Attribute::Int(value)) => Ok(value),
            _ => bail!(Model, "it has no integer attribute '{name}'"),
        }
    }
}

/// Traces `function` for each use. Its nodes are named for the model's node, as a module's are for its path.
pub(crate) fn meaning(
    function: impl Fn(&OnnxNode) -> Result<Vec<Var>> + Send + Sync + 'static,
) -> Meaning {
    Arc::new(move |Use { builder, operands, attributes }| {
        let names: Vec<String> = (0..operands.len()).map(|at| format!("operand {at}")).collect();
        let specs = names
            .iter()
            .zip(&operands)
            .filter_map(|(name, ty)| Some((&**name, Spec::from(ty.clone()?))));
        let traced = trace_in(builder, &specs.collect::<Vec<_>>(), |given| {
            let mut given = given.into_iter();
            let inputs = operands.iter().map(|ty| ty.as_ref().and_then(|_| given.next())).collect();
            let results = function(&OnnxNode { inputs, attributes })?.into_iter().enumerate();
            Ok(results.map(|(at, result)| (format!("result {at}"), result)).collect())
        });
        Ok(traced?.0)
    })
}
