//! The inputs that a call gives: their names, their sizes, and the ranges of those.

use rustc_hash::FxHashSet;
use tenfuse_ir::{Condition, DType, Error, Origin, Result, Size, TensorType, limits};

use crate::argument::Arg;
use crate::import::{Importer, Item};
use crate::memory::View;
use crate::schema::{Argument, InputSpec, Program, SymInt, TensorMeta};
use crate::{sympy, tree};

const OUT_OF_RANGE: &str = "a size is outside the range that the model was exported for";

/// The leaves of the arguments of `forward`, each with its name. Some may be constants.
pub(crate) struct Inputs<'a>(Vec<(&'a str, &'a Argument)>);

/// The name that a graph has for an input, unless that is a constant.
fn placeholder(input: &Argument) -> Option<&str> {
    *input.names().first()?
}

/// The names that the caller of `forward` knows. The graph's own are in lower case.
pub(crate) fn declared(program: &Program) -> Vec<String> {
    let call = program.graph_module.module_call_graph.first();
    let names = call.and_then(|call| call.signature.as_ref()).and_then(|signature| {
        tree::arguments(signature.in_spec.as_ref()?, signature.forward_arg_names.as_ref()?)
    });
    names.filter(|all| FxHashSet::from_iter(all).len() == all.len()).unwrap_or_default()
}

impl<'a> Inputs<'a> {
    /// Inputs that have the graph's names.
    pub fn bare(inputs: impl IntoIterator<Item = &'a Argument>) -> Self {
        Self(inputs.into_iter().map(|x| (placeholder(x).unwrap_or_default(), x)).collect())
    }

    pub fn of(program: &'a Program, declared: &'a [String]) -> Self {
        let module = &program.graph_module;
        let given = module
            .signature
            .input_specs
            .iter()
            .zip(&module.graph.inputs)
            .filter(|x| matches!(x.0, InputSpec::UserInput {} | InputSpec::ConstantInput {}));
        let mut inputs = Self::bare(given.map(|(_, input)| input));
        if declared.len() == inputs.0.len() {
            inputs.0.iter_mut().zip(declared).for_each(|((own, _), name)| *own = name);
        }
        inputs
    }

    /// The name of the input that the graph calls `own`.
    pub fn name(&self, own: &'a str) -> &'a str {
        self.0.iter().find(|(_, x)| placeholder(x) == Some(own)).map_or(own, |(name, _)| name)
    }

    /// The input that a guard reaches by these keys.
    pub fn find(&self, keys: &[&str]) -> Option<&'a Argument> {
        if let ["flat_args", position] = keys {
            return Some(self.0.get(position.parse::<usize>().ok()?)?.1);
        }
        let by_keys = |keys: &[&str]| {
            // Only the graph's names have the fields of a named tuple or of a custom class.
            let dotted = keys.join(".");
            let plain = dotted.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_");
            let named = |wanted: &str| self.0.iter().find(|(name, _)| *name == wanted);
            named(&dotted)
                .or_else(|| named(&dotted.replacen('.', "_", 1)))
                .or_else(|| self.0.iter().find(|(_, x)| placeholder(x) == Some(&plain)))
        };
        // What `**kwargs` collects is named without it.
        Some(by_keys(keys).or_else(|| by_keys(keys.get(1..)?))?.1)
    }

    fn variables(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(|&(name, input)| Some((name, placeholder(input)?)))
    }
}

impl<'a> Importer<'a> {
    fn input_sizes(&self, inputs: &Inputs<'a>) -> Vec<&'a SymInt> {
        inputs.variables().filter_map(|(_, own)| self.meta(own)).flat_map(|x| &x.sizes).collect()
    }

    /// Adds the inputs, and returns those that are tensors. Unless their sizes are `checked` already,
    /// one such as `2*s0 + 1` must have that form.
    pub(crate) fn inputs(
        &mut self,
        inputs: &Inputs<'a>,
        checked: bool,
    ) -> Result<Vec<(&'a str, View)>> {
        for size in self.input_sizes(inputs) {
            if let SymInt::Expression { expr_str } = size {
                sympy::symbol(expr_str).inspect(|name| self.sizes.learn(size, &Size::symbol(name)));
            }
        }
        let mut views = Vec::new();
        for (name, own) in inputs.variables() {
            self.b.set_origin(Origin::new(name, "Input"));
            if let Some(meta) = self.meta(own) {
                let view = self.tensor_input([name, own], meta, checked);
                views.push((name, view.map_err(|e: Error| e.at(format_args!("input '{name}'")))?));
            } else {
                let value = self.b.input(name, TensorType::new::<Size>(DType::I64, []), None)?;
                self.items.insert(own, Item::Other(Arg::Number(value)));
            }
        }
        Ok(views)
    }

    fn tensor_input(
        &mut self,
        [name, own]: [&'a str; 2],
        meta: &TensorMeta,
        checked: bool,
    ) -> Result<View> {
        limits::check_axes(meta.sizes.len())?;
        let (mut shape, mut solved) = (Vec::new(), Vec::new());
        for (axis, size) in meta.sizes.iter().enumerate() {
            // A size such as `2*s0` has a symbol of its own if no input has `s0` alone.
            shape.push(self.sizes.get(size).unwrap_or_else(|| {
                let given = Size::symbol(&format!("{own}_{axis}"));
                match if checked { None } else { self.sizes.solve(size, &given) } {
                    Some((factor, offset)) => solved.push((given.clone(), factor, offset)),
                    None => self.sizes.learn(size, &given),
                }
                given
            }));
        }
        shape.extend(meta.is_complex().then(|| 2.into()));
        let mut value = self.b.input(name, TensorType::new(meta.dtype()?, shape), None)?;
        for (given, factor, offset) in &solved {
            let complaint = format!("a size must be {offset} more than a multiple of {factor}");
            self.b.require(Condition::at_most(*offset, given), OUT_OF_RANGE)?;
            self.b.require(Condition::equal((given - *offset).modulo(*factor), 0), &complaint)?;
        }
        if !solved.is_empty() {
            value = self.as_recorded(own, value)?;
        }
        Ok(self.define(own, value))
    }

    /// Requires of the inputs all that the export assumed.
    pub(crate) fn constrain(&mut self, program: &Program, inputs: &Inputs<'a>) -> Result<()> {
        let sizes = self.input_sizes(inputs);
        let sizes = FxHashSet::from_iter(sizes.into_iter().filter_map(|size| self.sizes.get(size)));
        for (text, range) in &program.range_constraints {
            // The others are of sizes that depend on data, which the nodes assert.
            let size = self.sizes.named(text).cloned();
            let derived = || self.expression(text, inputs).ok().filter(|x| sizes.contains(x));
            let Some(size) = size.or_else(derived) else { continue };
            self.b.set_origin(Origin::new(text, "Input"));
            // PyTorch traces as if no size were 0 or 1, but allows both.
            let low = range.min_val.filter(|&x| x > 2).map(|low| Condition::at_most(low, &size));
            let high = range.max_val.map(|high| Condition::at_most(&size, high));
            low.into_iter().chain(high).try_for_each(|x| self.b.require(x, OUT_OF_RANGE))?;
        }
        program.guards_code.iter().try_for_each(|code| self.guard(code, inputs))
    }
}
