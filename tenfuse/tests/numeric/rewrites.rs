//! What the passes recognise or rewrite, and the near misses that they must leave alone.

use tenfuse::{CompileOptions, DType};

use crate::harness::{Subject, agrees, graph, tensor};

/// Checks the results, and whether the optimised graph has an operation.
fn becomes(text: &str, op: &str, expected: bool) {
    let text = format!("%x = input : f32[n, 6, 6]\n{text}\noutput %y");
    let optimized = tenfuse::emit(&graph(&text), "optimized", &CompileOptions::new()).unwrap();
    assert_eq!(optimized.contains(&format!("= {op} ")), expected, "{op} in\n{optimized}");
    agrees(&text, ["n"], &[[3]]);
}

#[test]
fn layer_norm() {
    let spelled = |mean_axis: u8, variance_axis: u8, power: u8| {
        format!(
            "%mean = mean %x, [{mean_axis}]
             %centred = sub %x, %mean
             %square = pow %centred, {power}
             %variance = mean %square, [{variance_axis}]
             %padded = add 0.01, %variance
             %root = sqrt %padded
             %y = div %centred, %root
             output %mean"
        )
    };
    for axis in 0..3 {
        becomes(&spelled(axis, axis, 2), "standardize", true);
    }
    becomes(&spelled(1, 2, 2), "standardize", false);
    becomes(&spelled(1, 2, 2), "rms_normalize", true);
    becomes(&spelled(2, 2, 4), "standardize", false);
}

#[test]
fn rms_norm_needs_the_true_count() {
    let spelled = |count: u8| {
        format!(
            "%square = mul %x, %x
             %sum = reduce %square, sum, [2]
             %mean = div %sum, {count}
             %padded = add %mean, 0.25
             %root = sqrt %padded
             %inverse = div 1, %root
             %y = mul %inverse, %x"
        )
    };
    becomes(&spelled(6), "rms_normalize", true);
    becomes(&spelled(5), "rms_normalize", false);
}

#[test]
fn each_spelling_of_l2_normalisation_keeps_its_meaning() {
    let spellings = [
        ("%a = max %sum, 1e-10\n%norm = sqrt %a", true, 0.1),
        ("%a = add %sum, 1e-10\n%norm = sqrt %a", false, 0.099_503_72),
        ("%a = sqrt %sum\n%norm = max %a, 1e-10", true, 1.0),
        ("%a = sqrt %sum\n%norm = clip %a, 1e-10, inf", true, 1.0),
    ];
    for (middle, recognised, expected) in spellings {
        let body = format!(
            "%square = mul %x, %x\n%sum = reduce %square, sum, [1]\n{middle}\n%y = div %x, %norm"
        );
        becomes(&body, "l2_normalize", recognised);
        let subject =
            Subject::new(graph(&format!("%x = input : f32[1, 2]\n{body}\noutput %y")), &[3]);
        let outputs =
            subject.check(&vec![("x".into(), tensor(DType::F32, &[1, 2], &[1e-6, 0.0]))]).unwrap();
        assert!((outputs.get("y").unwrap().values::<f32>().unwrap()[0] - expected).abs() < 1e-6);
    }
}

#[test]
fn softmax() {
    let spelled = |axis: u8| {
        format!(
            "%max = reduce %x, max, [2]
             %shifted = sub %x, %max
             %exp = exp %shifted
             %sum = reduce %exp, sum, [{axis}]
             %y = div %exp, %sum"
        )
    };
    becomes(&spelled(2), "softmax", true);
    becomes(&spelled(1), "softmax", false);
}

#[test]
fn gelu_in_any_order_but_not_with_other_constants() {
    let gate =
        |divisor: &str| format!("%a = div %x, {divisor}\n%erf = erf %a\n%gate = add %erf, 1\n");
    for product in [
        "%b = mul %x, %gate\n%y = mul %b, 0.5",
        "%b = mul 0.5, %x\n%y = mul %b, %gate",
        "%b = div %gate, 2\n%y = mul %x, %b",
    ] {
        becomes(&(gate("1.4142135") + product), "gelu", true);
        becomes(&(gate("1.414") + product), "gelu", false);
    }
    let tanh = |cubic: &str| {
        format!(
            "%cube = pow %x, 3
             %a = mul %cube, {cubic}
             %b = add %x, %a
             %c = mul %b, 0.7978846
             %tanh = tanh %c
             %gate = add %tanh, 1
             %half = mul %x, 0.5
             %y = mul %half, %gate"
        )
    };
    becomes(&tanh("0.044715"), "gelu_tanh", true);
    becomes(&tanh("0.04"), "gelu_tanh", false);
}

#[test]
fn attention() {
    let spelled = |middle: &str| {
        format!("%k = transpose %x\n%scores = matmul %x, %k\n{middle}\n%y = matmul %weights, %x")
    };
    let cases = [
        (
            "%a = div %scores, 2.5\n%b = add %x, %a\n%c = add %b, %k\n%weights = softmax %c, [2]",
            true,
        ),
        (
            "%a = reshape %scores, [n, 1, 6, 6]\n%b = softmax %a, [3]\n%weights = reshape %b, [n, 6, 6]",
            true,
        ),
        ("%weights = softmax %scores, [1]", false),
        ("%a = add %scores, %x\n%b = mul %a, 0.5\n%weights = softmax %b, [2]", false),
        ("%weights = softmax %scores, [2]\noutput %weights", false),
    ];
    for (middle, recognised) in cases {
        becomes(&spelled(middle), "attention", recognised);
    }
}

#[test]
fn a_batch_norm_folds_into_weights_unless_their_result_is_needed() {
    let spelled = |extra: &str| {
        format!(
            "%w = weight normal(1, 0.3) : f32[4, 3, 3]
             %scale = weight uniform(2, 0.5, 2) : f32[4]
             %shift = weight normal(3, 1) : f32[4]
             %bias = reshape %shift, [4, 1]
             %c = conv %x, %w, groups=2
             %biased = add %c, %bias
             %y = batch_norm %biased, %scale, %shift, %shift, %scale
             {extra}"
        )
    };
    becomes(&spelled(""), "mul", false);
    becomes(&spelled("output %biased"), "mul", true);
}

#[test]
fn a_scale_folds_into_a_dot_only_along_its_columns() {
    let spelled = |weights: &str, shape: &str| {
        format!(
            "%w = weight {weights} : f32[6, 6]
             %scale = weight uniform(2, 0.5, 2) : f32[{shape}]
             %product = matmul %x, %w
             %y = mul %product, %scale"
        )
    };
    becomes(&spelled("normal(1, 0.3)", "6"), "mul", false);
    becomes(&spelled("normal(1, 0.3)", "6, 1"), "mul", true);
    becomes(&spelled("0.25", "6"), "mul", true);
}

#[test]
fn algebra_keeps_nan_infinity_and_the_sign_of_zero() {
    let text = "%x = input : f32[5]
                %times_zero = mul %x, 0
                %difference = sub %x, %x
                %ratio = div %x, %x
                %plus_zero = add %x, 0
                %sign = div 1, %plus_zero
                %root = pow %x, 0.5
                %third = div %x, 49
                %floor = floor %third
                output %times_zero
                output %difference
                output %ratio
                output %sign
                output %root
                output %floor";
    let x =
        tensor(DType::F32, &[5], &[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 49.0 * 41.0]);
    let mut subject = Subject::new(graph(text), &[0, 3]);
    subject.elementwise = true;
    let outputs = subject.check(&vec![("x".into(), x)]).unwrap();
    assert_eq!(
        format!("{:?}", outputs.get("floor").unwrap()),
        "f32[5] [NaN, inf, -inf, -0.0, 41.0]"
    );
}

#[test]
fn projections_of_one_value_merge_with_their_biases() {
    let numbers = |count: usize, step: usize| {
        format!("{:?}", Vec::from_iter((0..count).map(|at| (at * step % 23) as f32 / 7.0 - 1.5)))
    };
    for (transposed, other, products) in [(false, "x", 1), (true, "x", 1), (false, "z", 2)] {
        let project = |name: &str, from: &str, columns: usize, step: usize| {
            let (shape, order) = match transposed {
                true => ([columns, 256], [1, 0]),
                false => ([256, columns], [0, 1]),
            };
            format!(
                "%{name}0 = constant {} : f32{shape:?}\n%{name}1 = permute %{name}0, {order:?}
                 %{name} = matmul %{from}, %{name}1",
                numbers(256 * columns, step)
            )
        };
        let text = format!(
            "%x = input : f32[2, n, 256]\n%z = neg %x\n{}\n{}\n{}\n%bias = constant {} : f32[32]
             %shifted = add %k, %bias\n%y = mul %q, %shifted\n%w = abs %v\noutput %y\noutput %w",
            project("q", "x", 32, 3),
            project("k", "x", 32, 5),
            project("v", other, 64, 7),
            numbers(32, 2)
        );
        let options = CompileOptions::new().target("cpu");
        let fused = tenfuse::emit(&graph(&text), "fused", &options).unwrap();
        assert_eq!(fused.matches("contraction over").count(), products, "{fused}");
        agrees(&text, ["n"], &[[0], [1], [7]]);
    }
}
