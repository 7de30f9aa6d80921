//! Operands that describe sizes but may depend on data. What is known of them stays static, entry
//! by entry, and the rest is measured when the model runs.

use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    BinaryOp, Builder, DType, Graph, Op, Result, Size, UnaryOp, Value, error, limits,
};
use tenfuse_ops::measure_all;
use tenfuse_ops::view::BEYOND;

use super::folder::{Folder, SMALL};
use super::ratio::{Ratio, whole};

/// One element of an operand.
#[derive(Clone)]
pub(crate) enum Entry {
    Known(Ratio),
    /// A rank-0 value.
    Data(Value),
}

impl Entry {
    /// Its value as a rank-0 i64, within [`BEYOND`].
    pub fn integer(&self, b: &mut Builder) -> Result<Value> {
        let value = match self {
            Self::Known(ratio) => b.size_value(&whole(ratio)?, DType::I64)?,
            Self::Data(value) => b.cast(*value, DType::I64)?,
        };
        let raised = b.binary_with(BinaryOp::Max, value, -BEYOND as f64)?;
        b.binary_with(BinaryOp::Min, raised, BEYOND as f64)
    }
}

fn unreshaped(graph: &Graph, mut value: Value) -> Value {
    while matches!(graph[value].op, Op::Reshape(_)) {
        value = graph[value].inputs[0];
    }
    value
}

impl Folder {
    /// The elements of a value, of which there must be a fixed number, or else a key.
    pub fn entries(&mut self, b: &mut Builder, value: Value) -> Result<Vec<Entry>> {
        let (mut entries, mut pending) = (Vec::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if let Some(known) = self.known(b, next)? {
                limits::check_list(b[next].ty.count().as_usize().unwrap_or(usize::MAX))?;
                let ratios = known
                    .ratios()
                    .ok_or_else(|| error!(Model, "an operand cannot describe sizes"))?;
                entries.extend(ratios.into_iter().map(Entry::Known));
                continue;
            }
            let (ty, next) = (b[next].ty.clone(), unreshaped(b, next));
            let count = self.demand_size(b, &ty.count())?;
            let count = count.map(|count| count as usize).filter(|&count| count <= SMALL);
            let count = count.ok_or_else(|| {
                error!(Unsupported, "the operand {ty} must be short and of a fixed length")
            })?;
            if b[next].op == Op::Concat(0) && count > 0 {
                pending.extend(b[next].inputs.iter().rev());
            } else if count == 1 {
                entries.push(Entry::Data(b.reshape(next, &[])?));
            } else {
                let vector = b.reshape(next, &[count.into()])?;
                for position in 0..count {
                    let element = b.slice(vector, 0, Span::new(position, 1))?;
                    entries.push(Entry::Data(b.reshape(element, &[])?));
                }
            }
        }
        Ok(entries)
    }

    /// The elements of a value as sizes. A call fails if one that depends on data is negative.
    pub fn sizes(&mut self, b: &mut Builder, value: Value) -> Result<Vec<Size>> {
        // One value has one symbol wherever it is used, so that its uses are known to be equal.
        let key = unreshaped(b, value);
        if let Some(sizes) = self.measured.get(&key) {
            return Ok(sizes.clone());
        }
        let entries = self.entries(b, value)?;
        let data = entries.iter().filter_map(|entry| match entry {
            Entry::Data(value) if !self.measured.contains_key(&unreshaped(b, *value)) => {
                Some(*value)
            }
            _ => None,
        });
        let data: Vec<Value> = data.collect();
        for (value, size) in data.iter().zip(measure_all(b, &data)?) {
            self.measured.insert(unreshaped(b, *value), vec![size]);
        }
        let sizes = entries.iter().map(|entry| match entry {
            Entry::Known(ratio) => whole(ratio),
            Entry::Data(value) => Ok(self.measured[&unreshaped(b, *value)][0].clone()),
        });
        let sizes: Vec<Size> = sizes.collect::<Result<_>>()?;
        if !data.is_empty() {
            self.measured.insert(key, sizes.clone());
        }
        Ok(sizes)
    }

    /// As [`Folder::sizes`] for numbers of either sign, each the difference of two symbols.
    pub fn signed_sizes(&mut self, b: &mut Builder, value: Value) -> Result<Vec<Size>> {
        let (entries, mut parts) = (self.entries(b, value)?, Vec::new());
        for entry in entries.iter().filter(|entry| matches!(entry, Entry::Data(_))) {
            let value = entry.integer(b)?;
            for signed in [value, b.unary(UnaryOp::Neg, value)?] {
                parts.push(b.binary_with(BinaryOp::Max, signed, 0.0)?);
            }
        }
        let mut parts = measure_all(b, &parts)?.into_iter();
        let sizes = entries.iter().map(|entry| match entry {
            Entry::Known(ratio) => whole(ratio),
            Entry::Data(_) => {
                Ok(parts.next().unwrap_or_default() - parts.next().unwrap_or_default())
            }
        });
        sizes.collect()
    }
}
