//! The traces in progress on this thread.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{Builder, DType, Error, Op, Result, Value, bail, error};
use tenfuse_ops::notation::Notation;
use tenfuse_ops::random::Source;

use crate::names::Names;
use crate::parameter;
use crate::var::{Repr, Var};

thread_local! {
    /// The last is the current one. A traced function may itself call `trace`.
    static TRACES: RefCell<Vec<Trace>> = const { RefCell::new(Vec::new()) };
}

/// A value of some scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    scope: u64,
    value: Value,
}

/// The graph, or one of its functions, under construction.
pub(crate) struct Scope {
    id: u64,
    pub builder: Builder,
    /// The values of the enclosing scope that are this one's last inputs.
    pub captured: Vec<Value>,
    captures: FxHashMap<Value, Value>,
    pub weights: Weights,
    pub role: Role,
    /// What chooses its random numbers, once it has needed any.
    pub draw: Option<Value>,
}

/// How often a scope's nodes run, each time that those around it do.
pub(crate) enum Role {
    Once,
    /// In each iteration of a loop, which has this counter.
    Counted(Value),
    /// For each value of some indices.
    Indexed(Notation),
}

impl Scope {
    pub fn new(builder: Builder) -> Self {
        static SCOPES: AtomicU64 = AtomicU64::new(0);
        let id = SCOPES.fetch_add(1, Ordering::Relaxed);
        let (captures, weights) = Default::default();
        Self { id, builder, captured: Vec::new(), captures, weights, role: Role::Once, draw: None }
    }

    pub fn var(&self, value: Value) -> Var {
        Var(Repr::Node(Place { scope: self.id, value }, Arc::new(self.builder[value].ty.clone())))
    }

    /// The value of the enclosing scope that an input stands for.
    pub fn outer(&self, input: Value) -> Option<Value> {
        self.captured.iter().copied().find(|outer| self.captures[outer] == input)
    }

    /// The input through which this scope sees a value of the enclosing one.
    pub fn capture(&mut self, outer: &Builder, value: Value) -> Result<Value> {
        if let Some(&input) = self.captures.get(&value) {
            return Ok(input);
        }
        let name = format!("captured{}", self.captured.len());
        let input = self.builder.input(&name, outer[value].ty.clone(), None)?;
        self.captured.push(value);
        self.captures.insert(value, input);
        Ok(input)
    }
}

/// The one node of each weight in a scope. Each function has its own, so that it can be folded and packed.
#[derive(Default)]
pub(crate) struct Weights(FxHashMap<Arc<str>, Value>);

impl Weights {
    pub fn add(&mut self, b: &mut Builder, weight: Op) -> Result<Value> {
        let Op::Weight { name, .. } = &weight else { return b.add(weight, &[]) };
        match self.0.entry(name.clone()) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(place) => Ok(*place.insert(b.add(weight, &[])?)),
        }
    }
}

/// The operation in progress, which may be spelled with others.
#[derive(Default)]
pub(crate) struct Step {
    pub depth: usize,
    /// The first error within it.
    pub failure: Option<Error>,
    /// The file and line to report, if its caller is not written in Rust.
    pub site: Option<(String, u32)>,
}

#[derive(Default)]
pub(crate) struct Trace {
    /// The graph, and then the functions that are open within it. It is never empty.
    pub scopes: Vec<Scope>,
    pub names: Names,
    /// The path of each module that is running.
    pub paths: Vec<String>,
    pub step: Step,
    pub failure: Option<Error>,
    /// How many streams of random numbers are taken.
    streams: u64,
}

impl Trace {
    pub fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("a trace has its graph's scope")
    }

    pub fn builder(&mut self) -> &mut Builder {
        &mut self.scope().builder
    }

    /// Random numbers that no other operation gets, and that differ in each call and each iteration.
    pub fn source(&mut self) -> Result<Source> {
        let mut draw = self.scopes[0].builder.draw()?;
        for level in 1..self.scopes.len() {
            let (outer, inner) = self.scopes.split_at_mut(level);
            let (outer, scope) = (&outer[level - 1].builder, &mut inner[0]);
            draw = match (scope.draw, scope.capture(outer, draw)?, &scope.role) {
                (Some(own), ..) | (_, own, Role::Once) => own,
                (_, draw, &Role::Counted(counter)) => scope.builder.subdraw(draw, counter)?,
                (_, _, Role::Indexed(_)) => {
                    bail!(
                        Unsupported,
                        "make random numbers outside of index notation, and index them"
                    )
                }
            };
            scope.draw = Some(draw);
        }
        self.streams += 1;
        Ok(Source { draw, stream: self.streams })
    }

    /// The value of `var` in the innermost scope.
    pub fn value(&mut self, var: &Var) -> Result<Value> {
        match &var.0 {
            Repr::Node(place, _) => {
                let home = self.scopes.iter().position(|scope| scope.id == place.scope);
                let home = home.ok_or_else(|| {
                    error!(Model, "{var} belongs to another trace, or to a body that has ended")
                })?;
                (home + 1..self.scopes.len()).try_fold(place.value, |value, level| {
                    let (outer, inner) = self.scopes.split_at_mut(level);
                    inner[0].capture(&outer[level - 1].builder, value)
                })
            }
            Repr::Number(number) => Ok(self.builder().scalar(number.cast(var.dtype()?))),
            Repr::Size(size) => self.builder().size_value(size, DType::I64),
            Repr::Constant(tensor) => self.builder().add(Op::Constant(tensor.clone()), &[]),
            Repr::Parameter(parameter) => {
                let (name, tensor) = self.names.weight(parameter)?;
                let (role, mut lineage) = (parameter.role(), Lineage::default());
                lineage.buffer =
                    matches!(role, parameter::Role::Buffer | parameter::Role::Transient);
                let Scope { builder, weights, .. } = self.scope();
                weights.add(
                    builder,
                    Op::weight_with(name, tensor, role == parameter::Role::Trainable, lineage),
                )
            }
            Repr::Failed(error) => Err(error.clone()),
        }
    }
}

/// Gives access to the current trace. `work` must not call an operation.
pub(crate) fn with_trace<T>(work: impl FnOnce(&mut Trace) -> Result<T>) -> Result<T> {
    TRACES.with_borrow_mut(|traces| match traces.last_mut() {
        Some(trace) => work(trace),
        None => Err(error!(Input, "operations and modules work only within a traced function")),
    })
}

/// Runs `work` with a new trace as the current one, and then gives that trace.
pub(crate) fn tracing<T>(builder: Builder, work: impl FnOnce() -> T) -> (T, Trace) {
    /// Drops the trace if `work` panics.
    struct Unwind(usize);

    impl Drop for Unwind {
        fn drop(&mut self) {
            TRACES.with_borrow_mut(|traces| traces.truncate(self.0));
        }
    }

    let _unwind = Unwind(TRACES.with_borrow(Vec::len));
    let paths = builder.origin().sources().iter().map(|source| source.name.to_string()).collect();
    let trace = Trace { scopes: vec![Scope::new(builder)], paths, ..Trace::default() };
    TRACES.with_borrow_mut(|traces| traces.push(trace));
    let result = work();
    (result, TRACES.with_borrow_mut(Vec::pop).expect("it was pushed above"))
}
