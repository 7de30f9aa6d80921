//! Matrix products, convolutions and attention, with their epilogues.

use tenfuse::{CompileOptions, DType};

use crate::harness::{Draw, Rng, Subject, agrees, graph, targets, tensor};

#[test]
fn dense_layers_with_each_kind_of_epilogue() {
    for dtype in ["f32", "f16", "bf16", "f64"] {
        let text = format!(
            "%x = input : {dtype}[b, s, 72]
             %w = weight normal(1, 0.1) : {dtype}[72, 72]
             %stored = weight normal(2, 0.1) : {dtype}[37, 72]
             %bias = weight normal(3, 0.5) : {dtype}[72]
             %product = matmul %x, %w
             %biased = add %product, %bias
             %residual = add %biased, %x
             %clipped = clip %residual, -1, 1.5
             %turned = transpose %stored
             %second = matmul %clipped, %turned
             %activated = gelu %second
             %columns = permute %activated, [0, 2, 1]
             output %second
             output %columns"
        );
        agrees(&text, ["b", "s"], &[[1, 1], [1, 3], [2, 35], [0, 4]]);
    }
}

#[test]
fn batched_products_of_any_size() {
    for dtype in ["f32", "f16", "f64", "i32"] {
        let text = format!(
            "%a = input : {dtype}[b, 1, k, m]
             %b = input : {dtype}[2, k, n]
             %turned = transpose %a
             %y = matmul %turned, %b
             output %y"
        );
        let calls = [[2, 5, 7, 3], [1, 1, 130, 70], [1, 33, 64, 1], [1, 66, 40, 72], [2, 3, 0, 4]];
        agrees(&text, ["b", "m", "k", "n"], &calls);
    }
}

#[test]
fn convolutions() {
    let geometries = [
        (3, "16, 3, 7, 7", "before=[3, 3], after=[3, 3], strides=[2, 2]"),
        (16, "24, 16, 1, 1", "strides=[2, 1]"),
        (32, "32, 32, 3, 3", "before=[1, 1], after=[1, 1]"),
        (6, "4, 3, 3, 2", "before=[0, 2], after=[2, 1], dilations=[1, 2], groups=2"),
        (20, "20, 1, 5, 5", "before=[2, 2], after=[2, 2], strides=[2, 2], groups=20"),
        (4, "8, 1, 3, 3", "before=[1, 1], after=[1, 1], groups=4"),
        (12, "12, 4, 3, 3", "before=[1, 1], after=[1, 1], groups=3"),
        (9, "9, 1, 7, 7", "before=[3, 3], after=[3, 3], groups=9"),
    ];
    for (dtype, (channels, filter, attributes)) in
        ["f32", "f16", "f64"].into_iter().flat_map(|d| geometries.map(|g| (d, g)))
    {
        let outputs = filter.split(',').next().unwrap();
        let text = format!(
            "%x = input : {dtype}[n, {channels}, h, w]
             %w = weight normal(1, 0.1) : {dtype}[{filter}]
             %bias = weight normal(2, 0.5) : {dtype}[{outputs}, 1, 1]
             %mix = input : {dtype}[5, {outputs}, 1, 1]
             %c = conv %x, %w, {attributes}
             %biased = add %c, %bias
             %active = relu %biased
             %y = conv %active, %mix
             output %y"
        );
        agrees(&text, ["n", "h", "w"], &[[2, 9, 14], [1, 1, 1], [0, 3, 3]]);
    }
}

#[test]
fn convolutions_in_one_and_three_dimensions() {
    let text = "%line = input : f32[n, 10, t]
                %volume = input : f32[n, 2, 3, 4, t]
                %w1 = weight normal(1, 0.2) : f32[7, 10, 3]
                %w3 = weight normal(2, 0.2) : f32[4, 1, 2, 2, 3]
                %a = conv %line, %w1, before=[1], after=[1], strides=[2]
                %b = conv %volume, %w3, before=[1, 0, 1], after=[0, 0, 1], groups=2
                output %a
                output %b";
    for dtype in ["f32", "f64"] {
        agrees(&text.replace("f32", dtype), ["n", "t"], &[[2, 21], [1, 1]]);
    }
}

/// Attention as PyTorch's newer exporter spells it, with 2 key heads for 6 query heads.
fn grouped_attention(dtype: &str) -> String {
    format!(
        "%q = input : {dtype}[b, 6, s, 16]
         %k = input : {dtype}[b, 2, 1, t, 16]
         %v = input : {dtype}[b, 2, 1, t, 24]
         %mask = input : {dtype}[b, 1, s, t]
         %k3 = broadcast %k, [b, 2, 3, t, 16]
         %v3 = broadcast %v, [b, 2, 3, t, 24]
         %keys = reshape %k3, [6*b, t, 16]
         %values = reshape %v3, [b, 6, t, 24]
         %turned = transpose %keys
         %columns = reshape %turned, [b, 6, 16, t]
         %left = mul %q, 0.5
         %right = mul %columns, 0.5
         %scores = matmul %left, %right
         %masked = add %scores, %mask
         %weights = softmax %masked, [3]
         %nan = ne %weights, %weights
         %clean = select %nan, 0, %weights
         %heads = matmul %clean, %values
         %rows = permute %heads, [0, 2, 1, 3]
         %y = reshape %rows, [b, s, 144]
         output %y"
    )
}

#[test]
fn attention_with_grouped_queries() {
    for dtype in ["f32", "f16", "f64"] {
        agrees(
            &grouped_attention(dtype),
            ["b", "s", "t"],
            &[[2, 5, 9], [1, 1, 150], [1, 40, 70], [1, 2, 0]],
        );
    }
}

#[test]
fn a_fully_masked_row_is_zero_or_the_mean_of_the_values() {
    let subject = Subject::new(graph(&grouped_attention("f32")), &[0, 3]);
    let mut inputs = Rng(1).inputs(&subject.graph, &[("b", 1), ("s", 3), ("t", 2)]);
    let (lowest, never) = (f64::from(f32::MIN), f64::NEG_INFINITY);
    inputs[3].1 = tensor(DType::F32, &[1, 1, 3, 2], &[never, never, lowest, lowest, never, 0.0]);
    let outputs = subject.check(&inputs).unwrap();
    let (y, v) =
        (outputs.get("y").unwrap().values::<f32>().unwrap(), inputs[2].1.values::<f32>().unwrap());
    assert_eq!([y[0], y[144], y[288]], [0.0, f32::midpoint(v[0], v[24]), v[24]]);
}

#[test]
fn the_example_encoder() {
    let text = include_str!("../../../examples/encoder.tfir").trim_start_matches("tfir 1");
    agrees(text, ["batch", "length"], &[[1, 1], [2, 19]]);
}

const FLOATS: [&str; 3] = ["f32", "f16", "bf16"];

/// Checks optimised code against the CPU target, at sizes that the interpreter is too slow for.
/// The inputs have so few bits that TF32 holds them, and that their products add up exactly.
fn equals_the_cpu<const N: usize>(text: &str, symbols: [&str; N], calls: &[[i64; N]], tf32: bool) {
    let graph = graph(text);
    let compile = |target: &str, tf32| {
        tenfuse::compile(&graph, &CompileOptions::new().target(target).tf32(tf32)).unwrap()
    };
    for target in targets().iter().filter(|target| *target != "cpu") {
        let (cpu, other) = (compile("cpu", false), compile(target, tf32));
        for values in calls {
            let sizes: Vec<_> = symbols.into_iter().zip(values.iter().copied()).collect();
            let inputs = Rng(1).inputs(&graph, &sizes);
            let [want, got] = [&cpu, &other].map(|module| module.run(&inputs).unwrap());
            let same = got.get("y").unwrap().bytes() == want.get("y").unwrap().bytes();
            assert!(same, "{target} at {sizes:?}\n{text}");
        }
    }
}

/// A product of `[m, k]` and `[k, n]`, each stored turned or not.
fn product(dtype: &str, [m, k, n]: [&str; 3], turned: [bool; 2]) -> String {
    let operand = |name: &str, rows: &str, columns: &str, turned: bool| match turned {
        true => format!(
            "%{name}_stored = input : {dtype}[{columns}, {rows}]\n%{name} = transpose %{name}_stored"
        ),
        false => format!("%{name} = input : {dtype}[{rows}, {columns}]"),
    };
    let (a, b) = (operand("a", m, k, turned[0]), operand("b", k, n, turned[1]));
    format!("{a}\n{b}\n%y = matmul %a, %b\noutput %y")
}

#[test]
fn products_in_every_layout_with_few_rows_or_a_long_sum() {
    let layouts = [[false, false], [false, true], [true, false], [true, true]];
    for (dtype, tf32) in [("f32", false), ("f32", true), ("f16", false), ("bf16", false)] {
        for turned in layouts {
            let calls = [[40, 136, 48], [33, 7, 35], [8, 1100, 8], [1, 520, 24], [4, 2049, 3]];
            let text = product(dtype, ["m", "k", "n"], turned);
            equals_the_cpu(&text, ["m", "k", "n"], &calls, tf32);
        }
    }
    agrees(&product("f32", ["2", "k", "3"], [false, true]), ["k"], &[[0], [5], [13000]]);
}

#[test]
fn products_that_fill_a_gpu_with_each_size_of_tile() {
    let shapes = [
        ["1160", "72", "1160"],
        ["13000", "40", "56"],
        ["13000", "40", "24"],
        ["600", "256", "600"],
    ];
    for (dtype, tf32) in [("f32", false), ("f32", true), ("f16", false)] {
        for (shape, at) in shapes.into_iter().zip(0..) {
            equals_the_cpu(&product(dtype, shape, [at == 1, at % 2 == 1]), [], &[[]], tf32);
        }
    }
}

#[test]
fn deep_and_depthwise_convolutions_between_others() {
    for dtype in FLOATS {
        let text = format!(
            "%x = input : {dtype}[n, 3, h, w]
             %first = weight normal(1, 0.2) : {dtype}[128, 3, 1, 1]
             %each = weight normal(2, 0.3) : {dtype}[128, 1, 3, 3]
             %deep = weight normal(3, 0.03) : {dtype}[16, 128, 3, 3]
             %halves = input : {dtype}[6, 8, 2, 2]
             %shift = input : {dtype}[n, 16, 1, 1]
             %a = conv %x, %first
             %b = conv %a, %each, before=[2, 0], after=[2, 2], dilations=[2, 1], groups=128
             %c = conv %b, %deep, before=[1, 1], after=[1, 1]
             %shifted = add %c, %shift
             %y = conv %shifted, %halves, before=[1, 0], after=[0, 1], groups=2
             output %y"
        );
        agrees(&text, ["n", "h", "w"], &[[2, 4, 5]]);
    }
}

/// Attention with a mask, whose keys are stored with their depth first.
fn masked_attention(dtype: &str, depth: usize, width: usize) -> String {
    format!(
        "%q = input : {dtype}[2, s, {depth}]
         %k = input : {dtype}[2, {depth}, t]
         %v = input : {dtype}[2, t, {width}]
         %mask = input : {dtype}[s, t]
         %scores = matmul %q, %k
         %scaled = mul %scores, 0.125
         %masked = add %scaled, %mask
         %weights = softmax %masked, [2]
         %y = matmul %weights, %v
         output %y"
    )
}

#[test]
fn attention_with_odd_and_wide_heads_and_many_keys() {
    for dtype in FLOATS {
        agrees(&masked_attention(dtype, 5, 7), ["s", "t"], &[[70, 72], [2, 1100], [6, 0]]);
        agrees(&masked_attention(dtype, 128, 128), ["s", "t"], &[[5, 67], [1, 40]]);
    }
}

#[test]
fn attention_with_heads_up_to_256_wide() {
    for (dtype, depth, width) in [("f32", 256, 256), ("f16", 256, 256), ("f32", 136, 150)] {
        let subject = Subject::new(graph(&masked_attention(dtype, depth, width)), &[3]);
        for (s, t) in [(5, 40), (1, 36)] {
            subject.check(&Rng(4).inputs(&subject.graph, &[("s", s), ("t", t)])).unwrap();
        }
    }
}

#[test]
fn a_hidden_tile_of_keys_counts_only_where_it_can_change_the_result() {
    let (queries, keys) = (20, 200);
    let (lowest, never) = (f64::from(f32::MIN), f64::NEG_INFINITY);
    // What is added for a query and a key, and an element to overwrite: its input, place and value.
    type Case<'a> = (&'a dyn Fn(usize, usize) -> f64, Option<(usize, usize, f64)>);
    let hide = |hidden: bool, by: f64| if hidden { by } else { 0.0 };
    let window = |_, key| hide(!(70..80).contains(&key), never);
    let cases: [Case; 11] = [
        (&window, None),
        (&|query, key| hide(key > query, lowest), None),
        // One key of one query shows, where no thread looks first.
        (&|query, key| hide(key > 9 && (query, key) != (2, 191), never), None),
        // Rows that are hidden throughout by a finite mask take the mean of all values.
        (&|_, _| lowest, None),
        (&|_, _| never, None),
        (&|query, key| if (query, key) == (2, 191) { f64::NAN } else { window(query, key) }, None),
        (&window, Some((0, 3, f64::INFINITY))),
        (&window, Some((1, 4 * 150 + 1, f64::NAN))),
        (&window, Some((1, 4 * 9 + 2, f64::INFINITY))),
        (&window, Some((2, 4 * 190 + 3, never))),
        // A large key outweighs a mild mask.
        (&|_, key| hide(key > 9, -1000.0), Some((1, 4 * 150, 4096.0))),
    ];
    for (dtype, zero_nan) in [("f32", false), ("f32", true), ("f16", false)] {
        let text = format!(
            "%q = input : {dtype}[s, 4]\n%k = input : {dtype}[t, 4]\n%v = input : {dtype}[t, 4]
             %mask = input : f32[s, t]
             %y = attention %q, %k, %v, %mask, scale=0.5, zero_nan={zero_nan}\noutput %y"
        );
        let subject = Subject::new(graph(&text), &[3]);
        for (mask, spoilt) in cases {
            let sizes = [("s", queries as i64), ("t", keys as i64)];
            let mut inputs = Rng(5).inputs(&subject.graph, &sizes);
            let mask = Vec::from_iter((0..queries * keys).map(|at| mask(at / keys, at % keys)));
            inputs[3].1 = tensor(DType::F32, &[queries, keys], &mask);
            if let Some((input, at, value)) = spoilt {
                let old = &inputs[input].1;
                let mut elements = Vec::from_iter(old.scalars().map(|x| x.to_f64()));
                elements[at] = value;
                inputs[input].1 = tensor(old.dtype(), old.shape(), &elements);
            }
            subject.check(&inputs).unwrap();
        }
    }
}

#[test]
fn a_computed_mask_lies_along_its_keys() {
    let text = "%x = input : f32[3, s, 4]
                %table = input : f32[s, s, 3]
                %bias = tanh %table
                %mask = permute %bias, [2, 0, 1]
                %y = attention %x, %x, %x, %mask, scale=1.0, zero_nan=false
                output %y";
    agrees(text, ["s"], &[[5], [37]]);
    let options = CompileOptions::new().target("cpu");
    let kernels = tenfuse::emit(&graph(text), "kernels", &options).unwrap();
    assert!(kernels.contains("by [p0*p0, p0, 1]"), "{kernels}");
}

#[test]
fn masks_that_hide_whole_tiles_of_keys() {
    let (lowest, never) = (f64::from(f32::MIN), f64::NEG_INFINITY);
    let spellings = [masked_attention("f32", 8, 8), grouped_attention("f32")];
    for subject in spellings.map(|text| Subject::new(graph(&text), &[3])) {
        for queries in [4, 8] {
            let mut inputs = Rng(2).inputs(&subject.graph, &[("b", 1), ("s", queries), ("t", 140)]);
            let mask = (0..queries * 140).map(|at| match (at / 140, at % 140) {
                (0, _) | (1, ..130) => never,
                (2, _) | (4, 3..) => lowest,
                (3, 70) => f64::NAN,
                (5, 70) => f64::INFINITY,
                _ => 0.0,
            });
            inputs[3].1 = tensor(DType::F32, inputs[3].1.shape(), &mask.collect::<Vec<_>>());
            subject.check(&inputs).unwrap();
        }
    }
}

#[test]
fn attention_in_tf32_is_as_close_as_ten_bits_allow() {
    let graph = graph(&masked_attention("f32", 40, 24));
    let inputs = Rng(3).inputs(&graph, &[("s", 20), ("t", 72)]);
    let run = |target: &str| {
        let options = CompileOptions::new().target(target).tf32(true);
        let outputs = tenfuse::compile(&graph, &options).unwrap().run(&inputs).unwrap();
        outputs.get("y").unwrap().values::<f32>().unwrap().into_owned()
    };
    let want = run("interp");
    for target in targets() {
        // Only the weights are rounded, by at most 2^-11, and the values are at most 2.
        let near = run(&target).iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-3);
        assert!(near, "{target}");
    }
}

#[test]
fn taps_that_meet_only_padding_count_only_if_they_are_not_finite() {
    for spoilt in ["0", "inf"] {
        let text = format!(
            "%x = input : f32[1, 50, h, w]
             %first = weight {spoilt} : f32[37, 50, 1, 3]
             %rest = weight normal(1, 0.1) : f32[37, 50, 2, 3]
             %weights = concat %first, %rest, 2
             %y = conv %x, %weights, before=[70, 70], after=[70, 70], dilations=[70, 70]
             output %y"
        );
        agrees(&text, ["h", "w"], &[[6, 7], [2, 75], [75, 2], [1, 1]]);
    }
}

fn attention_gradient(dtype: &str, zero_nan: bool) -> String {
    format!(
        "%q = input : {dtype}[2, 2, s, d]
         %k = input : {dtype}[2, 1, d, t]
         %v = input : {dtype}[2, 2, t, w]
         %g = input : {dtype}[2, 2, s, w]
         %mask = input : {dtype}[s, t]
         %shared = broadcast %k, [2, 2, d, t]
         %keys = transpose %shared
         %masks = broadcast %mask, [2, 2, s, t]
         %y = attention_gradient %q, %keys, %v, %g, %masks, scale=0.125, zero_nan={zero_nan}
         %bare = attention_gradient %q, %keys, %v, %g, scale=0.25, zero_nan={zero_nan}
         output %y
         output %bare"
    )
}

#[test]
fn the_gradient_of_attention_at_odd_and_empty_sizes() {
    let empty = [[0, 3, 2, 2], [3, 0, 2, 2], [3, 4, 0, 2], [3, 4, 2, 0]];
    let calls = [&[[70, 35, 5, 7], [2, 300, 17, 3], [1, 1, 1, 1]], &empty[..]].concat();
    agrees(&attention_gradient("f32", false), ["s", "t", "d", "w"], &calls);
    agrees(&attention_gradient("f16", true), ["s", "t", "d", "w"], &[[9, 11, 8, 8]]);
}

#[test]
fn the_gradient_of_attention_skips_hidden_keys_and_keeps_each_nan() {
    let (queries, keys, never) = (6, 600, f64::NEG_INFINITY);
    let masks: [fn(usize, usize) -> bool; 4] = [
        |query, key| key <= query + 20,
        |_, key| !(5..580).contains(&key),
        |query, key| query > 0 && key > 550,
        |_, _| false,
    ];
    for zero_nan in [false, true] {
        let subject = Subject::new(graph(&attention_gradient("f32", zero_nan)), &[3]);
        for (case, sees) in masks.iter().chain(&masks[..1]).enumerate() {
            let sizes = [("s", queries as i64), ("t", keys as i64), ("d", 2), ("w", 1)];
            let mut inputs = Rng(2).inputs(&subject.graph, &sizes);
            let mask =
                (0..queries * keys).map(|at| if sees(at / keys, at % keys) { 0.0 } else { never });
            inputs[4].1 = tensor(DType::F32, &[queries, keys], &mask.collect::<Vec<_>>());
            if case == masks.len() {
                inputs[3].1 = tensor(DType::F32, inputs[3].1.shape(), &[f64::NAN; 24]);
            }
            subject.check(&inputs).unwrap();
        }
    }
}

#[test]
fn weights_in_a_half_type_meet_f32_in_products_and_convolutions() {
    for half in ["f16", "bf16"] {
        let text = format!(
            "%x = input : f32[n, 12, 5, 3]
             %narrow_each = weight normal(1, 0.3) : {half}[12, 1, 3, 3]
             %narrow_mix = weight normal(2, 0.1) : {half}[20, 12, 2, 2]
             %narrow_dense = weight normal(3, 0.1) : {half}[160, 420]
             %narrow_stack = weight normal(4, 0.1) : {half}[2, 210, 24]
             %each = cast %narrow_each, f32\n%mix = cast %narrow_mix, f32
             %dense = cast %narrow_dense, f32\n%stack = cast %narrow_stack, f32
             %a = conv %x, %each, before=[1, 1], after=[1, 1], groups=12
             %b = conv %a, %mix
             %rows = reshape %b, [n, 160]
             %c = matmul %rows, %dense
             %halves = reshape %c, [2, n, 210]
             %y = matmul %halves, %stack
             %first = slice %halves, [2, 1, 210]
             %few = matmul %first, %stack
             output %y
             output %few"
        );
        let subject = Subject::new(graph(&text), &[3]);
        for n in [1, 6] {
            subject.check(&Rng(1).inputs(&subject.graph, &[("n", n)])).unwrap();
        }
    }
}
