//! Printing and parsing graphs.

use tenfuse_ir::{Builder, DType, ErrorKind, Graph, Op, Tensor, TensorType, interp, text};

use crate::parse;

const VERSION_1: &str = include_str!("fixtures/version-1.tfir");

fn version_1(source: &str) -> Graph {
    let w = Tensor::new(&[4, 5], vec![0.25_f32; 20]).unwrap();
    text::parse(source, "test.tfir", &mut |name| (name == "w").then(|| w.clone())).unwrap()
}

/// Prints and parses a graph, and checks that the text and the tensors are unchanged.
fn round_trip(graph: &Graph) -> Graph {
    let (printed, external) = (graph.to_string(), text::external_tensors(graph));
    let mut weights = |name: &str| Some(external.iter().find(|(own, _)| own == name)?.1.clone());
    let again = text::parse(&format!("{graph:#}"), "printed.tfir", &mut weights).unwrap();
    again.verify().unwrap();
    assert_eq!(again.to_string(), printed);
    assert_eq!(text::external_tensors(&again), external);
    assert_eq!(again.input_ports(), graph.input_ports());
    again
}

#[test]
fn version_1_keeps_its_meaning() {
    insta::assert_snapshot!(round_trip(&version_1(VERSION_1)));
}

#[test]
fn windows_line_ends_and_a_byte_order_mark_are_accepted() {
    let source = format!("\u{feff}{}", VERSION_1.trim_end().replace('\n', "\r\n"));
    assert_eq!(version_1(&source).to_string(), version_1(VERSION_1).to_string());
}

#[test]
fn awkward_names_and_late_inputs_round_trip() {
    let mut b = Builder::new();
    let large = |value: f32| Tensor::new(&[20], vec![value; 20]).unwrap();
    let first = b.add(Op::Constant(large(0.0)), &[]).unwrap();
    for (index, name) in ["", "0", "a b", "q\"\\\n\u{301}#", "w"].into_iter().enumerate() {
        let x = b.input(name, TensorType::new(DType::F32, [name]), Some(large(1.0))).unwrap();
        b.add(Op::weight(name, large(index as f32), index % 2 == 0), &[]).unwrap();
        let sum = b.binary(tenfuse_ir::BinaryOp::Add, x, first).unwrap();
        b.output(name, sum).unwrap();
    }
    let graph = b.finish().unwrap();
    assert_eq!(round_trip(&graph).output_ports(), graph.output_ports());
}

#[test]
fn a_name_becomes_the_origin() {
    let graph = parse("%x = input : f32[2]\n%h = relu %x\noutput y = %h").unwrap();
    assert_eq!(graph[graph.outputs()[0].value].origin.to_string(), "node 'h' (relu)");
}

#[test]
fn initialisers_have_their_distributions() {
    let source = "%n = weight normal(7, 2) : f64[4000]\n%u = weight uniform(7, 1, 4) : f64[4000]";
    let graph = parse(&format!("{source}\noutput %n\noutput %u")).unwrap();
    let expected = [(0.0, 4.0), (2.5, 0.75)];
    for (tensor, (mean, variance)) in interp::run(&graph, &[]).unwrap().iter().zip(expected) {
        let values = tensor.values::<f64>().unwrap();
        let moment = |power| values.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / 4000.0;
        assert!(moment(1).abs() < 0.1 && (moment(2) / variance - 1.0).abs() < 0.1);
    }
}

#[test]
fn the_example_encoder_ignores_padding() {
    let source = include_str!("../../../examples/encoder.tfir");
    let graph = round_trip(&text::parse(source, "encoder.tfir", &mut |_| None).unwrap());
    let run = |ids: &[i64], mask: &[i64]| {
        let inputs = [ids, mask].map(|row| Tensor::new(&[1, row.len()], row.to_vec()).unwrap());
        interp::run(&graph, &inputs).unwrap()[0].values::<f32>().unwrap()[..256].to_vec()
    };
    assert_eq!(run(&[5, 999], &[1, 1]), run(&[5, 999, 3], &[1, 1, 0]));
    assert_ne!(run(&[5, 999], &[1, 1]), run(&[5, 999, 3], &[1, 1, 1]));
}

#[test]
fn control_flow_in_version_1_keeps_its_meaning() {
    let graph = round_trip(&version_1(include_str!("fixtures/version-1-control.tfir")));
    let inputs = [
        Tensor::new(&[3], vec![1.0f32, 2.0, 3.0]),
        Tensor::new(&[1], vec![2i64]),
        Tensor::from_bools(&[], &[true]),
    ];
    let outputs = interp::run(&graph, &inputs.map(Result::unwrap)).unwrap();
    assert_eq!(format!("{outputs:?}"), "[f32[1, 4] [-1.0, -2.0, -1.0, -2.0]]");
}

#[test]
fn functions_must_exist_and_fit_their_callers() {
    for (line, words) in [
        ("%c = call %x, absent : f32[n]", "there is no function 'absent'"),
        ("%c = call %x, same : i64[n]", "function 'same' goes from (f32[len]) to (f32[len])"),
        ("%c = if %x, same, same : f32[n]", "does not fit"),
        ("%c = loop %x, same, carried=5 : f32[n]", "does not fit"),
        ("%c = call %x, same : f32[n]\n%d = neg %c", "take a result of it"),
        ("%c = call %x, same : f32[k]\n%late = input : f32[k]", "depends on data"),
    ] {
        let source = format!(
            "%x = input : f32[n]\n{line}\noutput %x\nfunction same\n%x = input : f32[len]\noutput %x"
        );
        let message = parse(&source).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_documented_examples_parse() {
    let example = include_str!("../../../docs/text-ir.md").split("```").nth(1).unwrap();
    let graph = text::parse(example.trim_start_matches("tfir"), "doc", &mut |_| None).unwrap();
    assert_eq!(graph.output_ports()[0].ty.to_string(), "f32[batch, 2]");

    let example = include_str!("../../../docs/text-ir.md").split("```").nth(3).unwrap();
    let graph = text::parse(example.trim_start_matches("tfir"), "doc", &mut |_| None).unwrap();
    let x = Tensor::new(&[3], vec![1.0f32; 3]).unwrap();
    assert_eq!(interp::run(&graph, &[x]).unwrap()[0].shape(), [12]);
}

#[test]
fn an_error_quotes_its_line() {
    let error = parse("%x = input : f32[n, 4]\n%y = add %x, %z\noutput %y").unwrap_err();
    insta::assert_snapshot!(error, @r"
    %z is not defined before this line
     --> test.tfir:3:14
      |
    3 | %y = add %x, %z
      |              ^^
    ");
}

#[test]
fn each_mistake_is_named_and_placed() {
    let nested = format!("%y = iota {}1{}", "(".repeat(10_000), ")".repeat(10_000));
    let sums: Vec<String> = (0..40).map(|index| format!("(a{index} + 1)")).collect();
    let multiplied = format!("%y = iota {}", sums.join("*"));
    for (line, column, message) in [
        ("%x = relu %x", 1, "%x is defined twice"),
        ("%y = rellu %x", 6, "unknown operation `rellu`"),
        ("%y = relu %x : f32[4, n]", 16, "the result is f32[n, 4], not f32[4, n]"),
        ("%y = relu %x : float[n, 4]", 16, "expected one of bool, i8"),
        ("%y = relu %x, axis=1", 20, "relu does not take this `axis`"),
        ("%y = relu %x %x", 14, "expected the end of the line"),
        ("%y = relu", 1, "relu needs operands"),
        ("%y = softmax %x", 1, "softmax needs `axes`"),
        ("%y = softmax %x, axes=[2]", 24, "an axis of a tensor of rank 2"),
        ("%y = not %x", 1, "this not does not apply to (f32[n, 4])"),
        ("%y = matmul %x", 1, "matmul does not take 1 operands"),
        ("%y = reshape %x, [m, 4]", 1, "a symbol that no input gives a value"),
        ("%y = reshape %x, [n, 4", 18, "this bracket is never closed"),
        ("%y = pad %x, 0, before=[1]", 24, "2 entries, one for each axis"),
        ("%y = iota div(n, 0)", 18, "a positive divisor"),
        ("%y = iota 1.5", 11, "expected a size"),
        ("%y = constant 1", 1, "needs a type"),
        ("%y = constant [1, 2] : i8[3]", 15, "3 elements, not 2"),
        ("%y = constant 128 : i8[]", 15, "an element of type i8"),
        ("%y = constant 0 : f32[n]", 15, "data needs a fixed shape"),
        ("%y = constant 0 : f32[1000000, 1000000, 1000]", 15, "generates over the limit"),
        ("%y = weight external : f32[2]", 13, "no tensor 'y'"),
        ("%y = weight normal(1) : f32[2]", 13, "normal(seed, std)"),
        ("%\"y = relu %x", 2, "this quote is never closed"),
        ("%\"\\q\" = relu %x", 3, "this escape is not valid"),
        ("%y = relu é", 11, "unexpected character 'é'"),
        ("guard 2 <= 1, \"no\"", 1, "no: 2 exceeds the limit of 1"),
        ("return %x", 1, "expected `%name = ...`"),
        (&nested, 267, "deeper than the limit of 256"),
        (&multiplied, 11, "limit of 10000 parts"),
    ] {
        let error = parse(&format!("%x = input : f32[n, 4]\n{line}\n")).unwrap_err().to_string();
        let place = format!("test.tfir:3:{column}\n");
        assert!(error.contains(message) && error.contains(&place), "{error}");
    }
}

#[test]
fn version_2_says_where_weights_came_from() {
    let source = include_str!("fixtures/version-2.tfir");
    let read = |source: &str| text::parse(source, "test.tfir", &mut |_| None);
    assert_eq!(round_trip(&read(source).unwrap()).to_string(), source);
    let error = read(&source.replace("tfir 2", "tfir 1")).unwrap_err().to_string();
    assert!(error.contains("needs `tfir 2`"), "{error}");
}

#[test]
fn the_version_and_external_tensors_are_checked() {
    let one = Tensor::new(&[1], vec![0_i8]).unwrap();
    let error = |source| text::parse(source, "f", &mut |_| Some(one.clone())).unwrap_err();
    assert_eq!(error("tfir 3").kind(), ErrorKind::Unsupported);
    for source in ["", "%x = input : f32[]", "\u{8}\u{7}"] {
        assert!(error(source).to_string().contains("must start with `tfir 1`"));
    }
    let wrong = error("tfir 1\n%w = weight external : f32[1]");
    assert!(wrong.to_string().contains("'w' is i8[1], not f32[1]"));
}

#[test]
fn damaged_text_is_parsed_or_refused() {
    let w = Tensor::new(&[4, 5], vec![0.0_f32; 20]).unwrap();
    for at in (0..VERSION_1.len()).step_by(13) {
        let (before, after) = VERSION_1.split_at(at);
        for source in [before.to_owned(), [before, &after[1..]].concat()] {
            match text::parse(&source, "damaged.tfir", &mut |_| Some(w.clone())) {
                Ok(graph) => graph.verify().unwrap(),
                Err(error) => assert!(error.to_string().contains("damaged.tfir"), "{error}"),
            }
        }
    }
}
