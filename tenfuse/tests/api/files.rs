//! Tensor files.

use std::fs;

use tenfuse::files::{read_tensor, read_tensors, write_tensors};
use tenfuse::{DType, Scalar, Tensor};

fn npy(fields: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{{fields}}}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[test]
fn every_type_and_shape_survives_both_formats() {
    let mut tensors = Vec::new();
    for &dtype in DType::ALL {
        for shape in [&[][..], &[0, 3], &[2, 3]] {
            let values =
                (0..shape.iter().product::<usize>()).map(|i| Scalar::from_int(dtype, i as i128));
            tensors.push((
                format!("é/{dtype} {shape:?}"),
                Tensor::from_scalars(dtype, shape, values).unwrap(),
            ));
        }
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let folder = tempfile::tempdir().unwrap();
    for name in ["with space.NPZ", "a.safetensors"] {
        let path = folder.path().join(name);
        write_tensors(&path, tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))).unwrap();
        assert_eq!(read_tensors(&path).unwrap(), tensors);
    }
}

#[test]
fn a_big_endian_fortran_array_is_put_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let data = [0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6];
    fs::write(&path, npy("'descr': '>i2', 'fortran_order': True, 'shape': (2, 3)", &data)).unwrap();
    assert_eq!(
        read_tensor(&path).unwrap(),
        Tensor::new(&[2, 3], vec![1i16, 2, 3, 4, 5, 6]).unwrap()
    );
}

#[test]
fn damaged_files_are_refused_by_name() {
    let plain = |descr: &str, shape: &str, data: &[u8]| {
        npy(&format!("'descr': '{descr}', 'fortran_order': False, 'shape': {shape}"), data)
    };
    let files = [
        ("short.npy", plain("<f4", "(3,)", &[0; 8]), "truncated"),
        ("long.npy", plain("<f4", "(1,)", &[0; 8]), "more data"),
        ("text.npy", plain("<U2", "(1,)", &[0; 8]), "NumPy type"),
        ("huge.npy", plain("<f4", "(1000000000, 1000000000)", &[]), "cannot allocate"),
        ("vast.npy", plain("<f4", "(4294967296, 4294967296, 4294967296)", &[]), "vast.npy"),
        ("empty.npy", Vec::new(), "not a valid .npy"),
        ("bad.npz", b"PK nonsense".into(), "not a valid .npz"),
        ("bad.safetensors", b"nonsense".into(), "not valid safetensors"),
        ("table.csv", b"1,2".into(), ".npz or .safetensors"),
    ];
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes, words) in files {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        let read = if name.ends_with(".npy") {
            read_tensor(&path).map(drop)
        } else {
            read_tensors(&path).map(drop)
        };
        let message = read.unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(words), "{message}");
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.npz");
    fs::write(&path, "earlier").unwrap();
    let tensor = Tensor::new(&[1], vec![1u8]).unwrap();
    write_tensors(&path, [("twice", &tensor), ("twice", &tensor)]).unwrap_err();
    assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
