//! Training a model from PyTorch's default exporter.
//!
//! The file is PyTorch 2.14's export of this, without its nodes' stack traces. `gain` is a parameter
//! of rank 0, `fc.angles` and `mask` are buffers, and `offset` is a plain tensor.
//!
//! ```python
//! x = fc(x) * fc.angles[:3].cos() + mask + offset + torch.arange(4.0).sin()
//! y = (batch_norm(conv(x)) * gain).square().mean()
//! ```

use tenfuse::files::{read_tensors, write_tensors};
use tenfuse::optim::Adam;
use tenfuse::{DType, Graph, Scalar, Spec, Tensor, TrainOptions, Trainer};

use crate::cpu;

const PARAMETERS: [&str; 5] = ["conv.weight", "conv.weight_bias", "fc.bias", "gain", "val_0"];

fn model() -> Graph {
    tenfuse::load_bytes(include_bytes!("../../models/exported.onnx")).unwrap()
}

fn trainer(graph: &Graph, options: TrainOptions) -> Trainer {
    Trainer::new(graph, "y", Adam::adamw(0.1), &options.compile_options(&cpu())).unwrap()
}

fn trained(graph: &Graph, options: TrainOptions) -> Vec<String> {
    let trainer = trainer(graph, options);
    let mut names: Vec<_> = trainer.parameters().iter().map(|port| port.name.clone()).collect();
    names.sort();
    names
}

fn loss(trainer: &mut Trainer) -> Tensor {
    let x = Tensor::new(&[2, 3, 4], (0..24).map(|i| i as f32 / 8.0).collect()).unwrap();
    trainer.step(&[("x", x)]).unwrap().get("y").unwrap().clone()
}

#[test]
fn only_what_comes_from_parameters_is_trained_however_the_graph_is_passed_on() {
    let (model, all, folder) = (model(), TrainOptions::new, tempfile::tempdir().unwrap());
    let saved = |name: &str| {
        tenfuse::save(&model, folder.path().join(name)).unwrap();
        tenfuse::load(folder.path().join(name)).unwrap()
    };
    let traced = tenfuse::trace([("x", Spec::new(tenfuse::shape![2, 3, 4], DType::F32))], |[x]| {
        tenfuse::ops::call(&model, &[("x", x)]).unwrap().remove(0).1
    });
    let derived = [
        traced.unwrap(),
        trainer(&model, all()).graph().unwrap(),
        tenfuse::grad(&model, "y", &["val_0", "mask"]).unwrap(),
    ];
    for graph in [model.clone(), saved("m.tfx"), saved("m.tfir")].iter().chain(&derived) {
        assert_eq!(trained(graph, all()), PARAMETERS);
        assert_eq!(trained(graph, all().parameters(&["fc.*"])), ["fc.bias", "val_0"]);
        assert_eq!(trained(graph, all().frozen(&["fc.weight"])), PARAMETERS[..4]);
        assert_eq!(trained(graph, all().parameters(&["mask", "fc.angles"])), ["cos", "mask"]);
    }
}

#[test]
fn a_checkpoint_in_which_buffers_were_trained_loads_whole() {
    let (model, folder) = (model(), tempfile::tempdir().unwrap());
    let [old, new, plain] =
        ["old", "new", "plain"].map(|name| folder.path().join(format!("{name}.safetensors")));
    // What version 1 holds of this model: every float initializer but those of rank 0.
    let names = model.weights().unwrap().into_iter().filter(|(_, x)| !x.shape().is_empty());
    let names: Vec<_> = names.map(|(name, _)| name).collect();
    let mut earlier = trainer(&model, TrainOptions::new().parameters(&names));
    let first_loss = loss(&mut earlier);
    earlier.save_checkpoint(&old).unwrap();
    let mut tensors = read_tensors(&old).unwrap();
    tensors.retain(|(name, _)| !name.starts_with("tenfuse.check"));
    tensors.push(("tenfuse.checkpoint".into(), Scalar::from_int(DType::U64, 1).into()));
    write_tensors(&old, tensors.iter().map(|(name, x)| (name.as_str(), x))).unwrap();

    let [mut resumed, mut again] = [0, 1].map(|_| trainer(&model, TrainOptions::new()));
    resumed.save_checkpoint(&plain).unwrap();
    resumed.load_checkpoint(&old).unwrap();
    resumed.save_checkpoint(&new).unwrap();
    again.load_checkpoint(&new).unwrap();
    let weights = |trainer: &Trainer| trainer.graph().unwrap().weights().unwrap();
    let mask = |trainer: &Trainer| trainer.weights().unwrap().into_iter().find(|x| x.0 == "mask");
    let (expected, its_mask) = (weights(&earlier), mask(&earlier));
    let number = |loss: Tensor| loss.values::<f32>().unwrap()[0];
    let next_loss = number(loss(&mut earlier));
    for trainer in [&mut resumed, &mut again] {
        assert_eq!((trainer.steps(), &weights(trainer)), (1, &expected));
        assert!((number(loss(trainer)) / next_loss - 1.0).abs() < 1e-5);
        assert_eq!((trainer.parameters().len(), &mask(trainer)), (PARAMETERS.len(), &its_mask));
    }

    // One without them puts the model's own back.
    resumed.load_checkpoint(&plain).unwrap();
    assert!((number(loss(&mut resumed)) / number(first_loss) - 1.0).abs() < 1e-5);
    assert_eq!(mask(&resumed), None);
}
