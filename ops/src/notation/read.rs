//! Reading a tensor at subscripts that are affine in the indices.

use super::indices::{Indices, Lifted, factors, union};
use crate::prelude::*;

/// A tensor with a subscript for each axis. All of them are within range.
#[derive(Clone)]
pub(super) struct Read {
    pub data: Value,
    pub subscripts: Vec<Size>,
}

/// What must not be negative for a subscript to be within an axis: at its start, and at its end.
pub(super) fn bounds(subscript: &Size, size: &Size) -> [Size; 2] {
    [subscript.clone(), size - 1 - subscript]
}

/// An axis is not padded further than this.
const MOST_PADDING: i64 = 1 << 20;

/// How far an axis must be padded, before and after, to hold an affine subscript.
///
/// A read that a `where` guards has `facts` for each way in which it is used. The axis is padded where
/// those show that what is read is not used. If they leave that open, there is no answer, and each
/// position must be checked. Otherwise the subscript is required to fit.
pub(super) fn overhang(
    b: &mut Builder,
    all: &Indices,
    (subscript, size): (&Size, &Size),
    facts: Option<&[Vec<Size>]>,
    place: &str,
) -> Result<Option<(Size, Size)>> {
    let [before, after] = bounds(subscript, size).map(|bound| {
        let (Some([least, _]), Some([low, high]), Some(terms)) =
            (all.range(&bound), all.range(subscript), factors(&bound))
        else {
            bail!(Internal, "{subscript} is not affine")
        };
        let any: Size = terms.iter().map(|&(index, _)| all.extent(index).minimum(1)).product();
        let never_fits = least.at_most(-1) && any != 0;
        if let Some(ways) = facts.filter(|_| !least.is_nonnegative()) {
            let proves = |fact: &Size| all.holds(&(&bound - fact));
            if ways.iter().all(|facts| facts.iter().any(proves)) {
                return Ok((!least.at_most(-MOST_PADDING)).then(|| (-least).maximum(0)));
            }
            // A fact bears on the bound if both fall as some index moves.
            let falls = |(index, factor): &(usize, Size)| (*index, factor.at_most(0));
            let mut others = ways.iter().flatten().filter_map(factors).flatten();
            if never_fits || others.any(|other| terms.iter().any(|own| falls(own) == falls(&other)))
            {
                return Ok(None);
            }
        }
        let complaint =
            format!("the index of {place} runs from {low} to {high}, which is out of range");
        if never_fits {
            bail!(Model, "{complaint}; pad the tensor, or choose with `where` on the index");
        }
        b.require(Condition::at_most(0, least * any), &complaint).map(|()| Some(Size::ZERO))
    });
    Ok(before?.zip(after?))
}

/// Indices that together step evenly along an axis. The first is the outermost.
struct Run {
    indices: Vec<usize>,
    len: Size,
    step: Size,
}

/// The runs of a subscript whose factors are all positive. `i * n + j` is one if `j` runs up to `n`.
fn runs(all: &Indices, terms: Vec<(usize, Size)>) -> Vec<Run> {
    let single = |(index, step)| Run { indices: vec![index], len: all.extent(index).clone(), step };
    let mut runs: Vec<Run> = terms.into_iter().map(single).collect();
    loop {
        let mut pairs = (0..runs.len()).flat_map(|a| (0..runs.len()).map(move |b| (a, b)));
        let tile =
            |&(a, b): &(usize, usize)| a != b && runs[a].step == &runs[b].step * &runs[b].len;
        let Some((outer, inner)) = pairs.find(tile) else { return runs };
        let indices = [&runs[outer].indices[..], &runs[inner].indices].concat();
        let (len, step) = (&runs[outer].len * &runs[inner].len, runs[inner].step.clone());
        runs[outer] = Run { indices, len, step };
        runs.remove(inner);
    }
}

impl Read {
    /// The elements as a view, unless an index steps by a size that is not a constant.
    pub fn view(&self, b: &mut Builder, all: &Indices) -> Result<Option<Lifted>> {
        let terms: Option<Vec<_>> = self.subscripts.iter().map(factors).collect();
        let Some(terms) = terms else { return Ok(None) };
        let used: Vec<usize> = terms.iter().flatten().map(|&(index, _)| index).collect();
        let indices = union([&used[..]]);
        if all.extents(&indices).contains(&Size::ZERO) {
            let value = zeros(b, b.dtype(self.data), &all.extents(&indices))?;
            return Ok(Some(Lifted { value, indices }));
        }
        if indices.len() < used.len() {
            // An index on several axes, as on a diagonal, takes even steps through the elements.
            let sizes = self.subscripts.iter().zip(b.shape(self.data));
            let position = sizes.fold(Size::ZERO, |outer, (at, size)| outer * size + at);
            return Self { data: flat(b, self.data)?, subscripts: vec![position] }.view(b, all);
        }

        // The indices along each axis of `x`.
        let (mut x, mut labels) = (self.data, vec![Vec::new(); terms.len()]);
        let mut backwards = Vec::new();
        for (axis, mut terms) in terms.into_iter().enumerate() {
            for (index, factor) in terms.iter_mut().filter(|(_, factor)| factor.at_most(0)) {
                backwards.push(*index);
                *factor = -&*factor;
            }
            let runs = runs(all, terms);
            let step = |run: &Run| run.step.as_usize().filter(|&step| step <= i32::MAX as usize);
            let steps: Option<Vec<usize>> = runs.iter().map(step).collect();
            let (Some(steps), Some([low, high])) = (steps, all.range(&self.subscripts[axis]))
            else {
                return Ok(None);
            };
            for Run { len, .. } in runs.iter().filter(|_| runs.len() > 1) {
                let complaint = "a subscript that slides, as `i + r` does, has an empty index";
                b.require(Condition::at_most(1, len), complaint)?;
            }
            let span = match &runs[..] {
                [only] => Span::new(low, &only.len).step_by(steps[0] as i64),
                _ => Span::new(&low, high - &low + 1),
            };
            x = b.slice(x, axis, span)?;
            for at in (1..runs.len()).rev() {
                let stride = if at == 1 { steps[0] } else { 1 };
                let window = WindowSpec::new(axis, runs[at].len.clone(), stride, steps[at]);
                x = b.add(Op::Window(window), &[x])?;
                labels.push(runs[at].indices.clone());
            }
            labels[axis] = runs.first().map_or(Vec::new(), |run| run.indices.clone());
        }
        let indices = labels.concat();
        let mut value = b.reshape(x, &all.extents(&indices))?;
        for (axis, _) in indices.iter().enumerate().filter(|(_, at)| backwards.contains(at)) {
            value = reversed(b, value, axis)?;
        }
        Ok(Some(Lifted { value, indices }))
    }
}
