//! Sums of products, as matrix products and convolutions.

use tenfuse_ir::graph::ConvSpec;

use super::indices::{Indices, Lifted, factors, union};
use super::read::Read;
use crate::einsum::{Labelled, sum_of_products};
use crate::prelude::*;

/// The most image axes that the routines for convolution take.
const MOST_WINDOWS: usize = 3;

/// A rank-0 factor, and what it reads if that is all it does.
pub(super) struct Factor {
    pub lifted: Lifted,
    pub read: Option<Read>,
}

impl Factor {
    fn is_windowed(&self) -> bool {
        let mut subscripts = self.read.iter().flat_map(|read| &read.subscripts);
        subscripts.any(|subscript| factors(subscript).is_some_and(|terms| terms.len() > 1))
    }

    fn is_within(&self, other: &Self) -> bool {
        self.lifted.indices.iter().all(|index| other.lifted.indices.contains(index))
    }
}

/// The sum of the factors' product over some indices, unless that is a plain reduction.
pub(super) fn contract(
    b: &mut Builder,
    all: &mut Indices,
    mut factors: Vec<Factor>,
    summed: &[usize],
) -> Result<Option<Lifted>> {
    // A half type may not hold the product of some of the factors.
    let dtype = b.dtype(factors[0].lifted.value);
    if factors.len() > 2 && dtype.is_half() {
        for Factor { lifted, read } in &mut factors {
            lifted.value = b.cast(lifted.value, dtype.computed())?;
            read.iter_mut()
                .try_for_each(|x| b.cast(x.data, dtype.computed()).map(|y| x.data = y))?;
        }
        let Some(Lifted { value, indices }) = contract(b, all, factors, summed)? else {
            return Ok(None);
        };
        return Ok(Some(Lifted { value: b.cast(value, dtype)?, indices }));
    }
    while let Some((from, into)) = absorbable(&factors) {
        let indices = factors[into].lifted.indices.clone();
        let (x, y) = (factors[into].lifted.value, factors[from].lifted.aligned(b, all, &indices)?);
        let lifted = Lifted { value: b.binary(BinaryOp::Mul, x, y)?, indices };
        factors[into] = Factor { lifted, read: None };
        factors.remove(from);
    }
    let mut indices = union(factors.iter().map(|factor| &factor.lifted.indices[..]));
    let is_empty = all.extents(&indices).contains(&Size::ZERO);
    if factors.len() < 2 || is_empty || !summed.iter().all(|index| indices.contains(index)) {
        return Ok(None);
    }
    if let [x, y] = &factors[..] {
        for (image, filter) in [(x, y), (y, x)] {
            let read = image.read.as_ref().filter(|_| image.is_windowed());
            if let Some(conv) = read.and_then(|read| Conv::find(read, &filter.lifted, summed)) {
                return conv.spell(b, all, &filter.lifted);
            }
        }
    }
    indices.retain(|index| !summed.contains(index));
    let operands = factors
        .into_iter()
        .map(|Factor { lifted, .. }| Labelled { value: lifted.value, labels: lifted.indices });
    Ok(Some(Lifted { value: sum_of_products(b, operands.collect(), &indices)?, indices }))
}

/// A factor that is best multiplied into another, which has all its indices. The last two stay apart
/// unless they have the same ones, since a matrix times a vector has a routine too.
fn absorbable(factors: &[Factor]) -> Option<(usize, usize)> {
    let pairs = (0..factors.len()).flat_map(|a| (0..factors.len()).map(move |b| (a, b)));
    let pairs = pairs.filter(|&(from, into)| {
        let (x, y) = (&factors[from], &factors[into]);
        let pays = factors.len() > 2 || x.lifted.indices.is_empty() || y.is_within(x);
        from != into && x.is_within(y) && pays
    });
    pairs.min_by_key(|&(_, into)| (factors[into].is_windowed(), factors[into].lifted.indices.len()))
}

/// An image axis, whose subscript is `start + output * stride + tap * dilation`.
struct Slide {
    axis: usize,
    output: usize,
    stride: usize,
    tap: usize,
    dilation: i64,
}

/// The part that each index has in a convolution.
#[derive(Default)]
struct Conv<'a> {
    image: Option<&'a Read>,
    batch: Vec<usize>,
    groups: Vec<usize>,
    channels: Vec<usize>,
    filters: Vec<usize>,
    slides: Vec<Slide>,
}

impl<'a> Conv<'a> {
    fn find(image: &'a Read, filter: &Lifted, summed: &[usize]) -> Option<Self> {
        let (mut conv, mut seen) = (Self { image: Some(image), ..Self::default() }, Vec::new());
        let role = |index: &usize| (filter.indices.contains(index), summed.contains(index));
        for (axis, subscript) in image.subscripts.iter().enumerate() {
            let mut terms = factors(subscript)?;
            seen.extend(terms.iter().map(|&(index, _)| index));
            terms.sort_by_key(|(index, _)| role(index));
            if let [(output, stride), (tap, dilation)] = &terms[..]
                && (role(output), role(tap)) == ((false, false), (true, true))
            {
                let (stride, dilation) = (stride.as_usize()?, dilation.as_const()?);
                conv.slides.push(Slide { axis, output: *output, stride, tap: *tap, dilation });
                continue;
            }
            for (index, _) in terms {
                match role(&index) {
                    (false, false) => conv.batch.push(index),
                    (true, false) => conv.groups.push(index),
                    (true, true) => conv.channels.push(index),
                    (false, true) => return None,
                }
            }
        }
        conv.filters = filter.indices.iter().copied().filter(|at| !seen.contains(at)).collect();
        let fits = (1..=MOST_WINDOWS).contains(&conv.slides.len())
            && union([&seen[..]]).len() == seen.len()
            && conv.filters.iter().all(|index| !summed.contains(index));
        fits.then_some(conv)
    }

    fn spell(&self, b: &mut Builder, all: &mut Indices, filter: &Lifted) -> Result<Option<Lifted>> {
        let count =
            |all: &Indices, indices: &[usize]| all.extents(indices).iter().product::<Size>();
        let (Some(image), Some(groups @ 1..)) = (self.image, count(all, &self.groups).as_usize())
        else {
            return Ok(None);
        };
        // Each image axis is read whole, by an index of its own.
        let (mut image, mut pixels) = (image.clone(), Vec::new());
        let padding = self.unpad(b, all, &mut image);
        for Slide { axis, .. } in &self.slides {
            let whole = || Some([Size::ZERO, &b.shape(image.data)[*axis] - 1]);
            let range =
                if padding.is_some() { whole() } else { all.range(&image.subscripts[*axis]) };
            let Some([low, high]) = range else { return Ok(None) };
            pixels.push(all.add(high - &low + 1));
            image.subscripts[*axis] = low + all.size(pixels[pixels.len() - 1]);
        }
        let Some(image) = image.view(b, all)? else { return Ok(None) };
        let (outputs, taps): (Vec<_>, Vec<_>) =
            self.slides.iter().map(|x| (x.output, x.tap)).unzip();
        let mut arranged = |x: &Lifted, first: &[usize], second: &[usize], rest: &[usize]| {
            let x = x.aligned(b, all, &[first, second, rest].concat())?;
            b.reshape(x, &[vec![count(all, first), count(all, second)], all.extents(rest)].concat())
        };
        let inputs = [&self.groups[..], &self.channels].concat();
        let results = [&self.groups[..], &self.filters].concat();
        let x = arranged(&image, &self.batch, &inputs, &pixels)?;
        let mut weights = arranged(filter, &results, &self.channels, &taps)?;
        for (axis, _) in (2..).zip(&self.slides).filter(|(_, slide)| slide.dilation < 0) {
            weights = reversed(b, weights, axis)?;
        }
        let steps = self.slides.iter().map(|x| (x.stride, x.dilation.unsigned_abs() as usize));
        let (strides, dilations) = steps.unzip();
        let padding = padding.unwrap_or_else(|| vec![Default::default(); taps.len()]);
        let mut y =
            b.add(Op::Conv(ConvSpec::new(padding, strides, dilations, groups)), &[x, weights])?;
        for (axis, &output) in (2..).zip(&outputs) {
            y = b.slice(y, axis, Span::new(0, all.extent(output)))?;
        }
        let indices = [&self.batch[..], &results, &outputs].concat();
        Ok(Some(Lifted { value: b.reshape(y, &all.extents(&indices))?, indices }))
    }

    /// If the image is padded with zeros along its sliding axes, and the windows cover all of that, takes
    /// the padding off and gives it. The routine then pads as it reads.
    fn unpad(&self, b: &Builder, all: &Indices, image: &mut Read) -> Option<Vec<(Size, Size)>> {
        let (Op::Pad(padding), &[inner, fill]) = (&b[image.data].op, &b[image.data].inputs[..])
        else {
            return None;
        };
        let fits = |(axis, (before, after)): (usize, &(Size, Size))| {
            let Some(slide) = self.slides.iter().find(|slide| slide.axis == axis) else {
                return *before == 0 && *after == 0;
            };
            all.range(&image.subscripts[axis]).is_some_and(|[low, high]| {
                low == 0 && b.shape(image.data)[axis].at_most(high + slide.stride)
            })
        };
        let is_zero = |fill: Value| b.splat(fill).is_some_and(|fill| fill.bits() == 0);
        (is_zero(fill) && padding.iter().enumerate().all(fits)).then(|| {
            image.data = inner;
            self.slides.iter().map(|slide| padding[slide.axis].clone()).collect()
        })
    }
}
