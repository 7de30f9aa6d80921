//! From a decoded model to a graph.

use std::collections::BTreeMap;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::{Declared, Given, Key, Scope};
use tenfuse_ir::{Error, ErrorKind, Graph, Port, Result, Size, Tensor, ensure, error, list};

use crate::custom::Operators;
use crate::external::ExternalData;
use crate::fit::{self, Sizes};
use crate::fold::{Assumed, Folder, Presumed, Presumptions};
use crate::function::Functions;
use crate::import::{Importer, initializers};
use crate::inputs::{Input, any_shape, declared_inputs, declared_output};
use crate::lineage::Lineages;
use crate::operator::{is_control, operator, opset, origin};
use crate::source::Reliance;
use crate::{keys, ops, proto};

/// Before this version of the format, every initializer had to be listed as an input.
const FIRST_WITH_DEFAULTS: i64 = 4;

/// What each attempt at an import starts from.
struct Start<'a> {
    model: &'a proto::Model,
    graph: &'a proto::Graph,
    custom: &'a Operators,
    opset: i64,
    may_draw: bool,
    /// The initializers that are not defaults.
    stored: FxHashMap<&'a str, Tensor>,
    declared: &'a [Input],
    ports: &'a [Port],
    sizes: Sizes,
}

/// How an attempt may differ from the last.
#[derive(Clone, Default)]
struct Terms {
    assumed: Assumed,
    is_exact: bool,
    is_lenient: bool,
}

impl Terms {
    /// Those under which the most models can be imported without a call.
    fn loosest() -> Self {
        Self { is_exact: true, is_lenient: true, ..Self::default() }
    }
}

/// Why an attempt failed, and what might help.
struct Failure {
    error: Error,
    keys: Vec<Key>,
    needs_leniency: bool,
    presumed: Presumed,
}

/// Imports a model for these inputs, or defers it.
pub(crate) fn import(
    model: &proto::Model,
    external: &mut ExternalData,
    custom: &Operators,
    given: &Given<'_>,
) -> Result<(Graph, Reliance)> {
    let graph = model.graph.as_ref().ok_or_else(|| error!(Model, "there is no graph"))?;
    let operators = Functions::of(model, custom)?.operators(&graph.node)?;
    check_operators(&operators, custom)?;
    ensure!(!graph.output.is_empty(), Model, "the graph has no outputs");
    let opset = opset(&model.opset_import).ok_or_else(|| {
        error!(Model, "the model names no ONNX operator set, so the file may be incomplete")
    })?;

    let mut stored = initializers(graph, external)?;
    let mut inputs = Vec::from_iter(&graph.input);
    inputs.retain(|x| model.ir_version >= FIRST_WITH_DEFAULTS || !stored.contains_key(&*x.name));
    let declared = declared_inputs(&inputs, |name| stored.get(name))?;
    inputs.iter().for_each(|input| drop(stored.remove(&*input.name)));
    let flags = keys::flags(&declared, given)?;
    let given = fit::with_defaults(&declared, given);
    let ports = fit::ports(&declared, &given);
    let (may_draw, sizes) = (operators.into_iter().any(ops::may_draw), given.sizes(&ports));
    let start = Start {
        model,
        graph,
        custom,
        opset,
        may_draw,
        stored,
        declared: &declared,
        ports: &ports,
        sizes,
    };
    let (graph, assumed, presumed) = start.import(external, &given, flags)?;
    Ok((graph, Reliance { declared, ports, assumed, presumed }))
}

impl<'a> Start<'a> {
    /// Tries until it succeeds, or needs what is not given.
    fn import(
        &self,
        external: &mut ExternalData,
        given: &Given<'_>,
        assumed: Assumed,
    ) -> Result<(Graph, Assumed, Presumed)> {
        let mut terms = Terms { assumed, is_exact: given.scope == Scope::Exact, is_lenient: false };
        let mut open = Vec::from_iter(self.declared.iter().filter_map(|x| x.open_key(given)));
        let mut cause = format!("the model's ranks depend on {}", list(&open));
        while open.is_empty() {
            let failure = match self.attempt(external, &terms)? {
                Ok((graph, presumed)) => return Ok((graph, terms.assumed, presumed)),
                Err(failure) => failure,
            };
            let Failure { error, keys, needs_leniency, presumed } = failure;
            cause = error.to_string();
            if !keys.is_empty() {
                let mut assumed = terms.assumed.to_vec();
                for key in keys {
                    match keys::value(&key, given, &self.sizes) {
                        // The graph keeps the value, and the caller may only have lent its memory.
                        Some(value) => assumed.push((key, value.copied()?)),
                        None => open.push(key),
                    }
                }
                terms.assumed = assumed.into();
            } else if needs_leniency && !terms.is_lenient {
                terms.is_lenient = true;
            } else if let Some(condition) =
                presumed.of_ranks.filter(|_| error.kind() == ErrorKind::Model)
            {
                // The model may be valid only for the ranks that were presumed not to occur.
                terms.is_exact = true;
                if given.scope == Scope::Partial {
                    terms.is_lenient = true;
                    let attempt = self.attempt(external, &terms)?;
                    ensure_possible(attempt.err(), error)?;
                    open.push(Key::Size(condition.left));
                }
            } else {
                if given.scope == Scope::Partial && error.kind() == ErrorKind::Model {
                    open = match self.misdeclared_size(external, &terms) {
                        Some(key) => vec![key],
                        None => self.misdeclared_scalars(external)?,
                    };
                }
                if open.is_empty() {
                    return Err(error);
                }
            }
        }
        let outputs = self.declared_outputs(external).map_err(|error| error.at(cause))?;
        Ok((self.deferred(external, outputs, open)?, Assumed::default(), Presumed::default()))
    }

    /// The ranks of the inputs that are declared as scalars, if the model is valid with vectors for them.
    fn misdeclared_scalars(&self, external: &mut ExternalData) -> Result<Vec<Key>> {
        let (mut ports, mut keys) = (self.ports.to_vec(), Vec::new());
        for Port { name, ty, .. } in ports.iter_mut().filter(|port| port.ty.rank() == 0) {
            if self.declared.iter().any(|x| x.port.name == *name && x.default.is_none()) {
                ty.shape.push(Size::ONE);
                keys.push(Key::Rank(name.clone()));
            }
        }
        if keys.is_empty() {
            return Ok(keys);
        }
        let failure = self.with_ports(&ports).attempt(external, &Terms::loosest())?.err();
        Ok(if failure.is_none_or(|failure| !failure.keys.is_empty()) { keys } else { Vec::new() })
    }

    /// A size that the declarations tie to another, if the model is valid where they all differ.
    fn misdeclared_size(&self, external: &mut ExternalData, terms: &Terms) -> Option<Key> {
        let (ports, size) = fit::untied(self.ports)?;
        let failure = self.with_ports(&ports).attempt(external, terms).ok()?.err();
        failure.is_none_or(|failure| !failure.keys.is_empty()).then_some(Key::Size(size))
    }

    fn with_ports<'b>(&'b self, ports: &'b [Port]) -> Start<'b> {
        Start { ports, stored: self.stored.clone(), sizes: self.sizes.clone(), ..*self }
    }

    /// An importer that has added the inputs.
    fn importer<'b>(&self, external: &'b mut ExternalData, terms: &Terms) -> Result<Importer<'b>>
    where
        'a: 'b,
    {
        let Terms { assumed, is_exact, is_lenient } = terms.clone();
        let presumptions =
            Presumptions { sizes: self.sizes.clone(), is_exact, is_lenient, ..Default::default() };
        let (builder, values, passed) = Default::default();
        let mut importer = Importer {
            builder,
            folder: Folder::new(assumed, Rc::new(presumptions)),
            values,
            opset: self.opset,
            loops: 0,
            spent: 0,
            passed,
            functions: Functions::of(self.model, self.custom)?,
            lineages: Lineages::of(self.model),
            external,
            custom: self.custom,
        };
        importer.inputs(self.declared, self.ports)?;
        importer.folder.input_symbols = importer.builder.symbols().into();
        Ok(importer)
    }

    fn attempt(
        &self,
        external: &mut ExternalData,
        terms: &Terms,
    ) -> Result<Result<(Graph, Presumed), Failure>> {
        let mut importer = self.importer(external, terms)?;
        // A specialised graph takes a draw if the deferred one did, whether or not it draws.
        if self.may_draw && !terms.assumed.is_empty() {
            importer.builder.draw()?;
        }
        importer.assume(&terms.assumed)?;
        let outcome = importer.outputs(self.graph, self.stored.clone());
        let Importer { builder, folder, .. } = importer;
        let presumed = folder.presumptions.made.take();
        Ok(match outcome {
            Ok(()) => Ok((builder.finish()?, presumed)),
            Err(error) => Err(Failure {
                error,
                needs_leniency: folder.presumptions.needs_leniency.get(),
                keys: keys::find(&builder, folder.wants, &terms.assumed),
                presumed,
            }),
        })
    }

    fn deferred(
        &self,
        external: &mut ExternalData,
        outputs: Vec<Port>,
        keys: Vec<Key>,
    ) -> Result<Graph> {
        let mut importer = self.importer(external, &Terms::default())?;
        if self.may_draw {
            importer.builder.draw()?;
        }
        let mut named = FxHashSet::from_iter(self.declared.iter().map(|x| x.port.name.as_str()));
        for graph in self.model.graphs() {
            let mut own = match std::ptr::eq(graph, self.graph) {
                true => self.stored.clone(),
                false => initializers(graph, importer.external)?,
            };
            own.retain(|name, tensor| tensor.dtype().is_float() && named.insert(name));
            importer.stored(graph, own)?;
        }
        let optional = self.declared.iter().filter(|input| input.may_be_absent());
        let optional = optional.map(|input| input.port.name.clone()).collect();
        Ok(importer.builder.finish()?.defer(Declared { outputs, optional, keys }))
    }

    /// The outputs as they are declared. One that has no type gets the element type that it has in
    /// any import which can be made without a call.
    fn declared_outputs(&self, external: &mut ExternalData) -> Result<Vec<Port>> {
        let is_untyped = |output: &proto::ValueInfo| output.ty.is_none();
        let mut ranks = (1..=5).filter(|_| self.graph.output.iter().any(is_untyped));
        let inferred = ranks.find_map(|rank| {
            let ports = fit::of_rank(self.ports, rank);
            let ports = fit::untied(&ports).map_or(ports, |(untied, _)| untied);
            let attempt = self.with_ports(&ports).attempt(external, &Terms::loosest());
            Some(attempt.ok()?.ok()?.0.output_ports())
        });
        let port = |output: &proto::ValueInfo| match inferred
            .iter()
            .flatten()
            .find(|x| x.name == output.name && is_untyped(output))
        {
            Some(Port { name, ty, .. }) => Ok(Port::new(name, any_shape(ty.dtype))),
            None => declared_output(output),
        };
        self.graph.output.iter().map(port).collect()
    }
}

/// Gives `error` if an attempt that presumed nothing failed too, and not for want of a key.
fn ensure_possible(failure: Option<Failure>, error: Error) -> Result<()> {
    if failure.is_some_and(|failure| failure.keys.is_empty()) { Err(error) } else { Ok(()) }
}

/// Names every unsupported operator at once, so that nobody has to find them one by one.
fn check_operators(nodes: &[&proto::Node], custom: &Operators) -> Result<()> {
    let mut lacking = BTreeMap::new();
    for &node in nodes {
        let name = operator(node);
        if !ops::exists(&name) && !is_control(&name) && custom.find(node).is_none() {
            lacking.entry(name).or_insert((node, 0)).1 += 1;
        }
    }
    let described = lacking.iter().map(|(name, (first, count))| {
        let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{name} (node '{}'{more})", origin(first).sources()[0].name)
    });
    ensure!(lacking.is_empty(), Unsupported, "unsupported operators: {}", list(described));
    Ok(())
}
