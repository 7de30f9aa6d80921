//! Non-maximum suppression.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tenfuse_ir::Device;

use super::Operand;
use super::element::{Element, F32, I64};
use super::select::{Key, Sorter};
use super::work::{Parts, share, sift, vectorised};

/// The kept boxes that a candidate is compared with at once.
const LANES: usize = 32;
/// How many candidates the threads compare, in parallel, with the boxes that were kept before the
/// batch began.
const BATCH: usize = 128;

/// The low corner, the high one, and the area.
type Bounds = [f32; 5];

/// As [`tenfuse_ir::Op::Suppress`], for a result whose lines may be cut short.
pub(super) fn suppress(
    device: &dyn Device,
    boxes: &Operand<'_>,
    rest: &[&[u8]],
    shape: &[usize],
    output: &mut [u8],
) {
    let (classes, room, count) = (shape[1], shape[2], boxes.shape[1]);
    let (corners, scores) = (F32::all(boxes.bytes).as_chunks().0, F32::all(rest[0]));
    let most = usize::try_from(I64::all(rest[1])[0].get()).unwrap_or(0).min(room);
    let [overlap, floor] = [2, 3].map(|operand| F32::all(rest[operand])[0].get());
    let output = Parts::new(output.as_chunks_mut().0);
    share(device, shape[0] * classes, count, &|lines| {
        let mut kept = Kept { blocks: Vec::new(), len: 0, overlap };
        let (mut narrow, mut wide) = (Sorter::<u32>::default(), Sorter::<u64>::default());
        for line in lines {
            // SAFETY: tasks have different lines.
            let output = unsafe { output.part(line * room, room) };
            output.fill([0xff; 8]);
            let line = Line {
                device,
                corners: &corners[line / classes * count..][..count],
                scores: &scores[line * count..][..count],
                floor,
            };
            match u32::try_from(count) {
                Ok(_) => line.choose(&mut narrow, &mut kept, &mut output[..most]),
                Err(_) => line.choose(&mut wide, &mut kept, &mut output[..most]),
            }
        }
    });
}

/// The boxes of one picture, with their scores for one class.
struct Line<'a> {
    device: &'a dyn Device,
    corners: &'a [[F32; 4]],
    scores: &'a [F32],
    floor: f32,
}

impl Line<'_> {
    fn choose<K: Key>(&self, sorter: &mut Sorter<K>, kept: &mut Kept, output: &mut [[u8; 8]]) {
        let (entries, floor) = (&mut sorter.entries, self.floor);
        entries.clear();
        vectorised(
            #[inline(always)]
            || {
                let enter = |at, score: F32| entries.push(K::of(!score.rank()).at(at));
                sift(self.scores, |score| score.get() > floor, enter);
            },
        );
        sorter.sort(usize::MAX);
        kept.clear();
        let bounds = |entry: K::Entry| {
            let [top, left, bottom, right] =
                self.corners[K::position(entry) as usize].map(F32::get);
            [top, left, bottom, right, (bottom - top) * (right - left)]
        };
        for batch in sorter.entries.chunks(BATCH) {
            let (settled, hidden) = (kept.len / LANES, [const { AtomicBool::new(false) }; BATCH]);
            share(self.device, batch.len(), settled * LANES, &|own| {
                for index in own {
                    hidden[index].store(kept.hide(0..settled, bounds(batch[index])), Relaxed);
                }
            });
            for (&entry, hidden) in batch.iter().zip(&hidden) {
                let Some(slot) = output.get_mut(kept.len) else { return };
                if !hidden.load(Relaxed) && !kept.hide(settled..kept.blocks.len(), bounds(entry)) {
                    *slot = K::position(entry).to_le_bytes();
                    kept.push(bounds(entry));
                }
            }
        }
    }
}

/// The boxes kept so far, with each of their numbers side by side. Spare lanes hold empty boxes.
struct Kept {
    blocks: Vec<[[f32; LANES]; 5]>,
    len: usize,
    overlap: f32,
}

impl Kept {
    fn clear(&mut self) {
        self.blocks.clear();
        self.len = 0;
    }

    fn push(&mut self, bounds: Bounds) {
        self.blocks.resize(self.len / LANES + 1, [[0.0; LANES]; 5]);
        for (lanes, number) in self.blocks[self.len / LANES].iter_mut().zip(bounds) {
            lanes[self.len % LANES] = number;
        }
        self.len += 1;
    }

    /// Whether a box in these blocks overlaps `own` by too much.
    fn hide(&self, blocks: std::ops::Range<usize>, own: Bounds) -> bool {
        let overlap = self.overlap;
        if overlap < 0.0 {
            // With a negative threshold, even boxes that do not meet suppress each other. So the
            // empty boxes in spare lanes must be left out, and NaN corners compared exactly. With
            // any other threshold neither matters, since such a box makes every ratio NaN or 0.
            return (blocks.start * LANES..self.len.min(blocks.end * LANES)).any(|index| {
                let other = self.blocks[index / LANES].map(|lanes| lanes[index % LANES]);
                ratio(other, own, f32::min, f32::max) > overlap
            });
        }
        vectorised(
            #[inline(always)]
            move || {
                let least = |a: f32, b: f32| if a < b { a } else { b };
                let most = |a: f32, b: f32| if a > b { a } else { b };
                for [top, left, bottom, right, area] in &self.blocks[blocks] {
                    let mut hidden = 0;
                    for lane in 0..LANES {
                        let other = [top[lane], left[lane], bottom[lane], right[lane], area[lane]];
                        hidden |= u32::from(ratio(other, own, least, most) > overlap);
                    }
                    if hidden != 0 {
                        return true;
                    }
                }
                false
            },
        )
    }
}

/// The intersection over the union.
#[inline(always)]
fn ratio(
    a: Bounds,
    b: Bounds,
    least: impl Fn(f32, f32) -> f32,
    most: impl Fn(f32, f32) -> f32,
) -> f32 {
    let height = most(least(a[2], b[2]) - most(a[0], b[0]), 0.0);
    let width = most(least(a[3], b[3]) - most(a[1], b[1]), 0.0);
    let shared = height * width;
    let ratio = shared / (a[4] + b[4] - shared);
    if shared > 0.0 { ratio } else { 0.0 }
}
