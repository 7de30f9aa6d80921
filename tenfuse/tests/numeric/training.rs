//! Training: the optimisers' formulas, training mode, and checkpoints, on each target.

use tenfuse::optim::{Adam, Optimizer, Sgd};
use tenfuse::{CompileOptions, DType, Scalar, StepOptions, Tensor, TrainOptions, Trainer};

use crate::harness::{Draw, Inputs, Rng, graph, targets, tensor};

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

fn weight(trainer: &Trainer, name: &str) -> Vec<f64> {
    numbers(&trainer.weights().unwrap().iter().find(|(own, _)| own == name).unwrap().1)
}

fn near(got: &[f64], expected: &[f64]) -> bool {
    got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12)
}

/// A trainer of the output `loss` for the interpreter and for each target.
fn trainers(text: &str, optimizer: impl Into<Optimizer>, options: &TrainOptions) -> Vec<Trainer> {
    let (graph, optimizer) = (graph(text), optimizer.into());
    let trainers = ["interp".into()].into_iter().chain(targets()).map(|target| {
        let options = options.clone().compile_options(&CompileOptions::new().target(&target));
        Trainer::new(&graph, "loss", optimizer.clone(), &options).unwrap()
    });
    trainers.collect()
}

fn vector(values: &[f64]) -> Inputs {
    vec![("x".into(), tensor(DType::F64, &[values.len()], values))]
}

/// The gradient of each parameter is itself times `x`.
const BOWL: &str =
    "%x = input : f64[3]\n%w = weight [1, -2, 0.5] : f64[3]\n%half = weight 0.5, trainable=false : f64[]
    %square = mul %w, %w\n%weighed = mul %square, %x\n%loss = mul %weighed, %half\noutput %loss";

/// Follows one parameter of the bowl for five steps, with a falling learning rate.
fn follows(optimizer: impl Into<Optimizer>, reference: impl Fn(&mut [f64; 3], f64, f64, i32)) {
    for mut trainer in trainers(BOWL, optimizer, &TrainOptions::new()) {
        let mut states = [[1.0, 0.0, 0.0], [-2.0, 0.0, 0.0], [0.5, 0.0, 0.0]];
        for step in 1..=5 {
            let (x, rate) = ([1.0, 0.25 * f64::from(step), -3.0], 0.1 / f64::from(step));
            trainer.step_with(&vector(&x), &StepOptions::new().learning_rate(rate)).unwrap();
            states.iter_mut().zip(x).for_each(|(state, x)| reference(state, x, rate, step));
            let (got, expected) = (weight(&trainer, "w"), states.map(|[w, ..]| w));
            assert!(near(&got, &expected), "{trainer:?}: {got:?}, not {expected:?}");
        }
        assert_eq!(trainer.parameters().len(), 1, "a weight that is not trainable is left alone");
    }
}

#[test]
fn sgd() {
    follows(Sgd::new(9.0), |[w, ..], x, rate, _| *w -= rate * *w * x);
    for nesterov in [false, true] {
        let sgd = Sgd::new(9.0).momentum(0.8).nesterov(nesterov).weight_decay(0.1);
        follows(sgd, |[w, velocity, _], x, rate, _| {
            let g = *w * x + 0.1 * *w;
            *velocity = 0.8 * *velocity + g;
            *w -= rate * if nesterov { g + 0.8 * *velocity } else { *velocity };
        });
    }
}

#[test]
fn adam_and_adamw() {
    for (adam, added, decoupled) in [(Adam::new(9.0), 0.1, 0.0), (Adam::adamw(9.0), 0.0, 0.1)] {
        follows(
            adam.betas(0.8, 0.9).epsilon(0.01).weight_decay(0.1),
            |[w, m, v], x, rate, step| {
                let g = *w * x + added * *w;
                (*m, *v) = (0.8 * *m + 0.2 * g, 0.9 * *v + 0.1 * g * g);
                let (m, v) = (*m / (1.0 - 0.8f64.powi(step)), *v / (1.0 - 0.9f64.powi(step)));
                *w -= rate * (decoupled * *w + m / (v.sqrt() + 0.01));
            },
        );
    }
}

#[test]
fn clipping_and_frozen_weights() {
    let text = "%x = input : f64[2]\n%a.w = weight [0, 0] : f64[2]\n%b = weight [0] : f64[1]
        %c = weight [1] : f64[1]\n%sum = add %a.w, %b\n%scaled = mul %sum, %c
        %loss = mul %scaled, %x\noutput %loss";
    let stepped = |options: TrainOptions, expected: [f64; 2]| {
        for mut trainer in trainers(text, Sgd::new(1.0), &options) {
            trainer.step(&vector(&[-6.0, 3.0])).unwrap();
            assert!(near(&weight(&trainer, "a.w"), &expected), "{options:?}");
            assert!(trainer.parameters().iter().all(|port| port.name != "c"));
        }
    };
    let (options, norm) = (TrainOptions::new().frozen(&["c"]), 54f64.sqrt() + 1e-6);
    stepped(options.clone().clip_norm(100.0), [6.0, -3.0]);
    stepped(options.clone().clip_norm(2.0), [12.0 / norm, -6.0 / norm]);
    stepped(options.clip_value(4.0), [4.0, -3.0]);
    stepped(TrainOptions::new().parameters(&["a.*"]), [6.0, -3.0]);
}

#[test]
fn dropout_draws_afresh_at_each_step_and_iteration() {
    let text = "%x = input : f64[n]\n%w = weight [1] : f64[1]\n%scaled = mul %x, %w
        %go = constant true : bool[]\n%zero = constant 0 : i64[]
        %ran = loop %go, %zero, %scaled, twice, carried=1 : i64[], f64[k, n]
        %loss = result %ran, 1\noutput %loss
        function twice
        %i = input : i64[]\n%x = input : f64[n]\n%y = dropout %x, ratio=0.75
        %j = add %i, 1\n%again = lt %j, 2\noutput %again\noutput %j\noutput %y";
    let (mut all, x) = (Vec::new(), vector(&[1.0; 2000]));
    for mut trainer in trainers(text, Sgd::new(1.0), &TrainOptions::new().seed(5)) {
        let resting = StepOptions::new().learning_rate(0.0);
        let first = numbers(trainer.step_with(&x, &resting).unwrap().get("loss").unwrap());
        let second = numbers(trainer.step(&x).unwrap().get("loss").unwrap());
        assert!(first.iter().all(|&y| y == 0.0 || y == 4.0));
        assert!((first.iter().sum::<f64>() / 4000.0 - 1.0).abs() < 0.1);
        assert!(first != second && first[..2000] != first[2000..]);
        // The backward pass drops the very elements that the forward pass did.
        assert_eq!(weight(&trainer, "w"), [1.0 - second.iter().sum::<f64>()]);
        all.push(first);
    }
    assert!(all.iter().all(|masks| *masks == all[0]));
    let once = |options: &TrainOptions| {
        let mut trainer = trainers(text, Sgd::new(0.0), options).remove(0);
        numbers(trainer.step(&x).unwrap().get("loss").unwrap())
    };
    assert_ne!(once(&TrainOptions::new().seed(6)), all[0]);
    assert_eq!(once(&TrainOptions::new().training_mode(false)), [1.0; 4000]);
}

#[test]
fn batch_norm_uses_the_batch_and_keeps_running_statistics() {
    let layer = "%x = input : f64[n, 1]\n%scale = weight [2] : f64[1]\n%bias = weight [1] : f64[1]
        %mean = weight [0] : f64[1]\n%variance = weight [1] : f64[1]
        %loss = batch_norm %x, %scale, %bias, %mean, %variance, epsilon=0, momentum=0.25
        output %loss";
    let called = format!(
        "%x = input : f64[n, 1]\n%called = call %x, layer : f64[n, 1]\n%loss = result %called, 0
         output %loss\nfunction layer\n{layer}"
    );
    let x = vec![("x".to_string(), tensor(DType::F64, &[2, 1], &[1.0, 7.0]))];
    for text in [layer, &called] {
        for mut trainer in trainers(text, Sgd::new(0.5), &TrainOptions::new()) {
            assert!(near(&numbers(trainer.step(&x).unwrap().get("loss").unwrap()), &[-1.0, 3.0]));
            let now = ["scale", "bias", "mean", "variance"].map(|name| weight(&trainer, name)[0]);
            assert!(near(&now, &[2.0, 0.0, 1.0, 0.75 + 0.25 * 18.0]), "{now:?}");
            let alone = [("x", tensor(DType::F64, &[1, 1], &[1.0]))];
            assert!(trainer.step(&alone).unwrap_err().to_string().contains("more than one value"));
        }
    }
    for mut trainer in trainers(layer, Sgd::new(0.5), &TrainOptions::new().frozen(&["mean"])) {
        assert_eq!(numbers(trainer.step(&x).unwrap().get("loss").unwrap()), [3.0, 15.0]);
    }
}

const NETWORK: &str =
    "%ids = input : i64[n]\n%table = weight [1, 2, -1, 0.5, 0, 3, 2, -2] : f32[4, 2]
    %w = weight [0.5, -1, 0.25, 1, 2, -0.5] : f32[2, 3]\n%rows = take %table, %ids, 0
    %kept = dropout %rows, ratio=0.25\n%hidden = matmul %kept, %w\n%y = gelu %hidden
    %loss = mul %y, %y\noutput %loss";

fn batch(seed: u64) -> Inputs {
    vec![("ids".into(), Rng(seed).tensor(DType::I64, &[3 + seed as usize]))]
}

#[test]
fn a_resumed_run_goes_on_bit_for_bit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let start = |seed| trainers(NETWORK, Adam::adamw(0.1), &TrainOptions::new().seed(seed));
    for (mut first, mut second) in start(1).into_iter().zip(start(2)) {
        (0..3).for_each(|seed| drop(first.step(&batch(seed)).unwrap()));
        first.save_checkpoint(&path).unwrap();
        second.step(&batch(9)).unwrap();
        second.load_checkpoint(&path).unwrap();
        assert_eq!(second.weights().unwrap(), first.weights().unwrap());
        // A GPU adds up the gradient of a row that is taken twice in any order.
        let distinct = vec![("ids".to_string(), tensor(DType::I64, &[3], &[2.0, 0.0, 3.0]))];
        for trainer in [&mut first, &mut second] {
            (0..3).for_each(|_| drop(trainer.step(&distinct).unwrap()));
        }
        assert_eq!((second.steps(), second.weights().unwrap()), (6, first.weights().unwrap()));
    }
}

#[test]
fn a_checkpoint_of_version_1_opens_and_a_foreign_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = &folder.path().join("first.safetensors");
    std::fs::write(fixture, include_bytes!("../models/checkpoint-1.safetensors")).unwrap();
    let mut trainer = trainers(BOWL, Sgd::new(0.5).momentum(0.5), &TrainOptions::new()).remove(0);
    trainer.load_checkpoint(fixture).unwrap();
    trainer.step(&vector(&[0.0; 3])).unwrap();
    assert_eq!((trainer.steps(), weight(&trainer, "w")), (8, vec![0.0, 0.0, 2.0]));

    let mut other = trainers(BOWL, Adam::new(0.1), &TrainOptions::new()).remove(0);
    let fault = other.load_checkpoint(fixture).unwrap_err().to_string();
    assert!(fault.contains("'optimizer.exp_avg.w' is missing"), "{fault}");
    assert!(fault.contains("'optimizer.momentum_buffer.w' is not expected"), "{fault}");
    assert_eq!((other.steps(), weight(&other, "w")), (0, vec![1.0, -2.0, 0.5]));

    let (path, version) =
        (folder.path().join("later.safetensors"), tensor(DType::U64, &[], &[99.0]));
    tenfuse::files::write_tensors(&path, [("tenfuse.checkpoint", &version)]).unwrap();
    assert!(other.load_checkpoint(&path).unwrap_err().to_string().contains("format version 99"));
}

#[test]
fn a_step_that_fails_changes_nothing() {
    for mut trainer in trainers(NETWORK, Adam::adamw(0.1), &TrainOptions::new()) {
        (0..2).for_each(|seed| drop(trainer.step(&batch(seed)).unwrap()));
        let before = trainer.weights().unwrap();
        let beyond = [("ids", tensor(DType::I64, &[2], &[1.0, 4.0]))];
        assert!(trainer.step(&beyond).unwrap_err().to_string().contains("out of range"));
        let unknown = trainer.step(&[("w", before[1].1.clone())]).unwrap_err().to_string();
        assert!(unknown.contains("no input 'w'; it has 'ids'"), "{unknown}");
        assert!(trainer.step_with(&batch(0), &StepOptions::new().learning_rate(f64::NAN)).is_err());
        assert_eq!((trainer.steps(), trainer.weights().unwrap()), (2, before));
    }
}

#[test]
fn updates_need_no_second_copy_of_the_state() {
    let zeros = vec!["0"; 1 << 14].join(", ");
    let text = format!(
        "%x = input : f32[16384]\n%w = weight [{zeros}] : f32[16384]\n%product = mul %x, %w
         %loss = reduce %product, sum, [0]\noutput %loss"
    );
    let x = vec![("x".to_string(), Rng(0).tensor(DType::F32, &[1 << 14]))];
    for mut trainer in trainers(&text, Adam::new(0.1), &TrainOptions::new()).into_iter().skip(1) {
        // There is room for the gradient, but not for a new parameter or either of its slots.
        let peak = trainer.profile(&x).unwrap().1.peak_bytes;
        assert!(peak < 5 << 15, "{peak}");
    }
}

#[test]
fn an_input_with_a_default_is_trained_unless_it_is_frozen() {
    let text =
        "%w = input [1, 2] : f64[2]\n%x = input [3, 4] : f64[2]\n%loss = mul %w, %x\noutput %loss";
    for options in [TrainOptions::new().frozen(&["x"]), TrainOptions::new().parameters(&["w"])] {
        for mut trainer in trainers(text, Sgd::new(1.0), &options) {
            trainer.step(&Inputs::new()).unwrap();
            trainer.step(&vector(&[1.0, 1.0])).unwrap();
            assert_eq!(weight(&trainer, "w"), [-3.0, -3.0]);
            assert_eq!(numbers(&trainer.graph().unwrap().weights().unwrap()[0].1), [-3.0, -3.0]);
        }
    }
    let called =
        tenfuse::trace([("unused", tenfuse::Spec::new(tenfuse::shape![1], DType::F64))], |[_]| {
            tenfuse::ops::call(&graph(text), &[]).unwrap().remove(0).1
        });
    let trainer = Trainer::new(&called.unwrap(), "y", Sgd::new(1.0), &TrainOptions::new());
    assert_eq!(trainer.unwrap().parameters().len(), 2);
}

#[test]
fn bad_settings_are_named() {
    let fault = |optimizer: Optimizer, options: TrainOptions| {
        Trainer::new(&graph(BOWL), "loss", optimizer, &options).unwrap_err().to_string()
    };
    let (sgd, options) = (|| Sgd::new(0.1), TrainOptions::new);
    assert!(fault(sgd().nesterov(true).into(), options()).contains("needs a momentum"));
    assert!(fault(Adam::new(0.1).betas(1.0, 0.5).into(), options()).contains("betas"));
    assert!(fault(sgd().into(), options().frozen(&["v*"])).contains("no weight 'v*'; it has 'w'"));
    assert!(fault(sgd().into(), options().frozen(&["w"])).contains("no weight to train"));
    assert!(fault(sgd().into(), options().clip_norm(-1.0)).contains("clipping limit"));
}
