//! Quantising graphs.

use tenfuse::{
    CancelToken, CompileOptions, DType, ErrorKind, Graph, QuantizeOptions, RunOptions, Scalar,
    Scheme, Tensor, check_quantized, compile, files, quantize, quantize_with, save_to_bytes,
};
use tenfuse_fuzz::Rng;

use crate::cli::{tenfuse, tenfuse_with};
use crate::{ENCODER, cpu, graph};

type Inputs = Vec<(String, Tensor)>;

/// Floats in -1..1, and integers in 0..64.
fn inputs(graph: &Graph, seed: u64) -> Inputs {
    let mut rng = Rng(seed);
    let ports = graph.input_ports().into_iter().map(|port| {
        let (dtype, shape) = (port.ty.dtype, port.ty.shape.iter());
        let shape: Vec<usize> = shape.map(|size| size.as_usize().unwrap_or(3)).collect();
        let elements = (0..shape.iter().product()).map(|_| match dtype.is_float() {
            true => Scalar::from_f64(dtype, rng.below(2001) as f64 / 1000.0 - 1.0),
            false => Scalar::from_f64(dtype, rng.below(64) as f64),
        });
        (port.name, Tensor::from_scalars(dtype, &shape, elements).unwrap())
    });
    ports.collect()
}

fn run(graph: &Graph, options: &CompileOptions, inputs: &Inputs) -> Vec<f64> {
    let outputs = compile(graph, options).unwrap().run(inputs).unwrap();
    outputs.iter().flat_map(|(_, tensor)| tensor.scalars().map(|x| x.to_f64())).collect()
}

fn distance(got: &[f64], want: &[f64]) -> f64 {
    let squares = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
    (squares / want.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

/// The relative error from the original. The interpreter, the CPU and a saved copy must agree.
fn loss(original: &Graph, quantized: &Graph) -> f64 {
    assert_eq!(quantized.output_ports(), original.output_ports());
    let given = inputs(quantized, 99);
    let got = run(quantized, &cpu(), &given);
    let saved = tenfuse::load_bytes(save_to_bytes(quantized).unwrap()).unwrap();
    assert_eq!(run(&saved, &cpu(), &given), got);
    let interpreted = run(quantized, &cpu().target("interp"), &given);
    assert!(distance(&got, &interpreted) < 5e-3, "{}", distance(&got, &interpreted));
    distance(&got, &run(original, &cpu(), &given))
}

/// The weights that are codes, with their types, and then the float ones with several axes.
fn stored(graph: &Graph) -> Vec<String> {
    let mut weights = graph.weights().unwrap();
    weights.retain(|(name, tensor)| tensor.shape().len() > 1 && !name.ends_with(".scales"));
    let mut all: Vec<_> = weights.iter().map(|(name, x)| format!("{name} {}", x.ty())).collect();
    all.sort();
    all
}

fn calibrated(graph: &Graph) -> QuantizeOptions {
    QuantizeOptions::new().calibration((0..8).map(|seed| inputs(graph, seed)))
}

/// Options for whole rows and for blocks.
fn both_formats() -> [QuantizeOptions; 2] {
    [QuantizeOptions::new().full_range(true), QuantizeOptions::new().block_size(32)]
}

fn refusal(graph: &Graph, options: &QuantizeOptions) -> String {
    let error = quantize_with(graph, Scheme::Int8, options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    error.to_string()
}

const DENSE: &str = "%x = input : f32[n, 96]
    %w = weight normal(1, 0.1) : f32[96, 40]
    %y = matmul %x, %w
    output %y";

/// A stem with a batch norm and a max pool, a residual block with a depthwise filter, and a join.
const CONVOLUTIONS: &str = "%x = input : f32[n, 4, 10, 10]
    %stem = weight normal(1, 0.2) : f32[16, 4, 3, 3]
    %a = conv %x, %stem, before=[1, 1], after=[1, 1]
    %gain = weight uniform(2, -2, 2) : f32[16]
    %shift = weight normal(3, 0.3) : f32[16]
    %variance = weight uniform(4, 0.5, 2) : f32[16]
    %b = batch_norm %a, %gain, %shift, %shift, %variance, epsilon=0.001
    %low = constant -inf : f32[]
    %padded = pad %b, %low, before=[0, 0, 1, 0], after=[0, 0, 1, 0]
    %windows = window %padded, axis=2, size=3, stride=2
    %most = first_max %windows, axes=[4]
    %pooled = reshape %most, [n, 16, 5, 10]
    %depthwise = weight normal(5, 0.3) : f32[16, 1, 3, 3]
    %c = conv %pooled, %depthwise, before=[1, 1], after=[1, 1], groups=16
    %d = relu %c
    %main = weight normal(6, 0.25) : f32[16, 16, 1, 1]
    %side = weight normal(7, 0.25) : f32[16, 16, 1, 1]
    %e = conv %d, %main
    %f = conv %pooled, %side
    %sum = add %e, %f
    %joined = concat %sum, %d, axis=1
    %head = weight normal(8, 0.2) : f32[8, 32, 1, 1]
    %y = conv %joined, %head
    output %y";

#[test]
fn a_product_loses_less_than_plain_rounding_would() {
    let dense = graph(DENSE);
    let blocks = QuantizeOptions::new().block_size(32);
    let wide = quantize_with(&dense, Scheme::Int8, &blocks).unwrap();
    let narrow = quantize(&dense, Scheme::Int4).unwrap();
    assert_eq!(stored(&wide), ["w.codes u8[40, 96]"]);
    assert_eq!(stored(&narrow), ["w.codes u8[40, 48]"]);
    assert!(loss(&dense, &wide) < 0.008);

    // The rows of an identity are exact in 8 bits, so the results are the weights.
    let identity = (0..96 * 96).map(|at| f32::from(at % 97 == 0)).collect();
    let identity = vec![("x".into(), Tensor::new(&[96, 96], identity).unwrap())];
    let exact = run(&dense, &cpu(), &identity);
    for (quantized, half) in [(wide, 128.0), (narrow, 8.0)] {
        let plain = (0..exact.len()).map(|at| {
            let block = (0..32).map(|row| exact[(at / 40 / 32 * 32 + row) * 40 + at % 40]);
            let scale = block.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -half;
            (exact[at] / scale).round().min(half - 1.0) * scale
        });
        let plain = distance(&plain.collect::<Vec<_>>(), &exact);
        assert!(distance(&run(&quantized, &cpu(), &identity), &exact) < 0.97 * plain);
    }
}

#[test]
fn weights_that_multiply_integers_by_rows_use_seven_bits_unless_asked() {
    let (dense, net) = (graph(DENSE), graph(CONVOLUTIONS));
    let is_narrow = |original: &Graph, options: QuantizeOptions| {
        let quantized = quantize_with(original, Scheme::Int8, &options).unwrap();
        assert!(loss(original, &quantized) < 0.04);
        let weights = quantized.weights().unwrap();
        let mut codes = weights.iter().filter(|(name, _)| name.ends_with(".codes"));
        codes.all(|(_, x)| x.scalars().all(|code| (-64.0..64.0).contains(&code.to_f64())))
    };
    assert!(is_narrow(&dense, QuantizeOptions::new()) && is_narrow(&net, calibrated(&net)));
    assert!(!is_narrow(&dense, QuantizeOptions::new().full_range(true)));
    assert!(!is_narrow(&net, calibrated(&net).full_range(true)));
    assert!(!is_narrow(&net, QuantizeOptions::new()));
}

#[test]
fn the_misses_in_a_row_cancel() {
    let dense = graph(DENSE);
    let quantized = quantize(&dense, Scheme::Int8).unwrap();
    let ones = vec![("x".into(), Tensor::new(&[1, 96], vec![1.0f32; 96]).unwrap())];
    let weights = quantized.weights().unwrap();
    let (_, scales) = weights.iter().find(|(name, _)| &**name == "w.scales").unwrap();
    let [got, want] = [&quantized, &dense].map(|graph| run(graph, &cpu(), &ones));
    for ((got, want), scale) in got.iter().zip(want).zip(scales.scalars()) {
        assert!((got - want).abs() < 0.51 * scale.to_f64(), "{got} for {want}");
    }
}

#[test]
fn weights_are_found_in_any_form() {
    let forms = [
        "%w = weight normal(1, 0.1) : f32[40, 50]\n%t = permute %w, [1, 0]\n%y = matmul %x, %t",
        "%w = weight normal(1, 0.1) : bf16[50, 40]\n%t = cast %w, to=f32\n%y = matmul %x, %t",
        "%w = weight normal(1, 0.1) : f16[50, 40]\n%t = cast %x, to=f16\n%y = matmul %t, %w",
        "%w = weight normal(1, 0.1) : f32[40, 50]\n%t = permute %x, [0, 2, 1]\n%y = matmul %w, %t",
        "%w = weight normal(1, 0.1) : f32[50, 90]\n%t = slice %w, len=[50, 40]\n%y = matmul %x, %t",
        "%w = weight normal(1, 0.1) : f32[50, 40]\n%t = add %w, %w\n%y = matmul %x, %t",
        "%w = input normal(1, 0.1) : f32[50, 40]\n%y = matmul %x, %w",
    ];
    for form in forms {
        let original = graph(&format!("%x = input : f32[n, 2, 50]\n{form}\noutput %y"));
        for (options, codes) in both_formats().into_iter().zip(["i8[40, 50]", "u8[40, 64]"]) {
            let quantized = quantize_with(&original, Scheme::Int8, &options).unwrap();
            assert_eq!(stored(&quantized), [format!("w.codes {codes}")], "{form}");
            assert!(loss(&original, &quantized) < 0.01, "{form}");
        }
    }
}

#[test]
fn weights_of_any_magnitude_and_zeros_survive() {
    for deviation in ["1e-30", "1e-7", "1e8", "1e30"] {
        let original = graph(&DENSE.replace("0.1", deviation));
        for options in both_formats() {
            let quantized = quantize_with(&original, Scheme::Int8, &options).unwrap();
            assert!(loss(&original, &quantized) < 0.01, "{deviation}");
        }
    }
    let original = graph(
        "%x = input : f32[n, 16, 4, 16]
        %mask = constant [0, 1] : f32[2]
        %w = weight normal(1, 0.1) : f32[16, 2]
        %v = weight normal(2, 0.1) : f32[2, 16, 1, 1]
        %columns = mul %w, %mask
        %each = reshape %mask, [2, 1, 1, 1]
        %filters = mul %v, %each
        %y = matmul %x, %columns
        %z = conv %x, %filters
        output %y
        output %z",
    );
    let zeros = vec![("x".to_string(), Tensor::new(&[1, 16, 4, 16], vec![0.0f32; 1024]).unwrap())];
    let on_zeros = QuantizeOptions::new().calibration([zeros.clone()]);
    for options in both_formats().into_iter().chain([calibrated(&original), on_zeros]) {
        let quantized = quantize_with(&original, Scheme::Int8, &options).unwrap();
        assert!(stored(&quantized).iter().all(|weight| weight.contains(".codes")));
        assert!(run(&quantized, &cpu(), &zeros).iter().all(|&x| x == 0.0));
        let given = inputs(&original, 0);
        let (got, want) = (run(&quantized, &cpu(), &given), run(&original, &cpu(), &given));
        assert!(
            got.iter().zip(want).all(|(&got, want)| got.is_finite() && (want != 0.0 || got == 0.0))
        );
    }
}

#[test]
fn sensitive_weights_stay_wide_and_tied_ones_are_stored_once() {
    let text = |head: &str| {
        format!(
            "%ids = input : i64[n, length]
            %table = weight normal(1, 0.5) : f32[64, 64]
            %up = weight normal(2, 0.1) : f32[64, 128]
            %down = weight normal(3, 0.1) : f32[128, 64]
            %router = weight normal(4, 0.1) : f32[64, 1]
            %turns = weight normal(5, 1) : f32[64, 64]
            %x = take %table, %ids, axis=0
            %turn = take %turns, %ids, axis=0
            %gate = matmul %x, %router
            %a = mul %turn, %gate
            %b = matmul %a, %up
            %c = matmul %b, %down
            {head}
            %y = matmul %c, %head
            output %y"
        )
    };
    let rest = [
        "router.codes u8[1, 64]",
        "table.codes u8[64, 64]",
        "turns f32[64, 64]",
        "up.codes u8[128, 32]",
    ];
    let tied = graph(&text("%head = permute %table, [1, 0]"));
    let quantized = quantize(&tied, Scheme::Int4).unwrap();
    assert_eq!(stored(&quantized), [&["down.codes u8[64, 64]"][..], &rest].concat());
    assert!(loss(&tied, &quantized) < 0.15);
    let untied = graph(&text("%head = weight normal(6, 0.1) : f32[64, 64]"));
    assert_eq!(stored(&quantize(&untied, Scheme::Int4).unwrap())[1], "head.codes u8[64, 64]");
    // An exporter may have folded the transpose.
    let copied = "%copy = weight normal(1, 0.5) : f32[64, 64]\n%t = permute %copy, [1, 0]\n%head = mul %t, 1";
    let copied = graph(&text(copied));
    assert_eq!(stored(&quantize(&copied, Scheme::Int4).unwrap()), stored(&quantized));
}

#[test]
fn a_model_that_generates_text_has_short_blocks() {
    let cached = format!(
        "%past = input : f32[m, 40]\n{DENSE}\n%all = concat %past, %y, axis=0\noutput %all"
    );
    for (text, codes) in
        [(cached, "u8[40, 96]"), (DENSE.replace("96", "16").replace("40", "8192"), "u8[8192, 32]")]
    {
        let quantized = quantize(&graph(&text), Scheme::Int8).unwrap();
        assert_eq!(stored(&quantized), [format!("w.codes {codes}")]);
    }
}

#[test]
fn branches_share_their_weights() {
    let branch = |name: &str, last: &str| {
        format!(
            "function {name} [n]
            %x = input : f32[n, 64]
            %w = weight normal(1, 0.1) : f32[64, 256]
            %p = matmul %x, %w
            %y = {last} %p
            output %y\n"
        )
    };
    let main = "%x = input : f32[n, 64]\n%flag = input : bool[]
        %both = if %flag, %x, one, other : f32[n, 256]\n%y = result %both, 0\noutput %y\n";
    let original = graph(&[main, &branch("one", "neg"), &branch("other", "relu")].concat());
    let quantized = quantize(&original, Scheme::Int4).unwrap();
    assert!(loss(&original, &quantized) < 0.1);
    assert!(save_to_bytes(&quantized).unwrap().len() < 64 * 256 * 3 / 4);
    let (given, options) = (inputs(&original, 0), QuantizeOptions::new());
    let losses = check_quantized(&original, Scheme::Int4, &options, &given, &cpu()).unwrap();
    assert!((losses.layers[0].error - losses.errors[0].1).abs() < 1e-4, "{losses}");
}

#[test]
fn calibration_rounds_each_stored_activation_once() {
    let original = graph(CONVOLUTIONS);
    let rounded = |graph: &Graph| graph.to_string().matches("= round ").count();
    let weights_only = quantize(&original, Scheme::Int8).unwrap();
    assert!(stored(&weights_only).contains(&"depthwise f32[16, 1, 3, 3]".into()));
    assert_eq!(rounded(&weights_only), 0);
    assert!(loss(&original, &weights_only) < 0.015);

    let quantized = quantize_with(&original, Scheme::Int8, &calibrated(&original)).unwrap();
    assert!(stored(&quantized).iter().all(|weight| weight.contains(".codes i8")));
    // The input, the stem, the depthwise result, one residual branch, and both parts of the join.
    assert_eq!(rounded(&quantized), 6, "{quantized}");
    assert!(loss(&original, &quantized) < 0.04);
    let alone = quantize_with(&original, Scheme::Int8, &calibrated(&original).threads(1)).unwrap();
    assert_eq!(save_to_bytes(&alone).unwrap(), save_to_bytes(&quantized).unwrap());

    let half = graph(&CONVOLUTIONS.replace("f32", "f16"));
    assert!(loss(&half, &quantize_with(&half, Scheme::Int8, &calibrated(&half)).unwrap()) < 0.04);
}

#[test]
fn kept_layers_stay_exact() {
    let original = graph(CONVOLUTIONS);
    let options = calibrated(&original).keep("st*").keep("y");
    let floats = stored(&quantize_with(&original, Scheme::Int8, &options).unwrap());
    let floats: Vec<_> = floats.iter().filter(|weight| weight.contains("f32")).collect();
    assert_eq!(floats, ["head f32[8, 32, 1, 1]", "stem f32[16, 4, 3, 3]"]);

    let both = graph(&format!("{CONVOLUTIONS}\noutput %d"));
    let options = calibrated(&both).keep("stem").keep("depthwise");
    let quantized = quantize_with(&both, Scheme::Int8, &options).unwrap();
    let given = inputs(&both, 9);
    let [got, want] = [quantized, both].map(|x| run(&x, &cpu(), &given).split_off(3 * 8 * 50));
    assert!(distance(&got, &want) < 1e-5);
}

#[test]
fn a_kept_norm_leaves_its_convolution_to_be_quantised() {
    let original = graph(CONVOLUTIONS);
    for name in ["b", "gain"] {
        let options = QuantizeOptions::new().keep(name);
        let quantized = quantize_with(&original, Scheme::Int8, &options).unwrap();
        assert!(stored(&quantized).contains(&"stem.codes i8[16, 36]".into()));
        assert!(loss(&original, &quantized) < 0.015);
    }
}

#[test]
fn a_slice_of_an_input_has_its_own_range() {
    let original = graph(
        "%x = input : f32[n, 5, 6, 6]
        %units = constant [1, 1, 1, 1, 5000] : f32[5]
        %each = reshape %units, [5, 1, 1]
        %measured = mul %x, %each
        %colours = slice %measured, [n, 4, 6, 6]
        %w = weight normal(1, 0.2) : f32[8, 4, 3, 3]
        %y = conv %colours, %w
        output %y",
    );
    let quantized = quantize_with(&original, Scheme::Int8, &calibrated(&original)).unwrap();
    assert!(loss(&original, &quantized) < 0.02);
}

#[test]
fn an_input_with_a_default_stays_one_unless_it_is_quantised() {
    let original = graph(
        "%x = input normal(1, 1) : f32[3, 32]
        %ids = input : i64[3]
        %boost = input 1 : f32[64]
        %right = input normal(2, 0.1) : f32[32, 32]
        %left = input normal(3, 0.1) : f32[20, 32]
        %kept = input normal(4, 0.1) : f32[32, 32]
        %a = matmul %x, %right
        %t = permute %a, [1, 0]
        %b = matmul %left, %t
        %picked = take %boost, %ids, axis=0
        %y = mul %b, %picked
        %z = matmul %a, %kept
        output %y
        output %z",
    );
    let options = QuantizeOptions::new().keep("kept");
    let quantized = quantize_with(&original, Scheme::Int8, &options).unwrap();
    let names: Vec<_> = quantized.input_ports().into_iter().map(|port| port.name).collect();
    assert_eq!(names, ["x", "ids", "boost", "kept"]);
    assert_eq!(stored(&quantized), ["left.codes i8[20, 32]", "right.codes i8[32, 32]"]);
}

#[test]
fn a_faint_channel_keeps_its_precision() {
    let gains = format!("{:?}", Vec::from_iter((0..40).map(|at| if at == 0 { 1e-5 } else { 1.0 })));
    let original = graph(&format!(
        "%x = input : f32[n, 64]\n%w = weight normal(1, 0.1) : f32[64, 40]
        %gains = constant {gains} : f32[40]\n%v = mul %w, %gains\n%all = matmul %x, %v
        %y = slice %all, [n, 1]\noutput %y"
    ));
    for options in both_formats() {
        assert!(loss(&original, &quantize_with(&original, Scheme::Int8, &options).unwrap()) < 0.03);
    }
}

#[test]
fn every_weight_that_check_names_can_be_kept() {
    let original = graph(
        "%x = input : f32[n, 32]
        %fused = weight normal(1, 0.1) : f32[32, 64]
        %one = slice %fused, [32, 32]
        %other = slice %fused, [32, 32], start=[0, 32]
        %first = weight normal(2, 0.1) : f32[32, 32]
        %copy = weight normal(2, 0.1) : f32[32, 32]
        %a = matmul %x, %one
        %b = matmul %a, %other
        %c = matmul %b, %first
        %y = matmul %c, %copy
        output %y",
    );
    let (given, options) = (inputs(&original, 0), QuantizeOptions::new());
    let losses = check_quantized(&original, Scheme::Int8, &options, &given, &cpu()).unwrap();
    let mut names: Vec<_> = losses.layers.iter().map(|layer| &*layer.weight).collect();
    names.sort_unstable();
    assert_eq!(names, ["copy", "first", "fused", "fused"]);
}

#[test]
fn a_product_stays_on_integers_when_one_row_is_picked() {
    let original = graph(
        "%x = input : f32[b, n, 32]
        %query = weight normal(1, 0.1) : f32[32, 32]
        %key = weight normal(2, 0.1) : f32[32, 32]
        %q = matmul %x, %query
        %k = matmul %x, %key
        %last = constant -1 : i64[]
        %y = take %q, %last, 1
        output %y
        output %k",
    );
    let quantized = quantize(&original, Scheme::Int8).unwrap();
    assert!(loss(&original, &quantized) < 0.02);
    let kernels = tenfuse::emit(&quantized, "kernels", &cpu()).unwrap();
    assert_eq!(kernels.matches("packed i8").count(), 2, "{kernels}");
}

#[test]
fn what_cannot_be_quantised_is_refused() {
    let (dense, plain) = (graph(DENSE), QuantizeOptions::new);
    assert!("int3".parse::<Scheme>().unwrap_err().to_string().contains("'int3'; choose int8"));
    assert!(refusal(&dense, &plain().keep("v*")).contains("no node or weight matches 'v*'"));
    assert!(
        refusal(&dense, &plain().keep("w")).contains("nothing to quantise, besides what is kept")
    );
    for nothing in [
        graph("%x = input : f32[n]\n%y = exp %x\noutput %y"),
        graph(&DENSE.replace("normal(1, 0.1)", "inf")),
        graph(&DENSE.replace("f32", "f64")),
        quantize(&tenfuse::load(ENCODER).unwrap(), Scheme::Int4).unwrap(),
        quantize(&graph(CONVOLUTIONS), Scheme::Int8).unwrap(),
    ] {
        assert!(refusal(&nothing, &plain()).contains("nothing to quantise"));
    }

    let token = CancelToken::new();
    token.cancel();
    let cancelled = plain().run_options(&RunOptions::new().cancel_token(&token));
    let error = quantize_with(&dense, Scheme::Int8, &cancelled).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
}

#[test]
fn bad_calibration_data_is_refused() {
    for (model, shape) in [(graph(DENSE), vec![96]), (graph(CONVOLUTIONS), vec![4, 10, 10])] {
        let after_one = |name: &str, rows: usize, shape: &[usize], fill: f64| {
            let shape = [&[rows], shape].concat();
            let elements = (0..shape.iter().product()).map(|_| Scalar::from_f64(DType::F32, fill));
            let bad =
                vec![(name.into(), Tensor::from_scalars(DType::F32, &shape, elements).unwrap())];
            let error =
                refusal(&model, &QuantizeOptions::new().calibration([inputs(&model, 0), bad]));
            assert!(error.starts_with("calibration sample 2: "), "{error}");
            error
        };
        let none = QuantizeOptions::new().calibration([] as [Inputs; 0]);
        assert!(refusal(&model, &none).contains("the calibration data is empty"));
        assert!(after_one("x", 0, &shape, 1.0).contains("it is empty"));
        assert!(after_one("x", 1, &[5], 1.0).contains("input 'x'"));
        assert!(after_one("image", 1, &shape, 1.0).contains("no input 'image'"));
        assert!(after_one("x", 1, &shape, f64::NAN).contains("input 'x' is not finite"));
        if shape.len() > 1 {
            assert!(after_one("x", 1, &shape, 3e38).contains("gives a NaN or an infinity"));
        }
    }
}

#[test]
fn check_ranks_layers_by_what_they_do_to_the_outputs() {
    let original = graph(
        "%x = input : f32[n, 64]
        %quiet = weight normal(1, 0.001) : f32[64, 64]
        %loud = weight normal(2, 0.1) : f32[64, 64]
        %a = matmul %x, %quiet
        %b = matmul %x, %loud
        %y = add %a, %b
        output %y",
    );
    let given = inputs(&original, 0);
    let check =
        |options| check_quantized(&original, Scheme::Int4, &options, &given, &cpu()).unwrap();
    let all = check(QuantizeOptions::new());
    let [worst, best] = &all.layers[..] else { panic!("{all}") };
    assert_eq!((&*worst.node, &*worst.weight, worst.bits), ("b", "loud", 4));
    assert!(worst.error > 0.05 && best.error < 0.002, "{all}");
    let kept = check(QuantizeOptions::new().keep(&worst.weight));
    assert!((kept.errors[0].1 - best.error).abs() < 1e-5, "{kept}");

    let net = graph(CONVOLUTIONS);
    let losses = check_quantized(&net, Scheme::Int8, &calibrated(&net), &inputs(&net, 9), &cpu());
    let losses = losses.unwrap();
    assert_eq!(losses.layers.len(), 5);
    assert!(
        losses.layers.iter().all(|x| 0.0 < x.error && x.error < losses.errors[0].1),
        "{losses}"
    );
}

#[test]
fn the_command_line_quantises() {
    let folder = tempfile::tempdir().unwrap();
    let within =
        |line: &str| tenfuse_with(folder.path(), &[], &line.split(' ').collect::<Vec<_>>());
    let (net, path) = (graph(CONVOLUTIONS), |name: &str| folder.path().join(name));
    tenfuse::save_with(&net, path("net.tfx"), &cpu().opt_level(1)).unwrap();
    let samples = [inputs(&net, 0), inputs(&net, 1)];
    for (name, sample) in ["a.npz", "b.safetensors"].into_iter().zip(&samples) {
        files::write_tensors(path(name), [("x", &sample[0].1)]).unwrap();
    }
    let ran = within(
        "compile net.tfx --quantize int8 --calibration a.npz b.safetensors --keep head -o q.tfx",
    );
    assert_eq!((ran.status, &*ran.err), (0, ""));
    let options = QuantizeOptions::new().calibration(samples).keep("head");
    let expected = quantize_with(&net, Scheme::Int8, &options).unwrap();
    let expected = compile(&expected, &cpu().opt_level(1)).unwrap().save_to_bytes().unwrap();
    assert!(std::fs::read(path("q.tfx")).unwrap() == expected);
    assert_eq!(within("compile q.tfx --emit object -o q.o").status, 0);

    assert_eq!(within("run net.tfx --quantize int3").status, 2);
    assert_eq!(within("run net.tfx --calibration a.npz").status, 2);
    let ran = within("run net.tfx --quantize int8 --calibration missing.npz");
    assert!(ran.status == 1 && ran.err.contains("missing.npz"), "{}", ran.err);
    let ran = tenfuse(&["check", ENCODER, "--quantize", "int4", "--dim", "length=4"]);
    assert!(ran.status == 0 && ran.out.contains("weight 'value.weight' in 4 bits"), "{}", ran.out);
}
