//! Mixed precision: what it rounds, and what it must not.

use tenfuse::ops::{self, TimestepOptions};
use tenfuse::{CompileOptions, DType, Graph, Outputs, Spec, Tensor};

use crate::harness::{Draw, Inputs, Rng, agrees, graph, targets, tensor};

const HALVES: [(DType, f64); 2] = [(DType::F16, 4e-3), (DType::BF16, 3e-2)];

/// A graph's outputs under one choice of precision, beside the interpreter's.
struct Trial {
    label: String,
    got: Outputs,
    want: Outputs,
    /// The error that rounding may cause.
    rounding: f64,
}

impl Trial {
    /// The largest difference, over the largest element.
    fn error(&self, output: &str) -> f64 {
        let (got, want) = (self.got.get(output).unwrap(), self.want.get(output).unwrap());
        assert_eq!(got.ty(), want.ty(), "{}", self.label);
        let pairs = got.scalars().zip(want.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
        let (difference, size) = pairs.fold((0.0f64, 0.0f64), |(difference, size), (a, b)| {
            assert!(a.is_finite() && b.is_finite(), "{}: {output} has {a} for {b}", self.label);
            (difference.max((a - b).abs()), size.max(b.abs()))
        });
        difference / size
    }

    fn is_within(&self, output: &str, limit: f64) {
        let error = self.error(output);
        assert!(error <= limit, "{}: {output} is off by {error:e}", self.label);
    }

    fn is_exact(&self, output: &str) {
        self.is_within(output, 5e-6);
    }

    fn is_rounded(&self, output: &str) {
        self.is_within(output, self.rounding);
        assert!(self.error(output) > 2e-5, "{}: {output} was not rounded", self.label);
    }
}

fn trials(graph: &Graph, inputs: &Inputs, kept: &[&str]) -> Vec<Trial> {
    let run = |options| tenfuse::compile(graph, &options).unwrap().run(inputs).unwrap();
    let (want, mut trials) = (run(CompileOptions::new().target("interp")), Vec::new());
    for target in targets() {
        for ((half, rounding), level) in [(HALVES[0], 0), (HALVES[0], 3), (HALVES[1], 3)] {
            let options = CompileOptions::new().target(&target).opt_level(level).precision(half);
            let got = run(kept.iter().fold(options, |options, name| options.keep_f32(name)));
            let label = format!("{target} {half} -O{level}");
            trials.push(Trial { label, got, want: want.clone(), rounding });
        }
    }
    trials
}

fn seeded(text: &str, kept: &[&str]) -> Vec<Trial> {
    let graph = graph(text);
    trials(&graph, &Rng(1).inputs(&graph, &[("n", 7)]), kept)
}

#[test]
fn products_convolutions_and_tables_are_rounded_and_f64_is_not() {
    let text = "%ids = input : u8[n]
                %table = weight normal(1, 1) : f32[8, 24]
                %rows = cast %ids, i64
                %embedded = take %table, %rows, 0
                %tied = transpose %table
                %logits = matmul %embedded, %tied
                %image = input : f32[1, 8, n, n]
                %filter = weight normal(2, 0.2) : f32[8, 8, 3, 3]
                %c = conv %image, %filter, before=[1, 1], after=[1, 1]
                %active = relu %c
                %features = conv %active, %filter
                %x = input : f64[n, 8]
                %w = weight normal(3, 1) : f64[8, 8]
                %double = matmul %x, %w
                output %embedded\noutput %logits\noutput %features\noutput %double";
    for trial in seeded(text, &[]) {
        ["embedded", "logits", "features"].iter().for_each(|output| trial.is_rounded(output));
        trial.is_within("double", 1e-14);
    }
}

#[test]
fn named_nodes_and_weights_stay_in_f32() {
    let text = "%x = input : f32[n, 16]
                %u = weight normal(1, 1) : f32[16, 16]
                %v = weight normal(2, 1) : f32[16, 16]
                %by_node = matmul %x, %u
                %other = matmul %by_node, %u
                %turned = transpose %v
                %product = matmul %x, %turned
                %by_weight = mul %product, 0.3
                output %by_node\noutput %other\noutput %by_weight";
    for trial in seeded(text, &["by_node", "v"]) {
        trial.is_exact("by_node");
        trial.is_exact("by_weight");
        trial.is_rounded("other");
    }
}

/// Every timestep, and as many fractional ones.
fn timesteps() -> Tensor {
    let values: Vec<f64> =
        (0..2000).map(|t| f64::from(t) * 0.5 + f64::from(t % 2) * 0.13).collect();
    tensor(DType::F32, &[2000, 1], &values)
}

#[test]
fn a_spelled_out_timestep_embedding_is_computed_in_f32() {
    // The outer product is a contraction, as in exported rotary embeddings.
    let text = "%t = input : f32[n, 1]
                %i = iota 20
                %position = cast %i, f32
                %exponent = mul %position, -0.4847547564
                %f = exp %exponent
                %frequencies = reshape %f, [1, 20]
                %angles = matmul %t, %frequencies
                %sines = sin %angles
                %cosines = cos %angles
                %embedding = concat %sines, %cosines, 1
                %w = weight normal(1, 0.2) : f32[40, 8]
                %y = matmul %embedding, %w
                output %embedding\noutput %y";
    for trial in trials(&graph(text), &vec![("t".into(), timesteps())], &[]) {
        trial.is_within("embedding", 2e-4);
        trial.is_rounded("y");
    }
}

#[test]
fn the_timestep_operation_keeps_to_its_definition() {
    let t = timesteps().reshape(&[2000]).unwrap();
    for (dim, flip) in [(320, true), (33, false)] {
        let options = TimestepOptions::new().flip_sin_to_cos(flip);
        let spec = Spec::new([2000.into()], DType::F32);
        let graph = tenfuse::trace([("t", spec)], |[t]| ops::timestep_embedding(t, dim, &options));
        let half = dim / 2;
        let element = |t: f64, column: usize| {
            let angle = t * 1e4f64.powf(-((column % half) as f64) / (half as f64 - 1.0));
            match column / half {
                2 => 0.0,
                part if (part == 1) != flip => angle.cos(),
                _ => angle.sin(),
            }
        };
        for trial in trials(&graph.unwrap(), &vec![("t".into(), t.clone())], &[]) {
            let want = t.scalars().flat_map(|t| (0..dim).map(move |at| element(t.to_f64(), at)));
            let mut pairs = trial.got.get("y").unwrap().scalars().zip(want);
            assert!(pairs.all(|(got, want)| (got.to_f64() - want).abs() < 2e-4), "{}", trial.label);
        }
    }
}

#[test]
fn angles_are_followed_through_calls_and_loops() {
    // `step` reaches the sine only in the loop's second iteration, by way of a carried value.
    let text = "%x = input : f32[n, 16]
                %w = weight normal(1, 4) : f32[16, 16]
                %called = call %x, project : f32[n, 16]
                %start = result %called, 0
                %step = matmul %x, %w
                %go = constant true : bool[]
                %looped = loop %go, %go, %start, %x, %step, body, carried=3 : bool[], f32[n, 16], f32[n, 16]
                %y = result %looped, 2
                %inner = call %x, unrelated : f32[n, 16]
                %z = result %inner, 0
                output %y\noutput %z

                function project
                %x = input : f32[m, 16]
                %w = weight normal(2, 4) : f32[16, 16]
                %y = matmul %x, %w
                output %y

                function unrelated
                %x = input : f32[m, 16]
                %w = weight normal(2, 4) : f32[16, 16]
                %y = matmul %x, %w
                output %y

                function body
                %first = input : bool[]
                %angle = input : f32[m, 16]
                %last = input : f32[m, 16]
                %step = input : f32[m, 16]
                %wave = sin %angle
                %next = add %angle, %step
                %no = constant false : bool[]
                output %first\noutput %no\noutput %next\noutput %wave";
    for trial in seeded(text, &[]) {
        trial.is_within("y", 1e-4);
        trial.is_rounded("z");
    }
}

#[test]
fn a_computed_table_of_sines_is_not_a_weight() {
    let text = "%ids = input : u8[n]
                %rows = cast %ids, i64
                %angles = constant uniform(1, 0, 3) : f32[8, 16]
                %table = sin %angles
                %y = take %table, %rows, 0
                output %y";
    seeded(text, &[]).iter().for_each(|trial| trial.is_exact("y"));
}

#[test]
fn masks_do_not_overflow() {
    // One row is masked wholly, so an infinite mask would make it NaN.
    let text = "%x = input : f32[2, n, 16]
                %w = weight normal(1, 0.2) : f32[16, 16]
                %q = matmul %x, %w
                %i = iota n
                %column = reshape %i, [n, 1]
                %hidden = ge %i, %column
                %flag = cast %hidden, f32
                %mask = mul %flag, -3.4028235e38
                %k = transpose %q
                %scores = matmul %q, %k
                %scaled = mul %scores, 0.1
                %masked = add %scaled, %mask
                %weights = softmax %masked, [-1]
                %y = matmul %weights, %q
                %filled = select %hidden, -3.4028235e38, %scores
                %small = weight uniform(2, 0, 0.01) : f32[7, 4]
                %sized = reshape %filled, [2, n, 7]
                %z = matmul %sized, %small
                output %y\noutput %z";
    for trial in seeded(text, &[]) {
        trial.is_rounded("y");
        trial.is_within("z", trial.rounding);
    }
}

#[test]
fn weights_outside_the_range_of_f16_are_not_lost() {
    let text = "%x = input : f32[n, 16]
                %large = weight normal(1, 1e5) : f32[16, 16]
                %small = weight normal(2, 1e-9) : f32[16, 16]
                %y = matmul %x, %large
                %z = matmul %x, %small
                output %y\noutput %z";
    for trial in seeded(text, &[]) {
        ["y", "z"].iter().for_each(|output| trial.is_within(output, trial.rounding));
    }
}

#[test]
fn half_weights_that_a_model_widens_serve_every_kind_of_reader() {
    let text = "%x = input : f32[2, n, 8]
                %h = weight normal(1, 1) : f16[2, 8, 8]
                %w = cast %h, f32
                %batched = matmul %x, %w
                %flat = reshape %w, [8, 16]
                %packed = matmul %x, %flat
                %columns = transpose %x
                %left = matmul %w, %columns
                %running = scan %w, sum, 1
                output %batched\noutput %packed\noutput %left\noutput %running\noutput %w";
    agrees(text, ["n"], &[[1], [9]]);
}
