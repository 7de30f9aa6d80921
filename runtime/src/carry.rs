//! Outputs that stay on the device, to be the next call's inputs.

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Address, Result, Tensor, TensorType};

use crate::Machine;
use crate::frame::Shape;
use crate::memory::Region;

/// The values that one sequence of calls carries. It must be dropped before its machine.
///
/// A call writes only where the current values are not, and they are replaced only once it has
/// succeeded. So a failed call changes nothing. An update in place waits until only a fault of the
/// device itself can fail the call; if one does, the values are forgotten.
pub struct Carried {
    pub(crate) links: Vec<Link>,
    /// The position of the link that feeds each input.
    feeders: FxHashMap<usize, usize>,
}

/// One output, and the input that it feeds.
pub(crate) struct Link {
    pub output: usize,
    pub input: usize,
    /// The axis along which the output extends the input, if it does.
    pub axis: Option<usize>,
    /// Whether the output may overwrite the input.
    pub overwrites: bool,
    /// How long a growing value is expected to get.
    pub expected: usize,
    /// The value, once there is one, and its memory.
    pub held: Option<Extent>,
    pub current: Region,
    /// What the running call is making, in `spare` unless it fits after the value.
    pub next: Extent,
    pub in_place: bool,
    pub spare: Region,
}

/// The shape of a value, and how long its growing axis could be in the same memory.
#[derive(Clone, Default)]
pub(crate) struct Extent {
    pub shape: Shape,
    pub capacity: usize,
}

impl Link {
    /// Makes what the call has made the current value.
    pub fn commit(&mut self) {
        self.held = Some(self.next.clone());
        if !self.in_place {
            std::mem::swap(&mut self.current, &mut self.spare);
            if self.axis.is_some() || self.overwrites {
                // The memory was outgrown, or no second copy is needed.
                self.spare = Region::default();
            }
        }
    }
}

impl Carried {
    /// Starts with no values. Each pair is the position of an output and of the input that it feeds,
    /// which have the same element type and rank; no position comes twice.
    pub fn new(machine: &Machine, pairs: &[(usize, usize)]) -> Self {
        let updates: FxHashSet<_> = machine.program.main().updates.iter().collect();
        let appends = machine.program.main().appends.iter();
        let axes: FxHashMap<_, _> = appends.map(|x| ((x.output, x.input), x.axis)).collect();
        let links = pairs.iter().map(|&(output, input)| {
            let axis = axes.get(&(output, input)).copied();
            let (held, current, next, spare) = Default::default();
            let overwrites = updates.contains(&(output, input));
            let (expected, in_place) = (0, false);
            Link { output, input, axis, overwrites, expected, held, current, next, in_place, spare }
        });
        let feeders = pairs.iter().map(|&(_, input)| input).zip(0..).collect();
        Self { links: links.collect(), feeders }
    }

    /// Whether an output of one type may feed an input of another. Each call checks the sizes.
    pub fn fits(from: &TensorType, to: &TensorType) -> bool {
        let mut sizes = from.shape.iter().zip(&to.shape);
        (from.dtype, from.rank()) == (to.dtype, to.rank())
            && sizes.all(|(a, b)| a == b || a.as_const().is_none() || b.as_const().is_none())
    }

    fn feeder(&self, input: usize) -> Option<&Link> {
        self.feeders.get(&input).map(|&link| &self.links[link])
    }

    /// Whether an output feeds the input at this position.
    pub fn feeds(&self, input: usize) -> bool {
        self.feeder(input).is_some()
    }

    /// Whether there is a value for the input at this position.
    pub fn holds(&self, input: usize) -> bool {
        self.feeder(input).is_some_and(|link| link.held.is_some())
    }

    /// Forgets the values.
    pub fn clear(&mut self) {
        self.links.iter_mut().for_each(|link| link.held = None);
    }

    /// Makes the next move of a growing value give it room for just this length, if that is enough.
    pub fn expect(&mut self, length: usize) {
        self.links.iter_mut().for_each(|link| link.expected = length);
    }

    /// Shortens the values where they lie, if each grows in place and is at least this long.
    /// Otherwise it changes nothing, and returns false.
    pub fn truncate(&mut self, length: usize) -> bool {
        let lengths = self.links.iter_mut().map(|link| {
            Some(&mut link.held.as_mut()?.shape[link.axis?]).filter(|own| **own >= length)
        });
        let lengths = lengths.collect::<Option<Vec<_>>>();
        lengths.map(|all| all.into_iter().for_each(|own| *own = length)).is_some()
    }

    /// Replaces the values for the inputs at these positions, which are carried and of the right
    /// types. If it fails, nothing has changed.
    ///
    /// # Safety
    /// `machine` must be the one that these values are for.
    pub unsafe fn upload(&mut self, machine: &Machine, values: &[(usize, &Tensor)]) -> Result<()> {
        let mut fresh = FxHashMap::default();
        for &(input, tensor) in values {
            let region = Region::new(machine.device(), tensor.bytes().len())?;
            machine.with_worker(|worker| {
                // SAFETY: the region was just given that many bytes.
                unsafe { worker.queue.write(region.address(), tensor.bytes()) }?;
                worker.queue.finish().map(drop)
            })?;
            tensor.release_pages();
            fresh.insert(input, (region, tensor.shape()));
        }
        for link in &mut self.links {
            if let Some((region, shape)) = fresh.remove(&link.input) {
                let capacity = link.axis.map_or(0, |axis| shape[axis]);
                (link.current, link.held) =
                    (region, Some(Extent { shape: shape.into(), capacity }));
            }
        }
        Ok(())
    }

    /// A copy, on the host, of the value for the input at this position.
    ///
    /// # Safety
    /// `machine` must be the one that made the value.
    pub unsafe fn download(&self, machine: &Machine, input: usize) -> Result<Option<Tensor>> {
        let link = self.feeder(input);
        let Some((link, Extent { shape, capacity })) =
            link.and_then(|l| Some((l, l.held.as_ref()?)))
        else {
            return Ok(None);
        };
        let dtype = machine.program.main().inputs[input].ty.dtype;
        let copy = |bytes: &mut [u8]| {
            // Each run of the growing axis is followed by its spare room.
            let (run, stride) = link.axis.map_or((bytes.len(), 0), |axis| {
                let step = shape[axis + 1..].iter().product::<usize>() * dtype.bytes();
                (shape[axis] * step, capacity * step)
            });
            machine.with_worker(|worker| {
                bytes.chunks_mut(run.max(1)).enumerate().try_for_each(|(position, run)| {
                    let from = link.current.address() + (position * stride) as Address;
                    // SAFETY: the memory was sized for this shape at this capacity.
                    unsafe { worker.queue.read(run, from) }
                })
            })
        };
        Tensor::from_fill(dtype, shape, copy).map(Some)
    }
}
