//! Gradients: against central differences in f64, at first and second order, and on each target.

use tenfuse::{CompileOptions, DType, GradOptions, Graph, Module, Scalar, Tensor};
use tenfuse_ir::{BinaryOp, Builder, ReduceOp};

use crate::harness::{Draw, Inputs, Rng, Subject, graph, seeds, targets, tensor};

const STEP: f64 = 1e-5;

fn interpreted(graph: &Graph) -> Module {
    tenfuse::compile(graph, &CompileOptions::new().target("interp")).unwrap()
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

fn float_inputs(graph: &Graph) -> Vec<String> {
    let floats = graph.input_ports().into_iter().filter(|port| port.ty.dtype.is_float());
    floats.map(|port| port.name).collect()
}

/// Floats in -2..2 that are almost surely distinct, and so lie on no kink.
fn spread(rng: &mut Rng, like: &Tensor) -> Tensor {
    let values: Vec<f64> =
        (0..like.len()).map(|_| rng.bits() as f64 / 2f64.powi(62) - 2.0).collect();
    tensor(like.dtype(), like.shape(), &values)
}

/// The graph with a scalar output `name`: the sum of the sines of some outputs, which gives each of
/// their elements a cotangent of its own.
fn summarised(graph: &Graph, name: &str, outputs: &[String]) -> Graph {
    let mut b = Builder::from(graph.clone());
    let mut terms = Vec::new();
    for output in graph.outputs().iter().filter(|output| outputs.contains(&output.name)) {
        let axes: Vec<usize> = (0..b.shape(output.value).len()).collect();
        let bent = b.unary(tenfuse_ir::UnaryOp::Sin, output.value).unwrap();
        let sum = b.reduce(ReduceOp::Sum, bent, &axes).unwrap();
        terms.push(b.reshape(sum, &[]).unwrap());
    }
    let total = tenfuse_ops::combined(&mut b, BinaryOp::Add, &terms).unwrap();
    b.output(name, total).unwrap();
    b.finish().unwrap()
}

/// The graph with `f`, made from its float outputs, and `g`, made from the gradients of `f`, and
/// with the gradients of both.
fn twice(graph: &Graph) -> Graph {
    let wrt = float_inputs(graph);
    let floats = graph.output_ports().into_iter().filter(|port| port.ty.dtype.is_float());
    let first = summarised(graph, "f", &floats.map(|port| port.name).collect::<Vec<_>>());
    let first = tenfuse::grad(&first, "f", &wrt).unwrap_or_else(|error| panic!("{error}\n{graph}"));
    let gradients: Vec<String> = wrt.iter().map(|name| format!("df_d{name}")).collect();
    let second = tenfuse::grad(&summarised(&first, "g", &gradients), "g", &wrt);
    let second = second.unwrap_or_else(|error| panic!("{error}\n{first}"));
    second.verify().unwrap();
    second
}

/// Compares each gradient, along a random direction, with a central difference.
fn difference(module: &Module, inputs: &Inputs, rng: &mut Rng) -> Result<(), String> {
    let outputs = module.run(inputs).unwrap();
    for (position, (name, x)) in inputs.iter().enumerate().filter(|x| x.1.1.dtype().is_float()) {
        let direction = numbers(&spread(rng, x));
        let moved = [1.0, -1.0, 2.0, -2.0].map(|steps: f64| {
            let values = numbers(x).into_iter().zip(&direction).map(|(x, d)| x + steps * STEP * d);
            let mut inputs = inputs.clone();
            inputs[position].1 = tensor(DType::F64, x.shape(), &values.collect::<Vec<_>>());
            module.run(&inputs).unwrap()
        });
        for of in ["f", "g"] {
            let gradient = outputs.get(&format!("d{of}_d{name}")).unwrap();
            assert_eq!(gradient.ty(), x.ty());
            let terms = || numbers(gradient).into_iter().zip(&direction).map(|(g, d)| g * d);
            let at = moved.each_ref().map(|outputs| numbers(outputs.get(of).unwrap())[0]);
            let expected = (8.0 * (at[0] - at[1]) - (at[2] - at[3])) / (12.0 * STEP);
            let (got, scale) = (terms().sum::<f64>(), terms().map(f64::abs).sum::<f64>().max(1.0));
            if (got - expected).abs() > 1e-6 * scale || (got - expected).is_nan() {
                return Err(format!("d{of}_d{name} gives {got}, and differences {expected}"));
            }
        }
    }
    Ok(())
}

fn draw(graph: &Graph, sizes: &[(&str, i64)], rng: &mut Rng) -> Inputs {
    let mut inputs = rng.inputs(graph, sizes);
    for (_, x) in inputs.iter_mut().filter(|(_, x)| x.dtype().is_float()) {
        *x = spread(rng, x);
    }
    inputs
}

/// Each kernel costs a simulated GPU seconds, so it gets only the optimised program.
fn subject(graph: Graph) -> Subject {
    Subject::new(graph, if targets() == ["cpu"] { &[0, 3] } else { &[3] })
}

fn check_at(graph: &Graph, calls: impl IntoIterator<Item = Inputs>) {
    let subject = subject(twice(graph));
    let oracle = interpreted(&subject.graph);
    for inputs in calls {
        subject.check(&inputs).unwrap();
        let checked = difference(&oracle, &inputs, &mut Rng(1));
        checked.unwrap_or_else(|fault| panic!("{fault}\ninputs: {inputs:?}\n{graph}"));
    }
}

/// Checks a graph in f64. Each entry of `calls` has a value for each of `symbols`.
fn differentiates<const N: usize>(text: &str, symbols: [&str; N], calls: &[[i64; N]]) {
    matches_differences(&graph(text), symbols, calls);
}

pub fn matches_differences<const N: usize>(graph: &Graph, symbols: [&str; N], calls: &[[i64; N]]) {
    let mut rng = Rng(7);
    let sizes = |values: &[i64; N]| symbols.into_iter().zip(*values).collect::<Vec<_>>();
    check_at(graph, calls.iter().map(|values| draw(graph, &sizes(values), &mut rng)));
}

/// Checks some operations of `%x` and `%y`, which are declared by `inputs`, in one graph.
fn operations<const N: usize>(
    inputs: &str,
    lines: &[&str],
    symbols: [&str; N],
    calls: &[[i64; N]],
) {
    let lines = lines.iter().enumerate().map(|(n, line)| format!("%r{n} = {line}\noutput %r{n}\n"));
    differentiates(&format!("{inputs}\n{}", lines.collect::<String>()), symbols, calls);
}

/// The gradients of `y` with respect to vectors of f64, on the interpreter and on each target.
fn gradients(text: &str, inputs: &[(&str, &[f64])]) -> Vec<Vec<f64>> {
    let wrt: Vec<&str> = inputs.iter().map(|(name, _)| *name).collect();
    let subject = subject(tenfuse::grad(&graph(text), "y", &wrt).unwrap());
    let ports = subject.graph.input_ports();
    let inputs = inputs.iter().zip(ports).map(|((name, values), port)| {
        let shape = port.ty.static_shape().unwrap_or(vec![values.len()]);
        (name.to_string(), tensor(port.ty.dtype, &shape, values))
    });
    let outputs = subject.check(&inputs.collect()).unwrap();
    wrt.iter().map(|name| numbers(outputs.get(&format!("dy_d{name}")).unwrap())).collect()
}

#[test]
fn elementwise_functions() {
    let inputs = "%x = input : f64[n]\n%a = abs %x\n%p = add %a, 0.5";
    let anywhere = ["neg", "exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "floor", "ceil"];
    let named = ["round", "relu", "gelu", "gelu_tanh", "dropout", "recall"];
    let lines = anywhere.iter().chain(&named).map(|op| format!("{op} %x"));
    let lines: Vec<_> =
        lines.chain(["sqrt", "log", "log1p"].map(|op| format!("{op} %p"))).collect();
    operations(inputs, &lines.iter().map(String::as_str).collect::<Vec<_>>(), ["n"], &[[9], [0]]);
}

#[test]
fn operands_that_broadcast_only_at_run_time() {
    let inputs = "%x = input : f64[n, 3]\n%y = input : f64[m, k]\n%a = abs %y\n%p = add %a, 0.5
                  %c = lt %x, %y\n%low = sub %y, 0.5";
    let lines = [
        "add %x, %y",
        "sub %x, %y",
        "mul %x, %y",
        "mul %x, %x",
        "div %x, %p",
        "rem %x, %p",
        "pow %p, %x",
        "pow %x, 3",
        "max %x, %y",
        "min %x, %y",
        "select %c, %x, %y",
        "clip %x, %low, %p",
    ];
    let calls = [[4, 4, 3], [1, 4, 3], [4, 1, 1], [1, 1, 3], [0, 1, 3], [1, 0, 1], [0, 0, 3]];
    operations(inputs, &lines, ["n", "m", "k"], &calls);
}

#[test]
fn views() {
    let inputs = "%x = input : f64[n, 6]\n%fill = input : f64[]\n%y = input : f64[n, m]";
    let lines = [
        "reshape %x, [3, n, 2]",
        "transpose %x",
        "broadcast %y, [2, n, m]",
        "slice %x, start=[1, 5], len=[max(n - 1, 0), 3], step=[1, -2]",
        "slice %y, start=[0, 1], len=[n, div(m, 3)], step=[1, 3]",
        "slice %y, start=[2, 0], len=[max(n - 2, 0), min(m, 2)]",
        "pad %y, %fill, before=[1, n], after=[0, 2]",
        "concat %x, %y, %x, 1",
    ];
    operations(inputs, &lines, ["n", "m"], &[[3, 7], [1, 1], [0, 2], [2, 0]]);
}

#[test]
fn windows() {
    let lines = [
        "window %x, 1, 3",
        "window %x, 1, 3, stride=3",
        "window %x, 1, 2, stride=3, dilation=4",
        "window %x, 1, 9, stride=2",
        "window %x, 1, n",
    ];
    operations("%x = input : f64[n, m]", &lines, ["n", "m"], &[[2, 14], [1, 9]]);
}

#[test]
fn gathers_and_scatters_with_repeated_indices() {
    let inputs = "%x = input : f64[4, n]\n%i = input : i64[m, n]\n%u = input : f64[m, n]";
    let combined =
        ["sum", "max", "min", "prod"].map(|op| format!("scatter %x, %u, %i, [index, 1], {op}"));
    let mut lines = vec!["gather %x, %i, [index, 1]", "take %x, %i, 0"];
    lines.extend(combined.iter().map(String::as_str));
    operations(inputs, &lines, ["n", "m"], &[[3, 7], [2, 0]]);

    // Which of several updates to one place is the last is defined only off the GPU.
    let text = "%x = input : f64[4]\n%u = input : f64[3]\n%i = constant [2, 0, -3] : i64[3]
                %y = scatter %x, %u, %i, [index]\noutput %y";
    differentiates(text, [], &[[]]);
    let repeated = twice(&graph(&text.replace("-3", "2")));
    difference(&interpreted(&repeated), &draw(&repeated, &[], &mut Rng(0)), &mut Rng(1)).unwrap();
}

#[test]
fn reductions_and_scans() {
    let inputs = "%x = input : f64[n, 3, m]\n%order = argsort %x, 1";
    let mut lines = vec!["first_max %x, [0, 2]".into(), "gather %x, %order, [0, index, 2]".into()];
    for op in ["sum", "prod", "max", "min"] {
        lines.extend([format!("reduce %x, {op}, [0, 2]"), format!("scan %x, {op}, 2")]);
    }
    operations(
        inputs,
        &lines.iter().map(String::as_str).collect::<Vec<_>>(),
        ["n", "m"],
        &[[2, 3], [1, 1]],
    );
}

#[test]
fn products_with_factors_of_zero() {
    let text = "%x = input : f64[4, 4]\n%a = reduce %x, prod, [1]\n%b = scan %x, prod, 1
                %i = constant [0, 0, 1, 0] : i64[4]\n%r = reshape %i, [1, 4]
                %j = broadcast %r, [4, 4]\n%c = scatter %x, %x, %j, [0, index], prod
                output %a\noutput %b\noutput %c";
    let x = [0.5, 0., 1.5, -1., 0., 0.7, 0., 1.2, 0., 0., 0., 1.1, 0.3, -0.8, 1.4, 0.];
    check_at(&graph(text), [vec![("x".into(), tensor(DType::F64, &[4, 4], &x))]]);
}

const CONTRACTIONS: [(&str, &[&str]); 3] = [
    (
        "%x = input : f64[n, m, 3]\n%w = input : f64[3, 2]\n%t = transpose %w\n%u = transpose %x
         %v = input : f64[n, m, 2]",
        &["matmul %x, %w", "matmul %v, %t", "matmul %x, %u", "matmul %t, %u"],
    ),
    (
        "%x = input : f64[n, 4, m, 5]\n%w = input : f64[2, 4, 3, 2]\n%g = input : f64[6, 2, 2, 2]
         %d = input : f64[8, 1, 3, 3]\n%p = input : f64[3, 4, 1, 1]",
        &[
            "conv %x, %w, before=[1, 3], after=[2, 0], strides=[2, 3]",
            "conv %x, %g, dilations=[2, 1], groups=2",
            "conv %x, %d, before=[1, 1], after=[1, 1], groups=4",
            "conv %x, %g, before=[2, 1], strides=[2, 2], groups=2",
            "conv %x, %w, before=[1, 1], after=[1, 0], strides=[2, 1]",
            "conv %x, %p, before=[1, 0], strides=[2, 2]",
        ],
    ),
    (
        "%x = input : f64[n, 2, m]\n%w = input : f64[3, 2, 2]
         %c = input : f64[1, 2, 3, m, 2]\n%k = input : f64[2, 2, 2, 2, 1]",
        &["conv %x, %w, strides=[2]", "conv %c, %k, after=[0, 1, 0], strides=[1, 2, 1]"],
    ),
];

#[test]
fn products_and_convolutions() {
    for (inputs, lines) in CONTRACTIONS {
        // Smaller results keep the sines from turning too fast for differences.
        let scaled =
            |(n, line)| format!("%c{n} = {line}\n%r{n} = mul %c{n}, 0.125\noutput %r{n}\n");
        let text =
            format!("{inputs}\n{}", lines.iter().enumerate().map(scaled).collect::<String>());
        differentiates(&text, ["n", "m"], &[[2, 4], [1, 5], [0, 3]]);

        // Only f32 takes the routines for contractions.
        let narrow = graph(&text.replace("f64", "f32"));
        let outputs: Vec<_> = narrow.outputs().iter().map(|output| output.name.clone()).collect();
        let subject = subject(
            tenfuse::grad(&summarised(&narrow, "f", &outputs), "f", &float_inputs(&narrow))
                .unwrap(),
        );
        for sizes in [[("n", 2), ("m", 4)], [("n", 3), ("m", 9)]] {
            subject.check(&Rng(3).inputs(&narrow, &sizes)).unwrap();
        }
    }
}

#[test]
fn a_convolution_of_nothing_but_padding() {
    let inputs = "%x = input : f64[1, 2, n]\n%w = input : f64[1, 2, 2]";
    operations(inputs, &["conv %x, %w, before=[1], after=[1]"], ["n"], &[[0], [2]]);
}

#[test]
fn normalisations() {
    let inputs = "%x = input : f64[n, 4, m]\n%s = input : f64[4]\n%b = input : f64[4]
                  %v = exp %s\n%t = input : f64[m]";
    let bare = ["softmax", "log_softmax"].map(|op| format!("{op} %x, [1, 2]"));
    let scaled = ["standardize", "rms_normalize", "l2_normalize"]
        .map(|op| format!("{op} %x, [1], epsilon=0.1"));
    let lines: Vec<&str> = bare.iter().chain(&scaled).map(String::as_str).collect();
    operations(inputs, &lines, ["n", "m"], &[[2, 3], [1, 1]]);
    let layers = [
        "layer_norm %x, %t, %t, [2], epsilon=0.5",
        "rms_norm %x, %t, [2], epsilon=0.5",
        "batch_norm %x, %s, %b, %b, %v",
        "instance_norm %x, %s, %b, epsilon=0.5",
        "group_norm %x, %s, %b, 2, epsilon=0.5",
    ];
    operations(inputs, &layers, ["n", "m"], &[[2, 3], [1, 1]]);
}

#[test]
fn attention_with_a_row_that_is_wholly_masked() {
    let inputs = "%q = input : f64[n, 2, 3]\n%k = input : f64[n, m, 3]\n%v = input : f64[n, m, 2]
                  %bias = input : f64[n, 2, m]\n%rows = constant [-inf, 0] : f64[2, 1]
                  %mask = add %bias, %rows\n%blind = lt %rows, 0
                  %raw = attention %q, %k, %v, %mask, scale=0.5";
    let lines = [
        "attention %q, %k, %v, %bias, scale=0.5",
        "attention %q, %k, %v, %mask, scale=0.5, zero_nan=true",
        "select %blind, 0, %raw",
        "attention %k, %k, %k, scale=0.25",
    ];
    operations(inputs, &lines, ["n", "m"], &[[2, 3], [1, 1]]);
}

#[test]
fn branches_and_recursive_calls() {
    let text = "%x = input : f64[n]\n%w = input : f64[n]\n%depth = input : u8[]
        %called = call %x, %w, %depth, repeat : f64[m]\n%y = result %called, 0\noutput %y
        function repeat
        %x = input : f64[len]\n%w = input : f64[len]\n%depth = input : u8[]
        %more = gt %depth, 3\n%chosen = if %more, %x, %w, %depth, deeper, last : f64[k]
        %y = result %chosen, 0\noutput %y
        function deeper
        %x = input : f64[len]\n%w = input : f64[len]\n%depth = input : u8[]
        %product = mul %x, %w\n%next = tanh %product\n%less = sub %depth, 1
        %called = call %next, %w, %less, repeat : f64[k]\n%y = result %called, 0\noutput %y
        function last
        %x = input : f64[len]\n%w = input : f64[len]\n%depth = input : u8[]
        %y = concat %x, %x, 0\noutput %y";
    differentiates(text, ["n"], &[[3], [2], [1], [2], [0]]);
}

/// A recurrence whose state starts as a constant, and whose steps are all collected.
#[test]
fn loops() {
    let text = "%xs = input : f64[t, n]\n%w = input : f64[n]\n%zero = constant 0 : f64[]
        %start = broadcast %zero, [n]\n%first = constant 0 : i64[]
        %steps = sizes [t]\n%count = reshape %steps, []\n%any = lt %first, %count
        %ran = loop %any, %first, %start, %xs, %w, %count, step, carried=2 : i64[], f64[n], f64[k, n]
        %last = result %ran, 1\n%all = result %ran, 2\noutput %last\noutput %all
        function step
        %i = input : i64[]\n%h = input : f64[n]\n%xs = input : f64[t, n]\n%w = input : f64[n]
        %count = input : i64[]\n%x = take %xs, %i, 0\n%kept = mul %h, %w\n%sum = add %kept, %x
        %next = tanh %sum\n%j = add %i, 1\n%again = lt %j, %count
        output %again\noutput %j\noutput %next\noutput %sum";
    differentiates(text, ["t", "n"], &[[4, 2], [1, 3], [0, 2]]);
}

/// A loop over the rows of `%xs`, whose body makes `%next` and `%seen` from `%h`, `%x` and `%w`.
fn over_rows([start, within, last]: [&str; 3], body: &str) -> String {
    format!(
        "%xs = input : f64[t, n, 4]\n%w = input : f64[4, 4]\n%h = input : {start}
         %first = constant 0 : i64[]\n%steps = sizes [t]\n%count = reshape %steps, []
         %any = lt %first, %count
         %ran = loop %any, %first, %h, %xs, %w, %count, step, carried=2 : i64[], {last}, f64[t, n, 4]
         %last = result %ran, 1\n%all = result %ran, 2\noutput %last\noutput %all
         function step [t, n]
         %i = input : i64[]\n%h = input : {within}\n%xs = input : f64[t, n, 4]
         %w = input : f64[4, 4]\n%count = input : i64[]\n%x = take %xs, %i, 0\n{body}
         %j = add %i, 1\n%again = lt %j, %count
         output %again\noutput %j\noutput next = %next\noutput seen = %seen"
    )
}

#[test]
fn loops_with_products_gates_and_rows() {
    let gated = "%part = slice %w, len=[4, 2], start=[0, 1]\n%turned = transpose %part
        %own = dot %h, %turned\n%input = dot %x, %w\n%seen = add %own, %input
        %a = slice %seen, len=[n, 2]\n%b = slice %seen, len=[n, 2], start=[0, 2]
        %gate = sigmoid %a\n%new = tanh %b\n%next = mul %gate, %new";
    let chosen = "%sums = dot %h, %w\n%bent = tanh %sums\n%next = max %bent, %x\n%seen = sin %h";
    let written = "%seen = dot %x, %w\n%at = broadcast %i, [n, 4]\n%old = take %h, %i, 0
        %new = mul %old, %seen\n%next = scatter %h, %new, %at, [index, 0, 1]";
    let joined = "%seen = dot %x, %w\n%piece = sin %seen\n%next = concat %h, %piece, 1";
    for (types, body) in [
        (["f64[n, 2]"; 3], gated),
        (["f64[n, 4]"; 3], chosen),
        (["f64[t, n, 4]"; 3], written),
        (["f64[n, 3]", "f64[n, len]", "f64[n, k]"], joined),
    ] {
        differentiates(&over_rows(types, body), ["t", "n"], &[[3, 2], [1, 1], [0, 2], [2, 0]]);
    }
}

#[test]
fn what_a_loop_computes_in_vain_has_no_gradient() {
    // The root of 0 has an infinite derivative. It is the last state, or one that is passed over.
    for (body, result, expected) in [
        ("%less = sub %h, 1\n%next = sqrt %less", 2, 1.0 + 0.5),
        (
            "%root = sqrt %h\n%less = sub %root, 1\n%last = eq %left, 1\n%one = constant 1 : f64[1]
          %late = sqrt %less\n%next = select %last, %one, %late",
            1,
            0.0,
        ),
    ] {
        let text = format!(
            "%x = input : f64[1]\n%two = constant 2 : i64[]\n%go = constant true : bool[]
             %ran = loop %go, %two, %x, step, carried=2 : i64[], f64[1], f64[2, 1]
             %y = result %ran, {result}\noutput %y
             function step\n%left = input : i64[]\n%h = input : f64[1]\n{body}
             %fewer = sub %left, 1\n%again = gt %fewer, 0
             output %again\noutput %fewer\noutput %next\noutput %h"
        );
        assert_eq!(gradients(&text, &[("x", &[result.into()])]), [[expected]]);
    }
}

#[test]
fn a_loop_whose_state_grows() {
    let text =
        "%x = input : f64[n]\n%w = input : f64[]\n%lens = sizes [n]\n%len = reshape %lens, []
        %any = lt %len, 6\n%ran = loop %any, %x, %w, double, carried=1 : f64[m]
        %y = result %ran, 0\noutput %y
        function double
        %x = input : f64[len]\n%w = input : f64[]\n%scaled = mul %x, %w\n%bent = sin %scaled
        %longer = concat %x, %bent, 0\n%lens = sizes [2*len]\n%len = reshape %lens, []
        %again = lt %len, 6\noutput %again\noutput %longer";
    differentiates(text, ["n"], &[[1], [3], [6]]);
}

#[test]
fn random_graphs() {
    let (mut calls, mut accepted) = (0, 0);
    for seed in seeds("TENFUSE_TEST_GRADIENT_SEEDS", "0..40") {
        let checked = std::panic::catch_unwind(|| {
            let (graph, mut rng) =
                (tenfuse_fuzz::differentiable(seed, DType::F64).unwrap(), Rng(seed));
            let (forward, subject) = (interpreted(&graph), Subject::new(twice(&graph), &[3]));
            let oracle = interpreted(&subject.graph);
            [(3, 2, 3), (2, 1, 1), (0, 2, 1)].map(|(n, m, n_or_1)| {
                let sizes = [("n", n), ("m", m), ("n_or_1", n_or_1)];
                let inputs = draw(&graph, &sizes, &mut rng);
                // A gradient must accept whatever its model does.
                let ran = forward.run(&inputs).is_ok();
                assert_eq!(
                    subject.check(&inputs).err().map(|e| e.to_string()).filter(|_| ran),
                    None
                );
                // A step may cross a kink, but hardly at two points in a row.
                if ran && difference(&oracle, &inputs, &mut rng).is_err() {
                    let mut again = inputs.clone();
                    again
                        .iter_mut()
                        .filter(|x| x.1.dtype().is_float())
                        .for_each(|x| x.1 = spread(&mut rng, &x.1));
                    difference(&oracle, &again, &mut rng)
                        .unwrap_or_else(|fault| panic!("{fault}\n{graph}"));
                }
                ran
            })
        });
        let ran = checked.unwrap_or_else(|_| panic!("seed {seed} failed"));
        (calls, accepted) = (calls + ran.len(), accepted + ran.iter().filter(|&&ran| ran).count());
    }
    assert!(accepted * 2 > calls, "the guards refused all but {accepted} of {calls} calls");
}

#[test]
fn kinks_follow_pytorch() {
    let x: &[f64] = &[-1.0, 0.0, 1.0, 1.0];
    for (line, expected) in [
        ("relu %x", [0.0, 0.0, 1.0, 1.0]),
        ("abs %x", [-1.0, 0.0, 1.0, 1.0]),
        ("clip %x, 0, 1", [0.0, 1.0, 1.0, 1.0]),
        ("max %x, 0", [0.0, 0.5, 1.0, 1.0]),
        ("reduce %x, max, [0]", [0.0, 0.0, 0.5, 0.5]),
        ("first_max %x, [0]", [0.0, 0.0, 1.0, 0.0]),
        ("pow %x, 0", [0.0; 4]),
        ("stop_gradient %x", [0.0; 4]),
    ] {
        let text = format!("%x = input : f64[n]\n%y = {line}\noutput %y");
        assert_eq!(gradients(&text, &[("x", x)]), [expected], "{line}");
    }
}

#[test]
fn padding_takes_no_share_of_a_pool() {
    let text = "%x = input : f64[n]\n%padded = pad %x, -inf, before=[1], after=[1]
                %windows = window %padded, 0, 2\n%y = first_max %windows, [1]\noutput %y";
    assert_eq!(gradients(text, &[("x", &[f64::NEG_INFINITY; 3])]), [[2.0, 1.0, 1.0]]);
}

#[test]
fn the_mean_of_an_empty_axis_has_a_second_derivative_of_zero() {
    let mean = graph("%x = input : f64[2, n]\n%y = mean %x, [1]\noutput %y");
    let first = tenfuse::grad_with(&mean, "y", &["x"], &GradOptions::new().cotangent("v")).unwrap();
    let subject = subject(tenfuse::grad(&first, "dy_dx", &["v"]).unwrap());
    for (n, expected) in [(0, 0.0), (4, 1.0)] {
        let outputs = subject.check(&Rng(0).inputs(&subject.graph, &[("n", n)])).unwrap();
        assert_eq!(numbers(outputs.get("ddy_dx_dv").unwrap()), [expected; 2]);
    }
}

#[test]
fn a_choice_not_taken_contributes_nothing() {
    let text = "%x = input : f64[n]\n%root = sqrt %x\n%big = exp %x\n%both = mul %root, %big
                %low = gt %x, 0\n%high = lt %x, 1\n%within = and %low, %high
                %y = select %within, %both, %x\noutput %y";
    assert_eq!(gradients(text, &[("x", &[-4.0, 0.0, 1000.0])]), [[1.0; 3]]);
}

#[test]
fn gelu_is_right_in_each_type_on_negative_and_large_inputs() {
    let x = [-6e4, -30.0, -5.0, -1.5, -0.25, 0.0, 0.75, 3.0, 30.0, 6e4];
    // The derivatives at -5, -1.5, -0.25, 0, 0.75 and 3, from 30-digit arithmetic.
    let erf = [
        -7.146946001792295e-6,
        -0.12746919222997952,
        0.30462664511636395,
        0.5,
        0.9992257217392351,
        1.011945647204184,
    ];
    let exact = [&[0.0, 0.0][..], &erf, &[1.0, 1.0]].concat();
    for (dtype, tolerance) in [("f16", 1e-3), ("f32", 1e-6), ("f64", 1e-14)] {
        for (gelu, apart) in [("gelu", 0.0), ("gelu_tanh", 1e-3)] {
            let text = format!(
                "%x = input : {dtype}[1, 10]\n%b = input : {dtype}[10]\n%sum = add %x, %b
                 %y = {gelu} %sum\noutput %y"
            );
            for gradient in gradients(&text, &[("x", &x), ("b", &[0.0; 10])]) {
                let near =
                    gradient.iter().zip(&exact).all(|(a, b)| (a - b).abs() <= tolerance + apart);
                assert!(near, "{gelu} in {dtype}: {gradient:?}");
            }
        }
    }
}

#[test]
fn a_cotangent_weighs_an_output_whose_size_depends_on_data() {
    let text = "%x = input : f64[n]\n%k = input : i64[1]\n%m = measure %k, [len]
                %head = slice %x, len=[len]\n%y = mul %head, %head\noutput %y";
    let options = GradOptions::new().cotangent("v");
    let subject = subject(tenfuse::grad_with(&graph(text), "y", &["x", "k"], &options).unwrap());
    let call = |v: &[f64]| {
        subject.check(&vec![
            ("x".into(), tensor(DType::F64, &[3], &[1.0, 2.0, 3.0])),
            ("k".into(), tensor(DType::I64, &[1], &[2.0])),
            ("v".into(), tensor(DType::F64, &[v.len()], v)),
        ])
    };
    let outputs = call(&[10.0, -1.0]).unwrap();
    assert_eq!(numbers(outputs.get("dy_dx").unwrap()), [20.0, -4.0, 0.0]);
    assert_eq!(outputs.get("dy_dk").unwrap(), &tensor(DType::I64, &[1], &[0.0]));
    assert!(call(&[1.0]).unwrap_err().to_string().contains("cotangent"));
}

#[test]
fn a_weight_gathers_its_gradient_from_every_function_that_reads_it() {
    let text = "%x = input : f64[2]\n%w = weight [3, 5] : f64[2]\n%unused = weight [1] : f64[1]
        %called = call %x, scale : f64[2]\n%scaled = result %called, 0\n%y = mul %scaled, %w\noutput %y
        function scale
        %x = input : f64[2]\n%w = weight [3, 5] : f64[2]\n%y = mul %x, %w\noutput %y";
    let subject = subject(tenfuse::grad(&graph(text), "y", &["w", "unused"]).unwrap());
    let outputs =
        subject.check(&vec![("x".into(), tensor(DType::F64, &[2], &[1.0, -2.0]))]).unwrap();
    assert_eq!(numbers(outputs.get("dy_dw").unwrap()), [6.0, -20.0]);
    assert_eq!(numbers(outputs.get("dy_dunused").unwrap()), [0.0]);
}

#[test]
fn what_has_no_derivative_is_named() {
    let text = "%x = input : f32[n]\n%quantised = cast %x, i8\n%back = cast %quantised, f32
        %y = add %back, %x\n%order = argsort %x, 0\n%ranks = cast %order, f32
        %stopped = stop_gradient %x\n%whole = cast %stopped, i8\n%fixed = cast %whole, f32
        output %y\noutput %order\noutput %ranks\noutput %fixed";
    let fault =
        |of: &str, wrt: &str| tenfuse::grad(&graph(text), of, &[wrt]).unwrap_err().to_string();
    assert!(fault("y", "x").contains("'quantised' (cast), which has no derivative"));
    assert!(fault("ranks", "x").contains("'order' (argsort), which has no derivative"));
    assert!(fault("order", "x").contains("output 'order' has no derivative"));
    assert!(fault("y", "z").contains("no input or weight 'z'; it has 'x'"));
    assert!(fault("z", "x").contains("no output 'z'"));
    assert!(tenfuse::grad(&graph(text), "fixed", &["x"]).is_ok());
}

#[test]
fn a_path_through_integers_is_refused_across_a_call_too() {
    let inside = |from: &str, to: &str| {
        format!("output %y\nfunction half\n%x = input : {from}[n]\n%y = cast %x, {to}\noutput %y")
    };
    let outward = "%called = call %x, half : i8[n]\n%whole = result %called, 0
                   %back = cast %whole, f32\n%y = add %back, %x";
    let inward = "%whole = cast %x, i8\n%called = call %whole, half : f32[n]
                  %back = result %called, 0\n%y = add %back, %x";
    for (outer, inner) in [(outward, inside("f32", "i8")), (inward, inside("i8", "f32"))] {
        let graph = graph(&format!("%x = input : f32[n]\n{outer}\n{inner}"));
        let fault = tenfuse::grad(&graph, "y", &["x"]).unwrap_err().to_string();
        assert!(fault.contains("'whole'") && fault.contains("no derivative"), "{fault}");
    }
}
