//! Turning an anchor and its size arguments into a call of a contraction routine.

use std::ffi::c_void;

use serde::{Deserialize, Serialize};
use tenfuse_ir::kernel::{self, Coding, Operand};
use tenfuse_ir::{Result, Size, unlisted};

use super::{Arguments, Call, KernelFn, Workspace};
use crate::simd::{LINE, prefetch};
use crate::{
    Attention, BlockMatmul, Conv, Epilogue, Error, Filter, IntegerConv, IntegerMatmul, Integers,
    Matmul, Matrices, Rows, Sink, Tensor4, Tile, Weights,
};

/// The hardware does not prefetch rows that are both short and far apart. A short row has at most
/// this many floats.
const NARROW_TILE: usize = 4 * LINE;
/// Rows that are far apart have at least this many floats between their starts.
const FAR_ROWS: usize = 1024;

/// A buffer indexed like the result of a contraction, as [`Rows`] is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowsPlan {
    /// The buffer argument.
    pub buffer: usize,
    /// The index of the first element.
    pub offset: Size,
    /// The distance between flattened batch indices.
    pub batch_stride: Size,
    /// The distance between rows.
    pub row_stride: Size,
}

/// The part of an epilogue that runs in registers, as [`Epilogue`] describes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EpiloguePlan {
    /// One value for each column; its strides are 0.
    pub bias: Option<RowsPlan>,
    /// One value for each element.
    pub residual: Option<RowsPlan>,
    /// The lower and upper bounds.
    pub clamp: Option<(f32, f32)>,
    /// Where the result goes. Without it, the kernel's function takes the tiles.
    pub store: Option<RowsPlan>,
    /// If `store` has adjacent rows, how many each of its matrices has. Its `row_stride` is then
    /// the distance between columns.
    pub transposed: Option<Size>,
    /// Memory that the function reads or writes. The first two are prefetched for each tile.
    pub touched: Vec<RowsPlan>,
}

/// An attention kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttentionPlan {
    /// The extents of the kernel's axes.
    pub domain: Vec<Size>,
    /// The operands.
    pub anchor: kernel::Attention,
    /// Where the result goes.
    pub out: Operand,
}

impl Filter {
    /// Describes a convolution with `out_channels` results, given how to evaluate its sizes.
    pub fn of<E>(
        conv: &kernel::Conv,
        out_channels: &Size,
        count: impl Fn(&Size) -> Result<usize, E>,
    ) -> Result<Self, E> {
        Ok(Self {
            in_channels: count(&conv.channels)?,
            out_channels: count(out_channels)?,
            groups: conv.groups,
            kernel: [count(&conv.window[0])?, count(&conv.window[1])?],
            strides: conv.strides,
            dilations: conv.dilations,
        })
    }
}

/// A generated epilogue, with what to prefetch for it.
struct Consumer<'a> {
    function: KernelFn,
    arguments: &'a Arguments,
    touched: [Option<Rows<*const f32>>; 2],
}

/// Hands a tile to a [`Consumer`], and prefetches the memory that it will touch. Generated code has
/// no prefetch instruction, and by itself would wait longer for its stores than it computes.
unsafe extern "C" fn consume(consumer: *const c_void, tile: *const Tile) {
    // SAFETY: `with_epilogue` passes a consumer, and the routine a tile, that outlive this call.
    let (consumer, at) = unsafe { (&*consumer.cast::<Consumer<'_>>(), &*tile) };
    let fetch = |first_row: i64| {
        let apart = |rows: &&Rows<_>| rows.row_stride.unsigned_abs() >= FAR_ROWS;
        for rows in consumer.touched.iter().flatten().filter(apart) {
            let corner = at.batch as isize * rows.batch_stride + at.column as isize;
            for row in first_row..first_row + at.rows {
                let start = rows.data.wrapping_offset(corner + row as isize * rows.row_stride);
                (0..at.columns as usize)
                    .step_by(LINE)
                    .for_each(|at| prefetch(start.wrapping_add(at)));
            }
        }
    };
    let narrow = at.columns as usize <= NARROW_TILE;
    if narrow {
        fetch(at.row);
    }
    // SAFETY: the function was generated for these arguments and for such tiles.
    unsafe { (consumer.function)(consumer.arguments.as_ptr(), tile.cast()) }
    if narrow {
        // The next tile is most often the one below.
        fetch(at.row + at.rows);
    }
}

impl Call<'_> {
    fn element(&self, buffer: usize, offset: &Size) -> Result<*const f32> {
        Ok((self.launch.buffers[buffer] as *const f32).wrapping_offset(self.signed(offset)?))
    }

    fn pair(&self, sizes: &[Size]) -> Result<[usize; 2]> {
        Ok([self.count(&sizes[0])?, self.count(&sizes[1])?])
    }

    fn rows(&self, plan: Option<&RowsPlan>) -> Result<Option<Rows<*const f32>>> {
        let Some(plan) = plan else { return Ok(None) };
        Ok(Some(Rows {
            data: self.element(plan.buffer, &plan.offset)?,
            batch_stride: self.signed(&plan.batch_stride)?,
            row_stride: self.signed(&plan.row_stride)?,
        }))
    }

    /// Calls `run` with the epilogue that a plan describes.
    fn with_epilogue(
        &self,
        plan: &EpiloguePlan,
        run: impl FnOnce(&Epilogue) -> Result<(), Error>,
    ) -> Result<()> {
        let consumer;
        let sink = match self.rows(plan.store.as_ref())? {
            Some(Rows { data, batch_stride, row_stride }) => {
                let to = Rows { data: data.cast_mut(), batch_stride, row_stride };
                if let Some(height) = &plan.transposed {
                    Sink::Transposed { to, height: self.count(height)?, isa: self.isa }
                } else {
                    Sink::Store(to)
                }
            }
            None => {
                let touched = [self.rows(plan.touched.first())?, self.rows(plan.touched.get(1))?];
                consumer =
                    Consumer { function: self.function()?, arguments: self.arguments, touched };
                Sink::Call { function: consume, context: std::ptr::from_ref(&consumer).cast() }
            }
        };
        Ok(run(&Epilogue {
            bias: self.rows(plan.bias.as_ref())?.map(|bias| bias.data),
            residual: self.rows(plan.residual.as_ref())?,
            clamp: plan.clamp,
            sink,
        })?)
    }

    /// Views an operand whose evaluated strides are `strides`.
    pub(super) fn matrices<'a>(
        &self,
        operand: &Operand,
        strides: &'a [isize],
    ) -> Result<Matrices<'a>> {
        let (batch_strides, within) = strides.split_at(strides.len() - 2);
        let data = self.element(operand.buffer, &operand.offset)?;
        Ok(Matrices { data, batch_strides, row_stride: within[0], column_stride: within[1] })
    }

    fn tensor(&self, operand: &Operand) -> Result<Tensor4> {
        let mut strides = [0; 4];
        for (stride, size) in strides.iter_mut().zip(&operand.strides) {
            *stride = self.signed(size)?;
        }
        Ok(Tensor4 { data: self.element(operand.buffer, &operand.offset)?, strides })
    }

    fn integers<'a>(
        &self,
        of: &Operand,
        strides: &'a [isize],
        signed: bool,
    ) -> Result<Integers<'a>> {
        let start = self.launch.buffers[of.buffer] as *const u8;
        Ok(Integers { data: start.wrapping_offset(self.signed(&of.offset)?), strides, signed })
    }

    /// A convolution of these operands. Without `weights`, they are packed.
    fn conv<T>(
        &self,
        domain: &[Size],
        conv: &kernel::Conv,
        input: T,
        weights: Option<T>,
    ) -> Result<Conv<T>> {
        Ok(Conv {
            filter: Filter::of(conv, &domain[3], |size| self.count(size))?,
            images: self.count(&domain[0])?,
            input_size: self.pair(&conv.image)?,
            output_size: self.pair(&domain[1..])?,
            pad_before: self.pair(&conv.padding)?,
            input,
            weights: weights.map_or_else(|| self.packed(&conv.weights), Weights::Strided),
        })
    }

    fn packed<T>(&self, operand: &Operand) -> Weights<T> {
        Weights::Packed(self.launch.buffers[operand.buffer] as *const u8)
    }
}

// Each routine below has the contract of `tenfuse_ir::Queue::launch`.
impl Workspace {
    /// Evaluates the extents and the operands' strides. Returns whether there is anything to do.
    pub(super) fn evaluate<'a>(
        &mut self,
        domain: &[Size],
        operands: impl IntoIterator<Item = &'a Operand>,
        call: &Call<'_>,
    ) -> Result<bool> {
        self.extents.clear();
        self.strides.clear();
        for extent in domain {
            self.extents.push(call.count(extent)?);
        }
        for stride in operands.into_iter().flat_map(|operand| &operand.strides) {
            self.strides.push(call.signed(stride)?);
        }
        Ok(!self.extents.contains(&0))
    }

    pub(super) unsafe fn matmul(
        &mut self,
        domain: &[Size],
        anchor: &kernel::MatMul,
        packed: bool,
        doubles: bool,
        epilogue: &EpiloguePlan,
        call: &Call<'_>,
    ) -> Result<()> {
        let kernel::MatMul { a, b, depth, coding, .. } = anchor;
        if !self.evaluate(domain, anchor.operands(), call)? {
            return Ok(());
        }
        if let Some(coding) = coding {
            // SAFETY: the caller's promise.
            return unsafe { self.coded_matmul(anchor, coding, packed, epilogue, call) };
        }
        let (batch, within) = self.extents.split_at(domain.len() - 2);
        let (of_a, of_b) = self.strides.split_at(domain.len());
        let matrices = |operand: &Operand, strides| -> Result<_> {
            let mut matrices = call.matrices(operand, strides)?;
            if doubles {
                let start = call.launch.buffers[operand.buffer] as *const f64;
                matrices.data = start.wrapping_offset(call.signed(&operand.offset)?).cast();
            }
            Ok(matrices)
        };
        let op = Matmul {
            batch,
            m: within[0],
            n: within[1],
            k: call.count(depth)?,
            a: matrices(a, of_a)?,
            b: if packed { call.packed(b) } else { Weights::Strided(matrices(b, of_b)?) },
        };
        call.with_epilogue(epilogue, |epilogue| {
            // SAFETY: the descriptors address what the kernel does, which the caller vouches for.
            unsafe {
                match doubles {
                    true => crate::double_matmul(&mut self.context, &op, epilogue.sink),
                    false => crate::matmul(&mut self.context, &op, epilogue),
                }
            }
        })
    }

    /// The rest of [`Self::matmul`] for quantised operands, whose strides have been evaluated.
    #[deny(clippy::wildcard_enum_match_arm)]
    unsafe fn coded_matmul(
        &mut self,
        kernel::MatMul { a, b, depth, .. }: &kernel::MatMul,
        coding: &Coding,
        packed: bool,
        epilogue: &EpiloguePlan,
        call: &Call<'_>,
    ) -> Result<()> {
        let rank = self.extents.len();
        let (batch, within) = self.extents.split_at(rank - 2);
        let (m, n, k) = (within[0], within[1], call.count(depth)?);
        let strides = |position: usize| &self.strides[position * rank..][..rank];
        let address = |operand: &Operand| call.launch.buffers[operand.buffer] as *const u8;
        match coding {
            Coding::Integers { signed, zeros } => {
                let integers = |operand: &Operand, position: usize| {
                    call.integers(operand, strides(position), signed[position % 2])
                };
                let (a, zeros) =
                    (integers(a, 0)?, [integers(&zeros[0], 2)?, integers(&zeros[1], 3)?]);
                let b = if packed { call.packed(b) } else { Weights::Strided(integers(b, 1)?) };
                let op = IntegerMatmul { batch, m, n, k, a, b, zeros };
                call.with_epilogue(epilogue, |epilogue| {
                    // SAFETY: the descriptors address what the kernel does.
                    unsafe { crate::integer_matmul(&mut self.context, &op, epilogue.sink) }
                })
            }
            Coding::Blocks { scale, zero, .. } | Coding::Codes { scale, zero, .. } => {
                let spec = coding.blocks().expect("both codings have a format");
                let (codes, scales, zeros) =
                    (address(b), address(scale), zero.as_ref().map(address));
                let a = call.matrices(a, strides(0))?;
                let op = BlockMatmul { m, n, k, a, spec, codes, scales, zeros };
                call.with_epilogue(epilogue, |epilogue| {
                    // SAFETY: as above, and the target packs every constant of such a product.
                    unsafe { crate::block_matmul(&mut self.context, &op, epilogue) }
                })
            }
            other => unlisted(other),
        }
    }

    pub(super) unsafe fn conv(
        &mut self,
        domain: &[Size],
        conv: &kernel::Conv,
        packed: bool,
        epilogue: &EpiloguePlan,
        call: &Call<'_>,
    ) -> Result<()> {
        if !self.evaluate(domain, conv.operands(), call)? {
            return Ok(());
        }
        if let Some(Coding::Integers { signed, zeros }) = conv.coding.as_deref() {
            let integers = |operand: &Operand, position: usize| {
                call.integers(operand, &self.strides[4 * position..][..4], signed[position % 2])
            };
            let weights = (!packed).then(|| integers(&conv.weights, 1)).transpose()?;
            let op = IntegerConv {
                conv: call.conv(domain, conv, integers(&conv.input, 0)?, weights)?,
                zeros: [integers(&zeros[0], 2)?, integers(&zeros[1], 3)?],
            };
            return call.with_epilogue(epilogue, |epilogue| {
                // SAFETY: the descriptors address what the kernel does.
                unsafe { crate::integer_conv(&mut self.context, &op, epilogue.sink) }
            });
        }
        let weights = (!packed).then(|| call.tensor(&conv.weights)).transpose()?;
        let op = call.conv(domain, conv, call.tensor(&conv.input)?, weights)?;
        call.with_epilogue(epilogue, |epilogue| {
            // SAFETY: the descriptors address what the kernel does, which the caller vouches for.
            unsafe { crate::conv(&mut self.context, &op, epilogue) }
        })
    }

    /// With the gradient of its result and that result's rows and columns, it runs backwards.
    pub(super) unsafe fn attention(
        &mut self,
        plan: &AttentionPlan,
        backward: Option<(&Operand, &[Size; 2])>,
        call: &Call<'_>,
    ) -> Result<()> {
        let AttentionPlan { domain, anchor, out } = plan;
        let operands = [&anchor.query, &anchor.key, &anchor.value, out];
        let further = anchor.mask.iter().chain(backward.map(|(gradient, _)| gradient));
        if !self.evaluate(domain, operands.into_iter().chain(further), call)? {
            return Ok(());
        }
        let rank = domain.len();
        let view = |operand, at: usize| call.matrices(operand, &self.strides[at * rank..][..rank]);
        let (batch, within) = self.extents.split_at(rank - 2);
        let [queries, value_depth] =
            backward.map_or(Ok([within[0], within[1]]), |(_, sizes)| call.pair(sizes))?;
        let op = Attention {
            batch,
            queries,
            keys: call.count(&anchor.keys)?,
            depth: call.count(&anchor.depth)?,
            value_depth,
            scale: anchor.scale.0 as f32,
            zero_nan: anchor.zero_nan,
            q: view(&anchor.query, 0)?,
            k: view(&anchor.key, 1)?,
            v: view(&anchor.value, 2)?,
            out: view(out, 3)?,
            mask: anchor.mask.as_ref().map(|mask| view(mask, 4)).transpose()?,
        };
        let after_mask = 4 + usize::from(op.mask.is_some());
        let gradient = backward.map(|(gradient, _)| view(gradient, after_mask)).transpose()?;
        // SAFETY: the descriptor addresses what the kernel does, which the caller vouches for.
        Ok(unsafe {
            match gradient {
                Some(gradient) => crate::attention_gradient(&mut self.context, &op, gradient),
                None => crate::attention(&mut self.context, &op),
            }
        }?)
    }
}
