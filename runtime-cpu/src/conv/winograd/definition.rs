//! Results by the definition, for tiles that come out not finite. The transforms mix all inputs of a
//! tile, so a NaN, an infinity or an overflow would otherwise reach results whose windows do not
//! hold it.

use super::tiles::Corner;
use crate::Conv;
use crate::panels::Panels;
use crate::simd::Vector;

/// Whether the first `lanes` lanes are finite. The others hold whatever the scratch did.
#[inline(always)]
pub(super) fn is_finite<V: Vector>(mut total: V, lanes: usize) -> bool {
    if lanes < V::LANES {
        let spilled = total;
        // SAFETY: the vector exists, and has those lanes.
        total = unsafe { V::load_partial((&raw const spilled).cast(), lanes) };
    }
    total.sum().is_finite()
}

/// The vector at `column` of a line of a tile, of which `width` pixels lie within the result.
///
/// # Safety
/// The input is valid and has adjacent channels, and the weights are packed.
#[inline(always)]
pub(super) unsafe fn line<V: Vector, const M: usize>(
    op: &Conv,
    weights: Panels,
    corner: Corner,
    width: usize,
    column: usize,
) -> [[V; 1]; M] {
    let channels = op.filter.in_channels;
    // SAFETY: only pixels inside the input are read, and the weights are padded to whole panels.
    unsafe {
        if is_spoilt(op, corner, width) {
            return [[V::splat(f32::NAN)]; M];
        }
        let mut sums = [[V::splat(0.0)]; M];
        for tap in 0..op.filter.taps() {
            // A pixel of the padding is one zero, read again for every channel.
            let (mut pixels, mut steps) = ([std::ptr::from_ref(&0.0f32); M], [0; M]);
            for x in 0..M {
                if let Some(pixel) = under_tap(op, corner, x, tap) {
                    (pixels[x], steps[x]) = (pixel, 1);
                }
            }
            for channel in 0..channels {
                let weight: V = weights.load(tap * channels + channel, column);
                for x in 0..M {
                    let input = pixels[x].add(channel * steps[x]).read_unaligned();
                    sums[x][0] = weight.scale_add(input, sums[x][0]);
                }
            }
        }
        sums
    }
}

/// The input pixel under a tap of the result that is `x` steps to the right of `corner`, unless it is
/// padding.
#[inline(always)]
fn under_tap(op: &Conv, corner: Corner, x: usize, tap: usize) -> Option<*const f32> {
    let across = op.filter.kernel[1];
    let y = op.coordinate(0, corner.y, tap / across) as usize;
    let x = op.coordinate(1, corner.x + x * op.filter.dilations[1], tap % across) as usize;
    (y < op.input_size[0] && x < op.input_size[1]).then(|| op.input.at([corner.image, y, x, 0]))
}

/// Whether each of a line of results is NaN whatever the weights. One layer spreads a NaN to every
/// channel, so a look at the first finds nearly all.
unsafe fn is_spoilt(op: &Conv, corner: Corner, len: usize) -> bool {
    (0..len).all(|x| {
        let mut pixels = (0..op.filter.taps()).filter_map(|tap| under_tap(op, corner, x, tap));
        // SAFETY: the caller passes a valid input, which has a channel.
        pixels.any(|pixel| unsafe { pixel.read_unaligned() }.is_nan())
    })
}
