//! A model's file that is written over while it is in use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use tenfuse::{
    ErrorKind, Graph, LoadOptions, Module, Result, Tensor, TrainOptions, Trainer, compile, emit,
    grad, load, load_with, optim, save, save_to_bytes,
};

use crate::{cpu, graph};

/// Reads rows of a table, which is never packed, and multiplies them by weights, which are.
fn model(seed: u32) -> Graph {
    graph(&format!(
        "%ids = input : i64[n]
         %table = weight normal({seed}, 1.0) : f32[4096, 64]
         %w = weight normal({seed}, 0.5) : f32[64, 64]
         %rows = take %table, %ids, 0
         %y = matmul %rows, %w
         output %y"
    ))
}

fn ids() -> [(&'static str, Tensor); 1] {
    [("ids", Tensor::new(&[4096], (0..4096i64).rev().collect()).unwrap())]
}

fn answer(module: &Module) -> Result<Tensor> {
    module.run(&ids())?.get("y").cloned()
}

fn saved(graph: &Graph) -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("changing.tfx");
    save(graph, &path).unwrap();
    (folder, path)
}

/// The ways of writing over a file in place. The last is that of `cp -p`.
const OVERWRITES: [fn(&Path); 3] = [
    |path| fs::write(path, save_to_bytes(&model(2)).unwrap()).unwrap(),
    |path| fs::write(path, b"short").unwrap(),
    |path| {
        let (before, mut bytes) = (fs::metadata(path).unwrap(), fs::read(path).unwrap());
        bytes[100_001] ^= 1;
        fs::write(path, bytes).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
    },
];

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    let error = result.err().expect("it must fail");
    assert_eq!(error.kind(), ErrorKind::Io, "{error}");
    assert!(error.to_string().contains("changing.tfx: the file has changed"), "{error}");
}

#[test]
fn whatever_still_needs_the_file_names_it() {
    for overwrite in OVERWRITES {
        let (folder, path) = saved(&model(1));
        let graph = load(&path).unwrap();
        let modules = ["cpu", "interp"].map(|name| compile(&graph, &cpu().target(name)).unwrap());
        overwrite(&path);
        for module in &modules {
            assert_refused(answer(module));
            assert_refused(module.carry(&[("", ""); 0]).unwrap().run(&ids()));
            assert_refused(module.save_to_bytes());
        }
        assert_refused(compile(&graph, &cpu()));
        assert_refused(emit(&graph, "optimized", &cpu()));
        assert_refused(grad(&graph, "y", &["w"]));
        assert_refused(graph.weights());
        let options = TrainOptions::new().compile_options(&cpu());
        assert_refused(Trainer::new(&graph, "y", optim::Sgd::new(0.1), &options));
        for name in ["copy.tfx", "copy.tfir"] {
            assert_refused(save(&graph, folder.path().join(name)));
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn whatever_owns_its_weights_keeps_its_answers() {
    let expected = answer(&compile(&model(1), &cpu()).unwrap()).unwrap();
    for overwrite in OVERWRITES {
        let (_folder, path) = saved(&model(1));
        let owned = load_with(&path, &LoadOptions::new().own_weights(true)).unwrap();
        let outliving = compile(&load(&path).unwrap(), &cpu().outlive_files()).unwrap();
        let options = TrainOptions::new().compile_options(&cpu()).frozen(&["table"]);
        let mut trainer =
            Trainer::new(&load(&path).unwrap(), "y", optim::Sgd::new(0.1), &options).unwrap();
        overwrite(&path);
        assert_eq!(answer(&compile(&owned, &cpu()).unwrap()).unwrap(), expected);
        assert_eq!(save_to_bytes(&owned).unwrap(), save_to_bytes(&model(1)).unwrap());
        assert_eq!(answer(&outliving).unwrap(), expected);
        assert_eq!(*trainer.step(&ids()).unwrap().get("y").unwrap(), expected);
    }
}

#[test]
fn a_trainer_holds_what_it_trains_on_every_target() {
    for (overwrite, target) in OVERWRITES.into_iter().zip(["cpu", "interp", "interp"]) {
        let (folder, path) = saved(&model(1));
        let options = TrainOptions::new().compile_options(&cpu().target(target));
        let start =
            |graph: &Graph| Trainer::new(graph, "y", optim::Sgd::new(0.1), &options).unwrap();
        let (mut trainer, checkpoint) =
            (start(&load(&path).unwrap()), folder.path().join("c.safetensors"));
        overwrite(&path);
        trainer.save_checkpoint(&checkpoint).unwrap();
        trainer.load_checkpoint(&checkpoint).unwrap();
        assert_eq!(trainer.weights().unwrap(), start(&model(1)).weights().unwrap());
    }
}

#[test]
fn a_file_that_is_moved_replaced_or_removed_keeps_its_contents() {
    let (folder, path) = saved(&model(1));
    // So many that some are watched through their path, and not kept open.
    let graphs: Vec<Graph> = (0..70).map(|_| load(&path).unwrap()).collect();
    let modules = [&graphs[0], &graphs[69]].map(|graph| compile(graph, &cpu()).unwrap());
    let (expected, aside) = (answer(&modules[0]).unwrap(), folder.path().join("aside"));
    let check = || modules.iter().for_each(|module| assert_eq!(answer(module).unwrap(), expected));
    fs::hard_link(&path, folder.path().join("link")).unwrap();
    check();
    fs::rename(&path, &aside).unwrap();
    check();
    save(&model(2), &path).unwrap();
    fs::remove_file(&aside).unwrap();
    check();
    fs::rename(folder.path().join("link"), &path).unwrap();
    OVERWRITES[0](&path);
    modules.iter().for_each(|module| assert_refused(answer(module)));
}

#[test]
fn a_file_that_is_cut_short_during_a_call_fails_the_call() {
    for _ in 0..5 {
        let (_folder, path) = saved(&model(1));
        let module = compile(&load(&path).unwrap(), &cpu().threads(2)).unwrap();
        let (expected, calls) = (answer(&module).unwrap(), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            let caller = scope.spawn(|| {
                loop {
                    assert_eq!(answer(&module)?, expected);
                    calls.fetch_add(1, Ordering::Relaxed);
                }
            });
            while calls.load(Ordering::Relaxed) < 2 && !caller.is_finished() {
                std::thread::yield_now();
            }
            File::create(&path).unwrap();
            assert_refused::<()>(caller.join().unwrap());
        });
    }
}

#[test]
#[cfg(unix)]
fn reading_a_weight_of_a_file_that_was_cut_short_is_no_crash() {
    let (_folder, path) = saved(&model(1));
    let graph = load(&path).unwrap();
    let (contents, modified) = (fs::read(&path).unwrap(), fs::metadata(&path).unwrap().modified());
    let table = graph.weights().unwrap().remove(0).1;
    let file = File::create(&path).unwrap();
    assert!(table.bytes().iter().all(|&byte| byte == 0));
    // The mapping no longer shows the file, so putting that back as it was cannot help.
    fs::write(&path, contents).unwrap();
    file.set_modified(modified.unwrap()).unwrap();
    assert_refused(compile(&graph, &cpu()));
}
