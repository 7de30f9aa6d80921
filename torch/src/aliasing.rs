//! Which results share memory, as the strides that PyTorch records tell, and updates in place.

use tenfuse_ir::{DType, Result, Value, bail, error};
use tenfuse_ops::promote::{Standing, promoted};
use tenfuse_ops::{rank, strided};

use crate::argument::Arg;
use crate::import::{Importer, Item};
use crate::memory::View;
use crate::ops::Aliasing;
use crate::schema::TensorMeta;

impl<'a> Importer<'a> {
    /// Gives a tensor, and all that share its memory, a new value.
    pub(crate) fn write(&mut self, name: &str, new: Value) -> Result<View> {
        let Some(Item::Tensor(view)) = self.items.get_mut(name) else {
            bail!(Model, "'{name}' is not a tensor")
        };
        let (b, old) = {
            let old = self.memory.read(&mut self.b, view)?;
            (&mut self.b, old)
        };
        let ty = b[old].ty.clone();
        let new = if ty.rank() == 0 { b.reshape(new, &[])? } else { new };
        let new = b.cast(new, ty.dtype)?;
        let new = b.conform(new, &ty.shape, "an update in place changes the shape")?;
        self.memory.write(b, view, new).map(|()| view.clone())
    }

    /// The type in which arithmetic is done, when its result goes into a tensor of type `own`.
    pub(crate) fn working_type(&self, own: DType, arguments: &[(&str, Arg<'_>)]) -> DType {
        let mut ranked = Vec::new();
        for (_, arg) in arguments {
            match *arg {
                Arg::Tensor(x) if rank(&self.b, x) > 0 => {
                    ranked.push((self.b.dtype(x), Standing::Tensor));
                }
                Arg::Tensor(x) => ranked.push((self.b.dtype(x), Standing::Scalar)),
                Arg::Complex(_) => return own,
                _ => {}
            }
        }
        let is_alike = |x: &DType| x.is_float() == own.is_float() && x.bytes() > own.bytes();
        promoted(&ranked).ok().filter(|x| own != DType::Bool && is_alike(x)).unwrap_or(own)
    }

    /// Whether a result shares the memory of the first operand.
    pub(crate) fn shares(
        &mut self,
        aliasing: Aliasing,
        from: Option<&TensorMeta>,
        to: Option<&TensorMeta>,
    ) -> bool {
        let mut is_row_major = |meta: Option<&TensorMeta>| {
            let order = meta.and_then(|meta| self.order(meta));
            order.is_some_and(|order| order.is_sorted())
        };
        match aliasing {
            Aliasing::Never | Aliasing::Layout => false,
            Aliasing::Always | Aliasing::Storage => true,
            // A copy would be row-major, and a row-major view comes only from a row-major tensor.
            Aliasing::IfItCan => is_row_major(from) || !is_row_major(to),
            Aliasing::IfUnchanged => from.zip(to).is_some_and(|(from, to)| {
                from.dtype == to.dtype
                    && self.all_sizes(&from.strides) == self.all_sizes(&to.strides)
            }),
        }
    }

    /// The axes longer than 1, from the outermost in memory, if the tensor has no gaps or overlaps.
    fn order(&mut self, meta: &TensorMeta) -> Option<Vec<usize>> {
        strided::dense_order(&self.all_sizes(&meta.sizes)?, &self.all_sizes(&meta.strides)?)
    }

    /// The arguments that tell an operator how PyTorch lays out a tensor.
    pub(crate) fn layout(&mut self, meta: &TensorMeta) -> Result<[(&'a str, Arg<'a>); 2]> {
        let known = self.all_sizes(&meta.strides).zip(self.sizes.get(&meta.storage_offset));
        let (strides, offset) =
            known.ok_or_else(|| error!(Unsupported, "the strides are not known"))?;
        Ok([
            ("own_strides", Arg::List(strides.into_iter().map(Arg::Int).collect())),
            ("own_offset", Arg::Int(offset)),
        ])
    }

    /// Replaces the first argument by its whole storage, and adds where that and the argument lie.
    pub(crate) fn by_strides(
        &mut self,
        (view, meta): (View, Option<&'a TensorMeta>),
        arguments: &mut Vec<(&'a str, Arg<'a>)>,
    ) -> Result<(View, Option<&'a TensorMeta>)> {
        let (mut whole, layout) = self.memory.whole(&view);
        let (meta, layout) =
            meta.zip(layout).ok_or_else(|| error!(Unsupported, "the strides are not known"))?;
        arguments[0].1 = Arg::Tensor(self.memory.read(&mut self.b, &mut whole)?);
        let [_, (_, offset)] = self.layout(meta)?;
        arguments.extend(self.layout(layout)?.into_iter().chain([("view_offset", offset)]));
        Ok((whole, Some(layout)))
    }
}
