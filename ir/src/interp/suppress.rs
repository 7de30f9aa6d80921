//! Non-maximum suppression.

use crate::{Result, Tensor};

/// As [`crate::Op::Suppress`].
pub(super) fn suppress(operands: &[&Tensor]) -> Result<Tensor> {
    let (boxes, scores) = (operands[0].values::<f32>()?, operands[1].values::<f32>()?);
    let most = operands[2].values::<i64>()?[0];
    let (overlap, floor) = (operands[3].values::<f32>()?[0], operands[4].values::<f32>()?[0]);
    let (shape, mut chosen) = (operands[1].shape(), Vec::new());
    let (classes, count) = (shape[1], shape[2]);
    for (line, scores) in scores.chunks(count).enumerate() {
        let corners = |position: usize| &boxes[(line / classes * count + position) * 4..][..4];
        let mut left: Vec<usize> =
            (0..count).filter(|&position| scores[position] > floor).collect();
        let mut kept = Vec::new();
        while let Some(&first) = left.first().filter(|_| (kept.len() as i64) < most) {
            let best =
                left.iter().fold(first, |best, &i| if scores[i] > scores[best] { i } else { best });
            let is_hidden = |i: usize| intersection_over_union(corners(best), corners(i)) > overlap;
            left.retain(|&i| i != best && !is_hidden(i));
            kept.push(best as i64);
        }
        kept.resize(count, -1);
        chosen.extend(kept);
    }
    Tensor::new(shape, chosen)
}

fn intersection_over_union(a: &[f32], b: &[f32]) -> f32 {
    let area = |c: &[f32]| (c[2] - c[0]) * (c[3] - c[1]);
    let side = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
    let shared = side(0) * side(1);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}
