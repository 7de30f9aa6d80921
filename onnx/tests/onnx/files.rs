//! Models, tensors and external data on disk.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use tempfile::tempdir;
use tenfuse_ir::{ErrorKind, Op};
use tenfuse_onnx::{external_files, load, proto, read_tensor};

use crate::model::{check_run, initializer, model, tensor};

/// Writes a model that negates a weight of two bytes, which lie at offset 1 of `location`.
fn write_model(folder: &Path, location: &str) -> PathBuf {
    let mut model = model(17, "w = 0 : i8[2]; y = Neg(w)");
    let weight = &mut model.graph.as_mut().unwrap().initializer[0];
    let entry = |(key, value): (&str, &str)| proto::Entry { key: key.into(), value: value.into() };
    weight.external_data = [("location", location), ("offset", "1")].map(entry).into();
    weight.data_location = proto::Tensor::EXTERNAL;
    weight.raw_data.clear();
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("model.onnx"), model.encode_to_vec()).unwrap();
    folder.join("model.onnx")
}

#[track_caller]
fn assert_refused(path: &Path, message: &str) {
    let error = load(path).unwrap_err().to_string();
    assert!(error.starts_with(path.to_str().unwrap()) && error.contains(message), "{error}");
}

#[test]
fn weights_are_views_of_the_model() {
    let bytes = model(17, "w = 1 : f32[64]; y = Neg(w)").encode_to_vec();
    let range = bytes.as_ptr_range();
    let graph = tenfuse_onnx::from_bytes(bytes).unwrap();
    let (_, first) = graph.nodes().next().unwrap();
    assert!(
        matches!(&first.op, Op::Weight { tensor: w, .. } if range.contains(&w.bytes().as_ptr()))
    );
}

#[test]
fn external_data_must_be_there_in_full() {
    let root = tempdir().unwrap();
    let (path, data) = (write_model(root.path(), "w.bin"), root.path().join("w.bin"));
    assert_eq!(external_files(&path).unwrap(), ["w.bin"]);
    assert_refused(&path, "initializer 'w': external data 'w.bin': cannot find");
    fs::write(&data, [9, 1]).unwrap();
    assert_refused(&path, "holds 1 of the 2 bytes");
    fs::write(&data, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(&path, "Git LFS");
    fs::write(&data, [9, 1, 2, 9]).unwrap();
    check_run(&load(&path).unwrap(), &[], "[-1, -2] : i8[2]");
    let in_memory = tenfuse_onnx::from_bytes(fs::read(&path).unwrap()).unwrap_err();
    assert!(in_memory.to_string().contains("load it from its file"));
}

#[test]
fn paths_may_have_spaces_accents_and_capitals() {
    let root = tempdir().unwrap();
    let folder = root.path().join("mes modèles");
    let path = folder.join("Modèle 1.ONNX");
    fs::rename(write_model(&folder, "données 1/poids é.BIN"), &path).unwrap();
    fs::create_dir(folder.join("données 1")).unwrap();
    fs::write(folder.join("données 1/poids é.BIN"), [9, 1, 2]).unwrap();
    check_run(&load(&path).unwrap(), &[], "[-1, -2] : i8[2]");
}

#[test]
fn external_data_may_not_leave_the_folder() {
    let root = tempdir().unwrap();
    let neighbour = root.path().join("w.bin");
    fs::write(&neighbour, [9, 1, 2]).unwrap();
    for location in ["../w.bin", "inner/../../w.bin", neighbour.to_str().unwrap()] {
        let path = write_model(&root.path().join("model"), location);
        assert_refused(&path, "outside the model's folder");
        assert!(external_files(&path).is_err());
    }
}

#[cfg(unix)]
#[test]
fn links_may_lead_only_where_the_model_itself_lies() {
    use std::os::unix::fs::symlink;
    let root = tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshots/main"));
    write_model(&blobs, "w.bin");
    fs::create_dir_all(&snapshot).unwrap();
    let (path, link) = (snapshot.join("model.onnx"), snapshot.join("w.bin"));
    symlink("../../blobs/model.onnx", &path).unwrap();
    fs::write(blobs.join("1234"), [9, 1, 2]).unwrap();
    symlink("../../blobs/1234", &link).unwrap();
    check_run(&load(&path).unwrap(), &[], "[-1, -2] : i8[2]");

    fs::write(root.path().join("private"), [9, 1, 2]).unwrap();
    fs::remove_file(&link).unwrap();
    symlink("../../private", &link).unwrap();
    assert_refused(&path, "a link leads outside");
}

#[cfg(unix)]
#[test]
fn links_may_lead_to_the_shared_blobs_of_a_hugging_face_cache() {
    use std::os::unix::fs::symlink;
    let shared = |pair: &str| format!("hub/blobs/{pair}/{}", pair.repeat(32));
    let own = |name: &str| format!("hub/models--o--r/blobs/{name}");
    // Each file of a snapshot is a link to a blob of its repository, which may be a link in turn.
    let lay_out = |snapshot: &str, places: [&str; 2]| {
        let root = tempdir().unwrap();
        let at = |path: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        fs::rename(write_model(root.path(), "w.bin"), at(places[0])).unwrap();
        fs::write(at(places[1]), [9, 1, 2]).unwrap();
        for (name, place) in ["model.onnx", "w.bin"].into_iter().zip(places) {
            if place != own(name) {
                symlink(format!("../../../{place}"), at(&own(name))).unwrap();
            }
            symlink(at(&own(name)), at(&format!("{snapshot}/{name}"))).unwrap();
        }
        (at(&format!("{snapshot}/model.onnx")), root)
    };
    let snapshot = "hub/models--o--r/snapshots/1234/onnx";
    for model in [shared("ab"), own("model.onnx")] {
        for data in [shared("cd"), own("w.bin")] {
            let (path, _root) = lay_out(snapshot, [&model, &data]);
            check_run(&load(&path).unwrap(), &[], "[-1, -2] : i8[2]");
        }
        let (another_cache, misfiled) =
            (format!("other/{}", shared("cd")), shared("cd").replace("/cd/", "/ef/"));
        let others = ["token", "hub/blobs/cd/cd", "hub/models--o--s/blobs/1"];
        for data in others.into_iter().chain([&*another_cache, &*misfiled]) {
            let (path, _root) = lay_out(snapshot, [&model, data]);
            assert_refused(&path, "a link leads outside");
        }
        for folder in ["hub/models--o--r/1234", "hub/unpacked/snapshots/1234"] {
            let (path, _root) = lay_out(folder, [&model, &shared("cd")]);
            assert_refused(&path, "a link leads outside");
        }
    }
}

#[test]
fn a_path_must_be_a_file_with_something_in_it() {
    let root = tempdir().unwrap();
    let path = root.path().join("model.onnx");
    assert_eq!(load(&path).unwrap_err().kind(), ErrorKind::Io);
    assert_refused(root.path(), "a folder");
    fs::write(&path, []).unwrap();
    assert_refused(&path, "empty");
}

#[test]
fn tensors_are_read_in_every_encoding() {
    let root = tempdir().unwrap();
    type Fill = fn(&mut proto::Tensor);
    let encodings: [(&str, Fill); 7] = [
        ("[1, -2] : i16[2]", |t| t.raw_data = vec![1, 0, 0xfe, 0xff].into()),
        ("[1, -2] : i8[2]", |t| t.int32_data = vec![1, -2]),
        ("[1, -2] : f16[2]", |t| t.int32_data = vec![0x3c00, 0xc000]),
        ("[1, -2] : f32[2]", |t| t.float_data = vec![1.0, -2.0]),
        ("[1, -2] : f64[2]", |t| t.double_data = vec![1.0, -2.0]),
        ("[1, -2] : i64[2]", |t| t.int64_data = vec![1, -2]),
        ("[1, 2] : u32[2]", |t| t.uint64_data = vec![1, 2]),
    ];
    for (index, (written, fill)) in encodings.into_iter().enumerate() {
        let (expected, path) = (tensor(written), root.path().join(format!("{index}.pb")));
        let mut message = initializer("t", &expected);
        message.raw_data.clear();
        fill(&mut message);
        fs::write(&path, message.encode_to_vec()).unwrap();
        assert_eq!(read_tensor(&path).unwrap(), expected);
    }
}
