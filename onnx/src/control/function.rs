//! Making a subgraph a function, and passing it what it captures.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Atom, Builder, Op, Result, Size, TensorType, Value};

use crate::fold::Folder;
use crate::import::{Importer, Named};
use crate::keys::{self, Want};

/// A function under construction, while another has the importer's attention.
pub(super) struct Part {
    pub builder: Builder,
    pub folder: Folder,
    /// The outer value of each input that is a capture.
    pub origins: FxHashMap<Value, Value>,
}

/// The outer values that subgraphs read.
pub(super) struct Captures<'a> {
    pub named: Named<'a>,
    /// Those that are passed as arguments. The others are constants, and are copied.
    pub passed: Vec<Value>,
}

/// The views and casts that lead from a constant or sizes to a value, if that is all it is.
fn constant_chain(b: &Builder, value: Value) -> Option<Vec<Value>> {
    let mut chain = vec![value];
    loop {
        let node = &b[*chain.last()?];
        match node.op {
            Op::Constant(_) | Op::Weight { .. } | Op::Sizes(_) | Op::Iota(_) => return Some(chain),
            _ if node.op.is_view() || matches!(node.op, Op::Cast(_)) => chain.push(node.inputs[0]),
            _ => return None,
        }
    }
}

/// A copy, within a function, of an outer value that has a [`constant_chain`].
pub(crate) fn copy_constant(
    outer: &Builder,
    value: Value,
    into: &mut Builder,
) -> Result<Option<Value>> {
    let mut chain = constant_chain(outer, value).unwrap_or_default().into_iter().rev();
    chain.try_fold(None, |operand: Option<Value>, step| {
        into.add(outer[step].op.clone(), operand.as_slice()).map(Some)
    })
}

impl<'a> Importer<'a> {
    pub(super) fn captures(&self, named: Named<'a>) -> Result<Captures<'a>> {
        let mut passed = Vec::from_iter(self.folder.draw);
        let mut seen = FxHashSet::from_iter(self.folder.draw);
        for (_, item) in &named {
            item.map(&mut |value| {
                if seen.insert(value) && constant_chain(&self.builder, value).is_none() {
                    passed.push(value);
                }
                Ok(value)
            })?;
        }
        Ok(Captures { named, passed })
    }

    /// Starts a function whose inputs have these types and then those of the captures.
    pub(super) fn open(
        &self,
        mut b: Builder,
        types: &[TensorType],
        captures: &Captures<'a>,
    ) -> Result<(Part, Vec<Value>, Named<'a>)> {
        let outer = &self.builder;
        b.set_origin(outer.origin().clone());
        let mut inputs = Vec::new();
        for ty in types.iter().chain(captures.passed.iter().map(|&value| &outer[value].ty)) {
            inputs.push(b.input(&format!("argument{}", inputs.len()), ty.clone(), None)?);
        }
        let passed: FxHashMap<Value, Value> =
            captures.passed.iter().copied().zip(inputs.split_off(types.len())).collect();
        let mut inside =
            |value| Ok(copy_constant(outer, value, &mut b)?.unwrap_or_else(|| passed[&value]));
        let named = captures.named.iter().map(|(name, item)| Ok((*name, item.map(&mut inside)?)));
        let named = named.collect::<Result<_>>()?;
        let mut folder = self.folder.inner();
        folder.draw = self.folder.draw.map(|draw| passed[&draw]);
        let origins = passed.iter().map(|(&outer, &inner)| (inner, outer)).collect();
        Ok((Part { builder: b, folder, origins }, inputs, named))
    }

    /// Imports into a function. What that fails for want of is wanted here in its turn.
    pub(super) fn within<T>(
        &mut self,
        part: &mut Part,
        import: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut swap = |this: &mut Self| {
            std::mem::swap(&mut this.builder, &mut part.builder);
            std::mem::swap(&mut this.folder, &mut part.folder);
        };
        swap(self);
        let result = import(self);
        swap(self);
        let wants = keys::sources(&part.builder, std::mem::take(&mut part.folder.wants));
        let outer = wants.into_iter().flatten().map(|want| match want {
            Want::Value(input) => part.origins.get(&input).copied().map(Want::Value),
            size => Some(size),
        });
        self.folder.wants = outer.collect::<Option<_>>().unwrap_or_default();
        result
    }

    pub(super) fn close(
        &mut self,
        mut part: Part,
        role: &str,
        outputs: &[Value],
    ) -> Result<Arc<str>> {
        for (position, &value) in outputs.iter().enumerate() {
            part.builder.output(&format!("result{position}"), value)?;
        }
        let name = self.names.function(role);
        self.builder.define(&name, part.builder.finish_function()?)?;
        Ok(name)
    }

    /// A type from within a function as the caller can spell it: with new symbols for the sizes that
    /// only the function knows, or that `other` disagrees about.
    pub(super) fn outside(&mut self, mut ty: TensorType, other: &TensorType) -> TensorType {
        let known = self.builder.symbols();
        for (size, other) in ty.shape.iter_mut().zip(&other.shape) {
            let is_local =
                |atom: &Atom| matches!(atom, Atom::Symbol(name) if !known.contains(name));
            if size != other || size.any(&mut |atom| is_local(atom)) {
                *size = Size::symbol(&self.builder.fresh_symbol());
            }
        }
        ty
    }
}
