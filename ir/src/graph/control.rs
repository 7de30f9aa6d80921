//! Control flow, and sizes that depend on data.
//!
//! Branches, loop bodies and callable functions are all *functions*: graphs with names, kept in one
//! table on the outermost graph. A function sees only its inputs and the symbols that it inherits.
//! Shapes are checked as they cross into and out of it, so nothing about them needs proving here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Builder, Graph, Op, Value};
use crate::{Atom, Condition, DType, Guard, Result, Size, TensorType, ensure, error};

/// A way to run functions, which are named by `F`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Control<F = Arc<str>> {
    /// `(arguments..)`: runs a function once. It may call itself.
    Call(F),
    /// `(condition, arguments..)`: runs the first function if the bool holds, and else the second.
    If(F, F),
    /// `(condition, carried.., fixed..)`: runs a body for as long as the condition holds.
    ///
    /// The body takes `(carried.., fixed..)` and gives `(condition, carried.., collected..)`. The
    /// results are the last carried values, whose sizes may have changed, and then each collected
    /// value of every iteration, stacked along a new first axis.
    Loop {
        /// The body.
        body: F,
        /// How many values it carries.
        carried: usize,
    },
    /// `(outputs.., inputs.., others..)`: gives the outputs as they are, and a gradient to the inputs.
    ///
    /// The function takes a cotangent for each output and then the operands, and gives the gradient of
    /// each input. Only differentiation runs it, and the cotangents pass on to the outputs too.
    CustomGradient(F),
}

impl<F> Control<F> {
    /// The name in text forms.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Call(_) => "call",
            Self::If(..) => "if",
            Self::Loop { .. } => "loop",
            Self::CustomGradient(_) => "custom_gradient",
        }
    }

    /// The functions that it may run.
    pub fn functions(&self) -> Vec<&F> {
        match self {
            Self::Call(function)
            | Self::Loop { body: function, .. }
            | Self::CustomGradient(function) => vec![function],
            Self::If(then, otherwise) => vec![then, otherwise],
        }
    }

    /// The same with its functions named otherwise.
    #[doc(hidden)]
    pub fn map<G>(&self, rename: impl Fn(&F) -> G) -> Control<G> {
        match self {
            Self::Call(function) => Control::Call(rename(function)),
            Self::CustomGradient(function) => Control::CustomGradient(rename(function)),
            Self::If(then, otherwise) => Control::If(rename(then), rename(otherwise)),
            Self::Loop { body, carried } => Control::Loop { body: rename(body), carried: *carried },
        }
    }

    /// How many operands come before the functions' arguments: 1 if there is a condition.
    #[doc(hidden)]
    pub fn conditions(&self) -> usize {
        usize::from(matches!(self, Self::If(..) | Self::Loop { .. }))
    }

    /// How many of a function's first outputs it keeps, as opposed to copying them to a stack.
    #[doc(hidden)]
    pub fn handed(&self) -> usize {
        if let Self::Loop { carried, .. } = self { 1 + carried } else { usize::MAX }
    }

    /// Whether a function with these inputs and outputs fits these operands and results, in all
    /// that does not depend on sizes.
    #[doc(hidden)]
    pub fn fits(&self, outer: [&[&TensorType]; 2], inner: [&[&TensorType]; 2]) -> bool {
        let kinds = |types: &[&TensorType]| -> Vec<(DType, usize)> {
            types.iter().map(|ty| (ty.dtype, ty.rank())).collect()
        };
        let ([operands, mut results], [inputs, mut outputs]) = (outer.map(kinds), inner.map(kinds));
        if let Self::CustomGradient(_) = self {
            let given = operands.strip_prefix(&results[..]);
            return inputs == [&results[..], &operands].concat()
                && given.is_some_and(|x| x.starts_with(&outputs));
        }
        let condition = &[(DType::Bool, 0)][..self.conditions()];
        if let Self::Loop { carried, .. } = *self {
            let returned = inputs.get(..carried).map(|carried| [condition, carried].concat());
            if !returned.is_some_and(|returned| outputs.starts_with(&returned)) {
                return false;
            }
            outputs[1 + carried..].iter_mut().for_each(|(_, rank)| *rank += 1);
            results.insert(0, condition[0]);
        }
        operands == [condition, &inputs].concat() && results == outputs
    }
}

impl Op {
    /// The symbols that it gives values to, unless something earlier has.
    #[doc(hidden)]
    pub fn binds(&self) -> Vec<&Arc<str>> {
        match self {
            Self::Measure(symbols) => symbols.iter().collect(),
            Self::Control(_, results) => {
                results.iter().flat_map(|ty| &ty.shape).filter_map(Size::as_symbol).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether later nodes may depend on it through symbols. It runs even if no node reads it, and
    /// nothing moves across it.
    pub fn is_barrier(&self) -> bool {
        matches!(self, Self::Measure(_) | Self::Control(..))
    }
}

impl Graph {
    /// The functions that control nodes run, here and within one another. Only the outermost graph
    /// has any.
    #[doc(hidden)]
    pub fn functions(&self) -> &BTreeMap<Arc<str>, Graph> {
        &self.functions
    }

    /// The symbols that a function takes from its caller.
    #[doc(hidden)]
    pub fn inherited(&self) -> &[Arc<str>] {
        &self.inherited
    }

    /// Applies a pass to this graph and to each of its functions.
    #[doc(hidden)]
    pub fn map_functions(&self, mut pass: impl FnMut(&Graph) -> Result<Graph>) -> Result<Graph> {
        self.require_specialized()?;
        let functions = self.functions.iter().map(|(name, graph)| Ok((name.clone(), pass(graph)?)));
        let functions = Arc::new(functions.collect::<Result<_>>()?);
        Ok(Graph { functions, source: None, ..pass(self)? })
    }

    /// The same graph with other functions, which its control nodes must fit.
    #[doc(hidden)]
    #[must_use]
    pub fn with_functions(self, functions: BTreeMap<Arc<str>, Graph>) -> Graph {
        Graph { functions: Arc::new(functions), source: None, ..self }
    }

    /// The names of these functions and of all that they may run.
    #[doc(hidden)]
    pub fn reached<'a>(
        &'a self,
        from: impl IntoIterator<Item = &'a Arc<str>>,
    ) -> BTreeSet<&'a Arc<str>> {
        let (mut pending, mut seen) = (Vec::from_iter(from), BTreeSet::new());
        while let Some(name) = pending.pop() {
            let function = self.functions.get(name).filter(|_| seen.insert(name));
            pending.extend(
                function.into_iter().flat_map(Graph::controls).flat_map(Control::functions),
            );
        }
        seen
    }

    /// What each of its own control nodes does.
    #[doc(hidden)]
    pub fn controls(&self) -> impl Iterator<Item = &Control> {
        self.nodes().filter_map(|(_, node)| match &node.op {
            Op::Control(control, _) => Some(control),
            _ => None,
        })
    }

    /// The barrier that binds each symbol, or `None` for those that have values on entry.
    #[doc(hidden)]
    pub fn binders(&self) -> FxHashMap<&Arc<str>, Option<Value>> {
        let sizes = self.inputs.iter().flat_map(|input| self.shape(input.value));
        let given = self.inherited.iter().chain(sizes.filter_map(Size::as_symbol));
        let mut binders: FxHashMap<_, _> = given.map(|symbol| (symbol, None)).collect();
        for (value, node) in self.nodes() {
            for symbol in node.op.binds() {
                binders.entry(symbol).or_insert(Some(value));
            }
        }
        binders
    }

    /// The guards to check on entry, under `None`, and those to check after each barrier.
    #[doc(hidden)]
    pub fn staged_guards(&self) -> FxHashMap<Option<Value>, Vec<&Guard>> {
        let (binders, mut stages) = (self.binders(), FxHashMap::<_, Vec<_>>::default());
        for guard in &self.guards {
            let mut last = None;
            for size in [&guard.condition.left, &guard.condition.right] {
                size.visit(&mut |atom| {
                    if let Atom::Symbol(symbol) = atom {
                        last = last.max(binders.get(symbol).copied().flatten());
                    }
                });
            }
            stages.entry(last).or_default().push(guard);
        }
        stages
    }

    /// Checks that every control node names functions that exist and fit it.
    pub(super) fn link(&self) -> Result<()> {
        for graph in [self].into_iter().chain(self.functions.values()) {
            for (_, node) in graph.nodes() {
                let Op::Control(control, results) = &node.op else { continue };
                let operands: Vec<_> = node.inputs.iter().map(|&input| &graph[input].ty).collect();
                for name in control.functions() {
                    let missing =
                        || error!(Model, "{}: there is no function '{name}'", node.origin);
                    let callee = self.functions.get(name).ok_or_else(missing)?;
                    let inputs: Vec<_> =
                        callee.inputs.iter().map(|i| &callee[i.value].ty).collect();
                    let outputs: Vec<_> =
                        callee.outputs.iter().map(|o| &callee[o.value].ty).collect();
                    ensure!(
                        control.fits(
                            [&operands, &results.iter().collect::<Vec<_>>()],
                            [&inputs, &outputs]
                        ),
                        Model,
                        "{}: function '{name}' goes from ({}) to ({}), which does not fit",
                        node.origin,
                        crate::list(inputs),
                        crate::list(outputs)
                    );
                }
            }
        }
        Ok(())
    }
}

impl Builder {
    /// The elements of an integer tensor, which must not be negative, as sizes. They are new symbols
    /// unless they are known already, and their number must be a constant.
    pub fn measure(&mut self, value: Value) -> Result<Vec<Size>> {
        let ty = &self[value].ty;
        let count = ty.count().as_usize().filter(|&count| count <= 4 * crate::limits::AXES);
        let count = count.filter(|_| ty.dtype.is_integer());
        let count = count.ok_or_else(|| error!(Unsupported, "{ty} cannot describe sizes"))?;
        let known = match &self[value].op {
            _ if count == 0 => Some(Vec::new()),
            Op::Sizes(sizes) => Some(sizes.clone()),
            Op::Constant(tensor) => {
                tensor.scalars().map(|x| Some(i64::try_from(x.to_int()?).ok()?.into())).collect()
            }
            _ => None,
        };
        if let Some(sizes) = known {
            let valid =
                |size: &Size| self.require(Condition::at_most(0, size), "a size is negative");
            return sizes.iter().try_for_each(valid).map(|()| sizes);
        }
        let symbols: Vec<Arc<str>> = (0..count).map(|_| self.fresh_symbol()).collect();
        let vector = self.reshape(value, &[count.into()])?;
        let vector = self.cast(vector, DType::I64)?;
        self.add(Op::Measure(symbols.clone()), &[vector])?;
        Ok(symbols.iter().map(|symbol| Size::symbol(symbol)).collect())
    }

    /// Adds a control node, and gives its results. In their types, a symbol that has no value yet
    /// takes it from the result, and every other size is checked.
    #[doc(hidden)]
    pub fn control(
        &mut self,
        control: Control,
        operands: &[Value],
        results: Vec<TensorType>,
    ) -> Result<Vec<Value>> {
        let count = results.len();
        let node = self.add(Op::Control(control, results), operands)?;
        (0..count).map(|position| self.add(Op::Result(position), &[node])).collect()
    }
}
