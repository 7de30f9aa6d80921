//! Branches and loops as If and Loop, calls inlined, and the sizes that depend on data.

use std::sync::Arc;

use tenfuse_ir::graph::Control;
use tenfuse_ir::{DType, Graph, Op, Result, Size, Value, bail, ensure, error};

use super::net::{Attribute, Block, Id, Port, Sheet};
use super::scope::Scope;

/// Protobuf's readers stop at 100 levels of messages, and a subgraph takes three.
const DEPTH: usize = 30;

fn port(id: Id, shape: &[Size]) -> Port {
    Port { name: String::new(), id, shape: shape.to_vec() }
}

impl<'a> Scope<'a> {
    /// The value of a symbol that a barrier binds.
    pub fn symbol(&mut self, symbol: &Arc<str>) -> Result<Id> {
        let binder = self.binders.get(symbol).copied().flatten();
        let binder = binder.ok_or_else(|| error!(Internal, "nothing gives {symbol} a value"))?;
        self.at(binder, |this, binder| {
            let (node, size) = (this.b[binder].clone(), Size::symbol(symbol));
            match &node.op {
                Op::Measure(symbols)
                    if let Some(at) = symbols.iter().position(|own| own == symbol) =>
                {
                    Ok(this.n.op("Gather", &[this.full(node.inputs[0]), this.n.axes(&[at])]))
                }
                Op::Control(_, types)
                    if let Some((result, axis)) =
                        types.iter().enumerate().find_map(|(result, ty)| {
                            Some((result, ty.shape.iter().position(|own| *own == size)?))
                        }) =>
                {
                    let result = this.results_of(binder)?[result];
                    Ok(this.dimension(result, axis))
                }
                _ => bail!(Internal, "it does not give {symbol} a value"),
            }
        })
    }

    pub fn result(&mut self, control: Value, position: usize) -> Result<Id> {
        let id = self.results_of(control)?[position];
        match &self.b[control].op {
            // If a loop never runs, a runtime knows only the constant sizes of what it collects.
            Op::Control(Control::Loop { carried, .. }, types)
                if position >= *carried
                    && types[position].shape[1..].iter().any(|x| x.as_const().is_none()) =>
            {
                let operands = [id, self.sizes(&types[position].shape)?];
                Ok(self.n.op_with("Reshape", &operands, &[("allowzero", Attribute::Int(1))]))
            }
            _ => Ok(id),
        }
    }

    fn results_of(&mut self, value: Value) -> Result<&[Id]> {
        if !self.results.contains_key(&value) {
            let results = self.control(value)?;
            self.results.insert(value, results);
        }
        Ok(&self.results[&value])
    }

    fn control(&self, value: Value) -> Result<Vec<Id>> {
        let node = &self.b[value];
        let Op::Control(control, types) = &node.op else { bail!(Internal, "it has no results") };
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.full(input)));
        let dtypes = Vec::from_iter(types.iter().map(|ty| ty.dtype));
        Ok(match control {
            Control::CustomGradient(_) => operands,
            Control::Call(name) => self.call(name, self.n.clone(), &operands)?,
            Control::If(then, otherwise) => {
                let branch =
                    |name| self.subgraph(name, Sheet::open(self.n.net), Vec::new(), &operands[1..]);
                let branches =
                    [("then_branch", branch(then)?), ("else_branch", branch(otherwise)?)];
                self.n.node("If", &operands[..1], &branches, &dtypes)
            }
            Control::Loop { body, carried } => {
                let (sheet, function) = (Sheet::open(self.n.net), self.function_named(body)?);
                let mut inputs =
                    Vec::from([DType::I64, DType::Bool].map(|x| port(sheet.argument(x), &[])));
                for input in &function.inputs()[..*carried] {
                    let ty = &function[input.value].ty;
                    inputs.push(port(sheet.argument(ty.dtype), &ty.shape));
                }
                let (given, fixed) = operands.split_at(1 + carried);
                let arguments =
                    Vec::from_iter(inputs[2..].iter().map(|x| x.id).chain(fixed.iter().copied()));
                let body = self.subgraph(body, sheet, inputs, &arguments)?;
                self.n.node("Loop", &[&[Id::ABSENT], given].concat(), &[("body", body)], &dtypes)
            }
            _ => bail!(Unsupported, "ONNX cannot express this {}", control.name()),
        })
    }

    fn function_named(&self, name: &Arc<str>) -> Result<&'a Graph> {
        self.root
            .functions()
            .get(name)
            .ok_or_else(|| error!(Internal, "there is no function '{name}'"))
    }

    fn subgraph(
        &self,
        name: &Arc<str>,
        sheet: Sheet<'a>,
        inputs: Vec<Port>,
        arguments: &[Id],
    ) -> Result<Attribute> {
        let (function, results) =
            (self.function_named(name)?, self.call(name, sheet.clone(), arguments)?);
        let outputs = function.outputs().iter().zip(results);
        let outputs = outputs.map(|(output, id)| port(id, function.shape(output.value))).collect();
        Ok(sheet.close(Block { inputs, outputs }))
    }

    /// Writes a function's nodes on a sheet.
    fn call(&self, name: &Arc<str>, sheet: Sheet<'a>, arguments: &[Id]) -> Result<Vec<Id>> {
        let recurs = self.callers.contains(name);
        ensure!(
            !recurs,
            Unsupported,
            "function '{name}' calls itself, which ONNX cannot express; use a loop"
        );
        ensure!(
            self.callers.len() < DEPTH,
            Unsupported,
            "in ONNX, functions cannot nest more than {DEPTH} deep"
        );
        let function = self.function_named(name)?;
        let inherited = function.inherited().iter().map(|symbol| self.size(&Size::symbol(symbol)));
        let inherited: Vec<Id> = inherited.collect::<Result<_>>()?;
        let callers = [&self.callers[..], std::slice::from_ref(name)].concat();
        Scope::new(self.root, function, sheet, callers).write(arguments, &inherited)
    }
}
