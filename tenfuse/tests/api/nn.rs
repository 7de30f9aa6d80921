//! What models that are written in Rust compile to.

use tenfuse::nn::{self, Layer, Module};
use tenfuse::ops::{self, TimestepOptions};
use tenfuse::{CompileOptions, DType, LoadOptions, OnnxNode, Spec, Tensor, shape, trace};

use crate::accuracy::onnx_model;
use crate::cpu;

fn floats<const N: usize>(shape: [tenfuse::Size; N]) -> Spec {
    Spec::new(shape, DType::F32)
}

#[test]
fn a_timestep_embedding_is_f32_until_its_one_cast() {
    let timesteps = nn::Timesteps::new(5, TimestepOptions::new());
    timesteps.to(DType::F16).unwrap();
    let graph = trace([("t", Spec::new(shape!["n"], DType::I64))], |[t]| timesteps.forward(&t));
    insta::assert_snapshot!(
        "timestep_embedding",
        tenfuse::emit(&graph.unwrap(), "optimized", &cpu()).unwrap()
    );
}

#[test]
fn l2_normalize_is_one_kernel_on_both_back_ends() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        for chosen in 1..16 {
            let axes: Vec<i64> = (0..4).filter(|axis| chosen >> axis & 1 == 1).collect();
            let x = [("x", Spec::new(shape!["n", 6, "h", 5], dtype))];
            let graph = trace(x, |[x]| ops::l2_normalize(x, axes.clone(), 1e-12)).unwrap();
            for options in [cpu(), CompileOptions::new().target("cuda").arch("sm_90")] {
                let program = tenfuse::emit(&graph, "bytecode", &options).unwrap();
                assert_eq!(program.matches("\nlaunch ").count(), 1, "{dtype} {axes:?}\n{program}");
            }
        }
    }
}

#[test]
fn a_probability_that_is_wholly_wrong_still_has_a_gradient() {
    let target = Tensor::new(&[5], vec![1.0f32, 0.0, 0.0, 1.0, 1.0]).unwrap();
    let graph = trace([("x", floats(shape![5]))], |[x]| {
        ops::binary_cross_entropy(x, &target, ops::Reduction::Sum)
    });
    let module = tenfuse::compile(&tenfuse::grad(&graph.unwrap(), "y", &["x"]).unwrap(), &cpu());
    let x = Tensor::new(&[5], vec![0.0f32, 1.0, 0.0, 1.0, 0.25]).unwrap();
    let outputs = module.unwrap().run(&[("x", x)]).unwrap();
    let values = |name| outputs.get(name).unwrap().values::<f32>().unwrap().to_vec();
    assert!((values("y")[0] - 200.0 - 4f32.ln()).abs() < 1e-4);
    for (got, wanted) in values("dy_dx").into_iter().zip([-1e12f32, 1e12, 0.0, 0.0, -4.0]) {
        assert!((got - wanted).abs() <= 1e-6 * wanted.abs(), "{got} is not {wanted}");
    }
}

#[test]
fn a_class_out_of_range_is_reported_as_it_was_given() {
    let inputs = [("x", floats(shape![1, 4])), ("class", Spec::new(shape![1], DType::I64))];
    let graph = trace(inputs, |[x, class]| ops::cross_entropy(x, class, &Default::default()));
    for options in [cpu(), CompileOptions::new().target("interp")] {
        let module = tenfuse::compile(graph.as_ref().unwrap(), &options).unwrap();
        for class in [-1, -4, -5, 4, i64::MIN] {
            let x = Tensor::new(&[1, 4], vec![0.0f32; 4]).unwrap();
            let error = module.run(&[("x", x), ("class", Tensor::new(&[1], vec![class]).unwrap())]);
            let (error, expected) =
                (error.unwrap_err().to_string(), format!("index {class} is out"));
            assert!(error.contains(&expected), "{error}");
        }
    }
}

#[test]
fn a_function_gives_an_onnx_operator_its_meaning() {
    let load = |options| tenfuse::load_bytes_with(onnx_model("Cube"), &options);
    let refusal = |options| load(options).unwrap_err().to_string();
    assert!(refusal(LoadOptions::new()).contains("Cube"));
    let scaled = |node: &OnnxNode| Ok(vec![node.input(0)? * node.float("alpha")?]);
    assert!(refusal(LoadOptions::new().operator("Cube", scaled)).contains("attribute 'alpha'"));

    let cube = |node: &OnnxNode| Ok(vec![ops::pow(node.input(0)?, 3)]);
    let graph = load(LoadOptions::new().operator("Cube", cube)).unwrap();
    let module = tenfuse::compile(&tenfuse::grad(&graph, "y", &["x"]).unwrap(), &cpu()).unwrap();
    let outputs = module.run(&[("x", Tensor::new(&[2], vec![2.0f32, -1.0]).unwrap())]).unwrap();
    let values = |name| outputs.get(name).unwrap().values::<f32>().unwrap().to_vec();
    assert_eq!([values("y"), values("dy_dx")], [[8.0, -1.0], [12.0, 3.0]]);
}

#[test]
fn a_recurrent_layer_takes_pytorchs_names_and_gates() {
    let lstm = nn::LSTM::new(1, 1, nn::RecurrentOptions::new().bias(false)).unwrap();
    let gates = |values: [f32; 4]| Tensor::new(&[4, 1], values.to_vec()).unwrap();
    let state = [("weight_ih_l0", [0.5, -1.0, 2.0, 1.5]), ("weight_hh_l0", [1.0, 0.25, -2.0, 3.0])];
    lstm.load_state_dict(&state.map(|(name, values)| (name.to_owned(), gates(values)))).unwrap();
    let graph = lstm.trace([("x", floats(shape!["n", 1]))], |[x]| {
        let (output, [_, cell]) = lstm.forward(&x, None, None);
        ops::concat(&[output, cell], 0)
    });
    let inputs = [("x", Tensor::new(&[2, 1], vec![1.0f32, -0.5]).unwrap())];
    let outputs = tenfuse::compile(&graph.unwrap(), &cpu()).unwrap().run(&inputs).unwrap();
    let got = outputs.get("y").unwrap().values::<f32>().unwrap();
    let wanted = [0.43912, -0.08461, -0.13338];
    assert!(got.len() == 3 && got.iter().zip(wanted).all(|(x, y)| (x - y).abs() < 1e-5), "{got:?}");
}
