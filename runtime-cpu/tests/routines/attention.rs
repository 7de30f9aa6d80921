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

/// A mask that hides the same shape from many queries: causal, a sliding window with or without the
/// first keys, or padding at either end. Some repeat along batch axes or queries.
fn regular_mask(random: &mut Random, sizes: &[usize]) -> Tensor {
    let (mask, &[queries, keys]) = (Tensor::input(random, sizes), sizes.last_chunk().unwrap());
    // The last is too near to hide anything, although its keys have little weight.
    let hidden = random.pick(&[f32::NEG_INFINITY, f32::NEG_INFINITY, f32::MIN, -1e4, -8.0]);
    let has_bias = random.one_in(3);
    for matrix in 0..mask.len() / (queries * keys) {
        let (kind, cut) = (random.below(5), random.below(keys));
        for at in 0..queries * keys {
            let (own, key) = (at / keys * keys / queries, at % keys);
            let is_seen = match kind {
                0 => key <= own,
                1 => key.abs_diff(own) < 20,
                2 => key <= own && (key < 2 || own - key < 9),
                3 => key <= cut,
                _ => key >= cut,
            };
            if !is_seen || !has_bias {
                mask.set(matrix * queries * keys + at, if is_seen { 0.0 } else { hidden });
            }
        }
    }
    mask
}

fn check(contexts: &mut Contexts, random: &mut Random, batch: &[usize], sizes: [usize; 4]) {
    let mask = |random: &mut Random, sizes: &[usize]| {
        (!random.one_in(3)).then(|| random_mask(random, sizes))
    };
    check_masked(contexts, random, batch, sizes, mask);
}

fn check_masked(
    contexts: &mut Contexts,
    random: &mut Random,
    batch: &[usize],
    sizes: [usize; 4],
    mask: impl Fn(&mut Random, &[usize]) -> Option<Tensor>,
) {
    let [queries, keys, depth, value_depth] = sizes;
    let shape = |rows, columns| [batch, &[rows, columns]].concat();
    let q = Tensor::input(random, &shape(queries, depth));
    let [mut k, mut v] =
        [depth, value_depth].map(|columns| Tensor::input(random, &shape(keys, columns)));
    if !batch.is_empty() && random.one_in(2) {
        (k.strides[batch.len() - 1], v.strides[batch.len() - 1]) = (0, 0);
    }
    let mask = mask(random, &shape(queries, keys));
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

#[test]
fn skipping_what_a_mask_hides_changes_no_result() {
    let (mut contexts, mut random) = (Contexts::new(), Random(3));
    for _ in 0..120 {
        let batch = random.pick(&[&[][..], &[2], &[2, 2], &[1, 3]]);
        let queries = random.pick(&[5, 16, 37, 70, 150]);
        let sizes = [queries, random.pick(&[32, 47, 130, 310]), 1 + random.below(9), 5];
        check_masked(&mut contexts, &mut random, batch, sizes, |random, sizes| {
            Some(regular_mask(random, sizes))
        });
    }
}

#[test]
fn a_hidden_key_counts_if_its_score_outweighs_the_mask_or_it_is_not_finite() {
    let (mut contexts, mut random) = (Contexts::new(), Random(4));
    let (queries, keys, never) = (20, 200, f32::NEG_INFINITY);
    // The mask, the key and the value of the last position.
    let cases = [
        [-1e4, 1e4, 3.0],
        [f32::MIN, f32::MAX, 3.0],
        [never, f32::INFINITY, 3.0],
        [never, f32::NAN, 3.0],
        [never, 1.0, f32::NEG_INFINITY],
        [f32::MIN, 1.0, f32::NAN],
    ];
    for ([hidden, key, value], zero_nan) in cases.into_iter().flat_map(|c| [(c, false), (c, true)])
    {
        let mut filled =
            |sizes: [usize; 2], value| Tensor::dense(&mut random, &sizes, 0).filled(|| value);
        let (q, out) = (filled([queries, 1], 1.0), filled([queries, 1], 0.0));
        let (k, v, mask) =
            (filled([keys, 1], 0.0), filled([keys, 1], 1.0), filled([queries, keys], hidden));
        (0..queries).for_each(|row| mask.set(row * keys, 0.0));
        k.set(keys - 1, key);
        v.set(keys - 1, value);
        let op = Attention {
            batch: &[],
            queries,
            keys,
            depth: 1,
            value_depth: 1,
            scale: 1.0,
            zero_nan,
            q: q.matrices(),
            k: k.matrices(),
            v: v.matrices(),
            mask: Some(mask.matrices()),
            out: out.matrices(),
        };
        let expected = expected(&op, [&q.values(), &k.values(), &v.values()], Some(&mask.values()));
        assert!(expected[0].value != 1.0, "the hidden key does not show");
        contexts.check(&op, &expected, |context| {
            // SAFETY: the descriptors are those of live tensors.
            unsafe { attention(context, &op) }.unwrap();
            out.take()
        });
    }
}
