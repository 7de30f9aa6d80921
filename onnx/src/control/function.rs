//! Making a subgraph a function, and passing it what it captures.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Atom, Builder, Result, Size, TensorType, Value};

use tenfuse_ops::steps::{constant_chain, copy_constant};

use crate::fold::{Folder, Want};
use crate::import::{Importer, Named};
use crate::keys;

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
