//! Importing the nodes of a graph, in a scope of names.

use rustc_hash::FxHashMap;
use tenfuse_ir::{
    Builder, DType, Error, ErrorKind, Origin, Result, Size, TensorType, Value, bail, ensure, error,
    limits,
};
use tenfuse_ops::zeros;

use crate::argument::Arg;
use crate::call::Call;
use crate::control;
use crate::memory::{Memory, View};
use crate::ops::{self, Aliasing, Operator};
use crate::schema::{Argument, Float, Graph, Named, Node, SymInt, TensorMeta};
use crate::sympy::Sizes;

/// What a name stands for.
#[derive(Clone)]
pub(crate) enum Item<'a> {
    Tensor(View),
    Other(Arg<'a>),
}

pub(crate) struct Importer<'a> {
    pub b: Builder,
    pub graph: &'a Graph,
    pub items: FxHashMap<&'a str, Item<'a>>,
    pub memory: Memory<'a>,
    pub sizes: Sizes,
    /// How many nodes have had a stream of random numbers, unless this is within control flow.
    pub streams: Option<u64>,
    /// The nodes that could not be imported, if those are being listed.
    pub refused: Option<Vec<(String, Error)>>,
}

/// The operator that a node's target names, such as `aten.add_` for `torch.ops.aten.add_.Tensor`.
pub(crate) fn operator(node: &Node) -> &str {
    let Some(rest) = node.target.strip_prefix("torch.ops.") else { return &node.target };
    rest.match_indices('.').nth(1).map_or(rest, |(at, _)| &rest[..at])
}

fn name(node: &Node) -> &str {
    let first = || node.outputs.first()?.names().into_iter().next()?;
    node.name.as_deref().or_else(first).unwrap_or_default()
}

/// The node's name after the path of its module, with slashes as in an ONNX export.
pub(crate) fn origin(node: &Node) -> Origin {
    let innermost = node.metadata.nn_module_stack.as_deref().and_then(|all| all.rsplit(';').next());
    let path = innermost.and_then(|entry| entry.split(',').nth(1));
    let op = operator(node).rsplit('.').next().unwrap_or_default();
    match path.filter(|path| !path.is_empty() && !path.starts_with("_empty_nn_module")) {
        Some(path) => Origin::new(&format!("/{}/{}", path.replace('.', "/"), name(node)), op),
        None => Origin::new(name(node), op),
    }
}

impl<'a> Importer<'a> {
    pub fn new(b: Builder, graph: &'a Graph, sizes: Sizes) -> Self {
        let (items, memory) = Default::default();
        Self { b, graph, items, memory, sizes, streams: None, refused: None }
    }

    pub fn meta(&self, name: &str) -> Option<&'a TensorMeta> {
        self.graph.tensor_values.get(name)
    }

    fn is_complex(&self, name: &str) -> bool {
        self.meta(name).is_some_and(TensorMeta::is_complex)
    }

    /// Names a tensor that shares no memory.
    pub fn define(&mut self, name: &'a str, value: Value) -> View {
        let view = self.memory.fresh(value, self.meta(name));
        self.items.insert(name, Item::Tensor(view.clone()));
        view
    }

    pub fn item(&self, name: &str) -> Result<Item<'a>> {
        self.items.get(name).cloned().ok_or_else(|| error!(Model, "nothing provides '{name}'"))
    }

    /// What a name stands for now.
    pub fn read(&mut self, name: &str) -> Result<Arg<'a>> {
        let kind = if self.is_complex(name) { Arg::Complex } else { Arg::Tensor };
        match self.items.get_mut(name) {
            Some(Item::Tensor(view)) => self.memory.read(&mut self.b, view).map(kind),
            Some(Item::Other(arg)) => Ok(arg.clone()),
            None => bail!(Model, "nothing provides '{name}'"),
        }
    }

    pub fn argument(&mut self, argument: &'a Argument) -> Result<Arg<'a>> {
        let float = |number: &Float| match number {
            Float::Finite(number) => Ok(Arg::Float(*number)),
            Float::Spelled(text) => {
                text.parse().map(Arg::Float).map_err(|_| error!(Model, "'{text}' is no number"))
            }
        };
        let truth = |holds: bool| Arg::Bool(i64::from(holds).into());
        Ok(match argument {
            Argument::None(_) => Arg::None,
            Argument::Tensor(Named { name }) | Argument::Name(name) => self.read(name)?,
            Argument::Tensors(all) => {
                Arg::List(all.iter().map(|x| self.read(&x.name)).collect::<Result<_>>()?)
            }
            Argument::Int(number) => Arg::Int((*number).into()),
            Argument::Ints(all) => Arg::List(all.iter().map(|&x| Arg::Int(x.into())).collect()),
            Argument::Float(number) => float(number)?,
            Argument::Floats(all) => Arg::List(all.iter().map(float).collect::<Result<_>>()?),
            Argument::Bool(holds) => truth(*holds),
            Argument::Bools(all) => Arg::List(all.iter().copied().map(truth).collect()),
            Argument::Text(text) => Arg::Text(text),
            Argument::Type(_) => Arg::Type,
            Argument::One(inner) => self.argument(inner)?,
            Argument::List(all) => {
                Arg::List(all.iter().map(|x| self.argument(x)).collect::<Result<_>>()?)
            }
            Argument::Graph(subgraph) => Arg::Graph(&subgraph.graph),
            Argument::Other(_) => Arg::Other,
        })
    }

    pub fn nodes(&mut self) -> Result<()> {
        for node in &self.graph.nodes {
            self.b.set_origin(origin(node));
            let Err(error) = self.node(node) else { continue };
            let is_of_node = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Model);
            let Some(refused) = self.refused.as_mut().filter(|_| is_of_node) else {
                return Err(error.at(origin(node)));
            };
            refused.push((name(node).into(), error));
            if self.stand_in(node).is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the results of a node that is refused some value, so that the others can be tried.
    fn stand_in(&mut self, node: &'a Node) -> Option<()> {
        for name in node.outputs.iter().flat_map(Argument::names).flatten() {
            let TensorType { dtype, shape, .. } = self.recorded(self.meta(name)?)?;
            let value = zeros(&mut self.b, dtype, &shape).ok()?;
            self.define(name, value);
        }
        Some(())
    }

    fn recorded(&mut self, meta: &TensorMeta) -> Option<TensorType> {
        let parts = meta.is_complex().then(|| Size::from(2));
        Some(TensorType::new(
            meta.dtype().ok()?,
            self.all_sizes(&meta.sizes)?.into_iter().chain(parts),
        ))
    }

    pub fn all_sizes(&mut self, sizes: &[SymInt]) -> Option<Vec<Size>> {
        sizes.iter().map(|size| self.sizes.get(size)).collect()
    }

    fn node(&mut self, node: &'a Node) -> Result<()> {
        let names = Vec::from_iter(node.outputs.iter().flat_map(Argument::names));
        if control::exists(operator(node)) {
            return self.control(node, &names);
        }
        let Some(Operator { name, import, aliasing, in_place }) = ops::find(operator(node)) else {
            bail!(Unsupported, "the operator is not supported")
        };
        let mut arguments = Vec::new();
        for input in &node.inputs {
            arguments.push((input.name.as_str(), self.argument(&input.arg)?));
        }
        let types = names
            .iter()
            .map(|name| name.and_then(|x| self.meta(x)).map(TensorMeta::dtype).transpose());
        let mut types: Vec<Option<DType>> = types.collect::<Result<_>>()?;
        let tensor_at = |position: usize| match &node.inputs.get(position)?.arg {
            Argument::Tensor(Named { name }) => Some(name.as_str()),
            _ => None,
        };
        let named = |wanted: &str| tensor_at(node.inputs.iter().position(|x| x.name == wanted)?);
        if (in_place || named("out").is_some()) && ops::promotes(name) {
            types.iter_mut().flatten().for_each(|own| *own = self.working_type(*own, &arguments));
        }
        let mut first = tensor_at(0).and_then(|name| match self.items.get(name)? {
            Item::Tensor(view) => Some((view.clone(), self.meta(name))),
            Item::Other(_) => None,
        });
        if aliasing == Aliasing::Storage {
            first = first.map(|first| self.by_strides(first, &mut arguments)).transpose()?;
        } else if aliasing == Aliasing::Layout {
            let meta = first.as_ref().and_then(|(_, meta)| *meta);
            arguments.extend(
                self.layout(meta.ok_or_else(|| error!(Model, "the operand is not a tensor"))?)?,
            );
        }
        let is_copy =
            arguments.iter().any(|(name, arg)| *name == "copy" && arg.constant() == Some(1.0));
        self.streams = self.streams.map(|count| count + 1);
        let mut n = Call::new(name, arguments, types, self.streams);
        n.gives_complex = names.iter().flatten().any(|name| self.is_complex(name));
        let only = match n.is_complex() {
            true => ops::complex::import(&mut self.b, &mut n, import)?,
            false => import(&mut self.b, &mut n)?,
        };
        let target = if in_place {
            tensor_at(0)
        } else {
            named("out").filter(|_| n.optional("out").is_some() && !name.ends_with("_backward"))
        };
        n.check_read()?;
        for (argument, value) in std::mem::take(&mut n.writes) {
            named(argument).map(|name| self.write(name, value)).transpose()?;
        }
        let results = n.results.unwrap_or_else(|| vec![Arg::Tensor(only)]);
        let is_alone = names.is_empty() || names == [None];
        ensure!(is_alone || results.len() >= names.len(), Unsupported, "it has too many results");
        let mut operands = node.inputs.iter().map(|input| input.arg.names());
        let viewed = operands.find(|names| n.gives_views && matches!(names[..], [Some(_), ..]));
        for (position, (name, result)) in names.iter().zip(results).enumerate() {
            let Some(name) = *name else { continue };
            let Arg::Tensor(value) = result else {
                // A bare graph names only the results that it uses.
                let is_missed = self.refused.is_some() && matches!(result, Arg::None);
                ensure!(!is_missed, Unsupported, "one of its results is not supported");
                self.items.insert(name, Item::Other(result));
                continue;
            };
            if let Some(target) = target.filter(|_| aliasing == Aliasing::Never) {
                let view = self.write(target, value)?;
                self.items.insert(name, Item::Tensor(view));
                continue;
            }
            let value = self.as_recorded(name, value)?;
            let shared = first
                .as_ref()
                .filter(|(_, meta)| !is_copy && self.shares(aliasing, *meta, self.meta(name)));
            let shared =
                match viewed.as_ref().and_then(|all| self.items.get((*all.get(position)?)?)) {
                    Some(Item::Tensor(of)) => Some(of),
                    _ => shared.map(|(of, _)| of),
                };
            let view = shared.map(|of| self.memory.view(&self.b, of, value));
            let view = view.unwrap_or_else(|| self.memory.fresh(value, self.meta(name)));
            // An operator such as `unsqueeze_` changes which view its operand is.
            self.items
                .extend(target.into_iter().chain([name]).map(|x| (x, Item::Tensor(view.clone()))));
        }
        limits::check_nodes(self.b.nodes().len())
    }

    /// Gives a result the type that PyTorch recorded. Its spelling of each size is the simplest,
    /// since it knows the ranges of the symbols.
    pub fn as_recorded(&mut self, name: &str, mut value: Value) -> Result<Value> {
        let Some(meta) = self.meta(name) else { return Ok(value) };
        let parts = Vec::from_iter(meta.is_complex().then(|| Size::from(2)));
        if meta.sizes.is_empty() {
            value = self.b.reshape(value, &parts)?;
        }
        let mut shape = self.b.shape(value).to_vec();
        ensure!(
            shape.len() == meta.sizes.len() + parts.len(),
            Unsupported,
            "its result does not have PyTorch's rank"
        );
        for (own, recorded) in shape.iter_mut().zip(&meta.sizes) {
            match self.sizes.get(recorded) {
                Some(size) => *own = size,
                None => self.sizes.learn(recorded, own),
            }
        }
        let value =
            self.b.conform(value, &shape, "a size is not as it was when the model was traced")?;
        self.b.cast(value, meta.dtype()?)
    }

    /// An output as a tensor, unless it is `None` or a string.
    pub fn output(&mut self, output: &'a Argument) -> Result<Option<Value>> {
        match self.argument(output)? {
            Arg::None | Arg::Text(_) => Ok(None),
            Arg::Complex(parts) => Ok(Some(parts)),
            Arg::List(_) => bail!(Unsupported, "an output is a list"),
            other => {
                let dtype = other.dtype(&self.b)?;
                other.to(&mut self.b, dtype).map(Some)
            }
        }
    }
}
