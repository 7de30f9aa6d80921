//! The versions of checkpoints, and damage to them.

use std::fs;

use tenfuse::files::read_tensors;
use tenfuse::optim::Sgd;
use tenfuse::{Tensor, TrainOptions, Trainer};

use crate::{cpu, graph};

/// Never write these files again: they stand for those that users have. They hold the same run.
const VERSION_1: &[u8] = include_bytes!("../../models/checkpoint-1.safetensors");
const VERSION_2: &[u8] = include_bytes!("../../models/checkpoint-2.safetensors");

fn trainer() -> Trainer {
    let model = graph("%x = input : f64[3]\n%w = weight 9 : f64[3]\n%y = mul %w, %x\noutput %y");
    let options = TrainOptions::new().compile_options(&cpu());
    Trainer::new(&model, "y", Sgd::new(0.5).momentum(0.5), &options).unwrap()
}

#[test]
fn each_version_opens_and_is_saved_as_version_2() {
    let folder = tempfile::tempdir().unwrap();
    let [path, latest] = ["run", "latest"].map(|x| folder.path().join(format!("{x}.safetensors")));
    fs::write(&latest, VERSION_2).unwrap();
    for bytes in [VERSION_1, VERSION_2] {
        let mut trainer = trainer();
        fs::write(&path, bytes).unwrap();
        trainer.load_checkpoint(&path).unwrap();
        trainer.save_checkpoint(&path).unwrap();
        assert_eq!(read_tensors(&path).unwrap(), read_tensors(&latest).unwrap());
        trainer.step(&[("x", Tensor::new(&[3], vec![0.0_f64; 3]).unwrap())]).unwrap();
        assert_eq!(trainer.steps(), 8);
        assert_eq!(*trainer.weights().unwrap()[0].1.values::<f64>().unwrap(), [0.0, 0.0, 2.0]);
    }
}

#[test]
fn every_flipped_bit_and_every_truncation_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut trainer) = (folder.path().join("run.safetensors"), trainer());
    trainer.save_checkpoint(&path).unwrap();
    let (whole, before) = (fs::read(&path).unwrap(), trainer.weights().unwrap());
    let mut check = |bytes: &[u8], at: usize| {
        fs::write(&path, bytes).unwrap();
        let error = trainer.load_checkpoint(&path).expect_err(&format!("byte {at}")).to_string();
        assert!(error.starts_with(path.to_str().unwrap()), "{error}");
    };
    for at in 0..whole.len() {
        check(&whole[..at], at);
        for bit in 0..8 {
            let mut bytes = whole.clone();
            bytes[at] ^= 1 << bit;
            check(&bytes, at);
        }
    }
    assert_eq!((trainer.steps(), trainer.weights().unwrap()), (0, before));
}
