use tenfuse_runtime_cpu::{Attention, attention};

use crate::harness::{Contexts, Expected, poison};
use crate::memory::{Random, Tensor};

/// The spelled-out graph. Only the masked score is rounded to f32, because a mask of the lowest
/// float absorbs the score there.
fn expected(op: &Attention, [q, k, v]: [&[f32]; 3], mask: Option<&[f32]>) -> Vec<Expected> {
    let Attention { queries, keys, depth, value_depth, .. } = *op;
    let mut all = Vec::new();
    for row in 0..op.batch.iter().product::<usize>() * queries {
        let first_key = row / queries * keys;
        let score = |key: usize| {
            let term = |p: usize| {
                f64::from(q[row * depth + p]) * f64::from(k[(first_key + key) * depth + p])
            };
            let scaled = (0..depth).map(term).sum::<f64>() * f64::from(op.scale);
            f64::from(scaled as f32 + mask.map_or(0.0, |mask| mask[row * keys + key]))
        };
        let scores: Vec<f64> = (0..keys).map(score).collect();
        let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - top).exp()).collect();
        let total: f64 = weights.iter().sum();
        let weight =
            |key: usize| if op.zero_nan && total.is_nan() { 0.0 } else { weights[key] / total };
        all.extend((0..value_depth).map(|p| {
            let term = |key| weight(key) * f64::from(v[(first_key + key) * value_depth + p]);
            Expected::sum((0..keys).map(term), 1e-5)
        }));
    }
    all
}

fn random_mask(random: &mut Random, sizes: &[usize]) -> Tensor {
    let (mask, keys) = (Tensor::input(random, sizes), sizes[sizes.len() - 1]);
    for row in 0..mask.len() / keys.max(1) {
        let (cut, value) = (random.below(keys), random.pick(&[f32::NEG_INFINITY, f32::MIN]));
        let (start, end) = random.pick(&[(0, 0), (0, 0), (0, cut), (cut, keys), (0, keys)]);
        (start..end).for_each(|key| mask.set(row * keys + key, value));
    }
    mask
}

fn check(contexts: &mut Contexts, random: &mut Random, batch: &[usize], sizes: [usize; 4]) {
    let [queries, keys, depth, value_depth] = sizes;
    let shape = |rows, columns| [batch, &[rows, columns]].concat();
    let q = Tensor::input(random, &shape(queries, depth));
    let [mut k, mut v] =
        [depth, value_depth].map(|columns| Tensor::input(random, &shape(keys, columns)));
    if !batch.is_empty() && random.one_in(2) {
        (k.strides[batch.len() - 1], v.strides[batch.len() - 1]) = (0, 0);
    }
    let mask = (!random.one_in(3)).then(|| random_mask(random, &shape(queries, keys)));
    for operand in [&q, &k, &v].into_iter().chain(&mask) {
        if random.one_in(6) {
            poison(random, operand);
        }
    }
    let out = Tensor::scattered(random, &shape(queries, value_depth));
    let op = Attention {
        batch,
        queries,
        keys,
        depth,
        value_depth,
        scale: random.pick(&[0.125, 0.7, -0.3]),
        zero_nan: random.one_in(2),
        q: q.matrices(),
        k: k.matrices(),
        v: v.matrices(),
        mask: mask.as_ref().map(Tensor::matrices),
        out: out.matrices(),
    };
    let mask_values = mask.as_ref().map(Tensor::values);
    let expected = expected(&op, [&q.values(), &k.values(), &v.values()], mask_values.as_deref());
    contexts.check(&op, &expected, |context| {
        // SAFETY: the descriptors are those of live tensors.
        unsafe { attention(context, &op) }.unwrap();
        out.take()
    });
}

#[test]
fn small_ragged_attention_matches_the_graph() {
    let (mut contexts, mut random) = (Contexts::new(), Random(1));
    for _ in 0..500 {
        let batch: Vec<_> =
            (0..random.below(3)).map(|_| random.pick(&[1, 1, 2, 2, 3, 3, 0])).collect();
        let queries = random.pick(&[0, 1, 1, 1, 2, 4, 5, 9, 19]);
        let sizes = [queries, random.below(24), random.below(20), random.below(20)];
        check(&mut contexts, &mut random, &batch, sizes);
    }
}

#[test]
fn attention_over_many_blocks_matches_the_graph() {
    let (mut contexts, mut random) = (Contexts::new(), Random(2));
    for _ in 0..5 {
        check(&mut contexts, &mut random, &[], [170, 205, 16, 12]);
        check(&mut contexts, &mut random, &[2, 3], [33, 100, 9, 24]);
        check(&mut contexts, &mut random, &[2, 3], [1, 300, 64, 72]);
    }
}
