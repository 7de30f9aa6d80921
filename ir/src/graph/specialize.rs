//! Fixing inputs to constants.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Builder, Change, Declared, Given, Graph, Op, Value};
use crate::{
    Atom, Bindings, Condition, Guard, Port, Result, Size, Tensor, TensorType, bail, ensure, error,
    list,
};

/// Checked values for some of a graph's inputs, and the sizes that they imply.
struct Checked<'a> {
    given: &'a Given<'a>,
    sizes: FxHashMap<Arc<str>, i64>,
}

impl<'a> Checked<'a> {
    fn new(ports: &[Port], given: &'a Given<'a>) -> Result<Self> {
        let checked = Self { given, sizes: given.sizes(ports) };
        let (mut own, mut shapes) = (Vec::new(), Vec::new());
        for (port, tensor) in ports.iter().filter_map(|x| Some((x, given.tensor(&x.name)?))) {
            let mut port = port.clone();
            // A size that other inputs decide cannot be checked yet.
            for (size, &value) in port.ty.shape.iter_mut().zip(tensor.shape()) {
                if checked.size(size).as_const().is_none() {
                    *size = value.into();
                }
            }
            own.push(port);
            shapes.push((tensor.dtype(), tensor.shape()));
        }
        Bindings::default().bind(&own, shapes.into_iter()).map(|()| checked)
    }

    fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.given.tensor(name)
    }

    fn size(&self, size: &Size) -> Size {
        size.substitute(&mut |atom| match atom {
            Atom::Symbol(name) => self.sizes.get(name).map(|&value| value.into()),
            _ => None,
        })
    }

    fn ty(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, ty.shape.iter().map(|size| self.size(size)))
    }
}

struct Fixing(Vec<(String, Tensor)>);

impl Change for Fixing {
    fn whole(&self, graph: &Graph) -> Result<Graph> {
        let given = Given::default().with(&self.0);
        graph.with_constants(&Checked::new(&graph.input_ports(), &given)?)
    }

    fn deferred(&self, stub: &Graph, declared: &mut Declared) -> Result<Graph> {
        let given = Given::default().with(&self.0);
        let checked = Checked::new(&stub.input_ports(), &given)?;
        declared.outputs.iter_mut().for_each(|port| port.ty = checked.ty(&port.ty));
        stub.with_constants(&checked)
    }

    fn fixed(&self) -> &[(String, Tensor)] {
        &self.0
    }
}

impl Graph {
    /// The graph with these inputs replaced by copies of the tensors, and the symbols in their
    /// shapes by numbers. A deferred graph stays so until they cover all that it waits for.
    pub fn specialize(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Self> {
        let mut fixed = Vec::<(String, Tensor)>::new();
        for (name, tensor) in inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor)) {
            if self.inputs.iter().all(|input| input.name != name) {
                let names = list(self.inputs.iter().map(|input| format!("'{}'", input.name)));
                bail!(Input, "the model has no input '{name}'; it has [{names}]");
            }
            let is_new = fixed.iter().all(|(own, _)| own != name);
            ensure!(is_new, Input, "input '{name}' is given twice");
            fixed.push((name.into(), tensor.copied()?));
        }
        self.settle(&Given::default().with(&fixed))?.changed(Arc::new(Fixing(fixed)))
    }

    /// Checks the types of the inputs that are given. A deferred graph leaves that to its variants.
    #[doc(hidden)]
    pub fn check_types(&self, given: &Given<'_>) -> Result<()> {
        if self.is_deferred() { Ok(()) } else { Checked::new(&self.input_ports(), given).map(drop) }
    }

    /// As [`Graph::check_types`], and if no input is missing also checks the guards that sizes decide.
    #[doc(hidden)]
    pub fn check_inputs(&self, given: &Given<'_>) -> Result<()> {
        let (ports, mut sizes) = (self.input_ports(), Bindings::default());
        let tensors = self.inputs.iter().map(|x| given.tensor(&x.name).or(x.default.as_ref()));
        let Some(tensors) = tensors.map(|x| x.cloned()).collect::<Option<Vec<_>>>() else {
            return self.check_types(given);
        };
        sizes.bind_tensors(&ports, &tensors)?;
        let guards = self.staged_guards().remove(&None).unwrap_or_default();
        guards.into_iter().try_for_each(|guard| sizes.check(guard, &ports))
    }

    fn with_constants(&self, given: &Checked<'_>) -> Result<Self> {
        let (mut b, mut copies) = (Builder::new(), FxHashMap::<Value, Value>::default());
        let (fixed, free): (Vec<_>, Vec<_>) =
            self.inputs.iter().partition(|input| given.tensor(&input.name).is_some());
        for input in free {
            b.set_origin(self[input.value].origin.clone());
            let ty = given.ty(&self[input.value].ty);
            let (default, lineage) = (input.default.clone(), input.lineage.clone());
            copies.insert(input.value, b.input_with(&input.name, ty, default, lineage)?);
        }
        for (input, tensor) in fixed.iter().filter_map(|x| Some((x, given.tensor(&x.name)?))) {
            b.set_origin(self[input.value].origin.clone());
            let constant = b.add(Op::Constant(tensor.clone()), &[])?;
            let shape = given.ty(&self[input.value].ty).shape;
            copies.insert(input.value, b.conform(constant, &shape, "a fixed input does not fit")?);
        }
        // Functions stay as they are, so the symbols that they inherit must still have values.
        let inherited = self.functions.values().flat_map(|function| &function.inherited);
        let mut kept: Vec<Arc<str>> =
            inherited.filter(|&symbol| given.sizes.contains_key(symbol)).cloned().collect();
        kept.sort_unstable();
        kept.dedup();
        if !kept.is_empty() {
            let values = kept.iter().map(|symbol| given.sizes[symbol].into()).collect();
            let values = b.add(Op::Sizes(values), &[])?;
            b.add(Op::Measure(kept), &[values])?;
        }
        let guards = self.staged_guards();
        let guard_after = |b: &mut Builder, stage: Option<Value>| {
            guards.get(&stage).into_iter().flatten().try_for_each(|&guard| {
                let Condition { left, right, .. } = &guard.condition;
                let (left, right) = (given.size(left), given.size(right));
                let condition = Condition { left, right, ..guard.condition.clone() };
                let added = b.guard(Guard { condition, ..guard.clone() });
                added.map_err(|error| error!(Input, "{}: {error}", guard.origin))
            })
        };
        guard_after(&mut b, None)?;
        for (value, node) in self.nodes().filter(|(_, node)| !matches!(node.op, Op::Input(_))) {
            let mut op = node.op.clone();
            op.sizes_mut().into_iter().for_each(|size| *size = given.size(size));
            if let Op::Control(_, results) = &mut op {
                results.iter_mut().for_each(|ty| *ty = given.ty(ty));
            }
            let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
            b.set_origin(node.origin.clone());
            let copy = b.add(op, &operands).and_then(|copy| {
                // Type inference and substitution may write the same size in different ways.
                b.conform(copy, &given.ty(&node.ty).shape, "a size has changed")
            });
            copies.insert(value, copy.map_err(|error| error.at(&node.origin))?);
            guard_after(&mut b, Some(value))?;
        }
        self.outputs.iter().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
        Ok(Self { functions: self.functions.clone(), ..b.finish_function()? })
    }
}
