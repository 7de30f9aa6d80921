//! Tensor files.

use std::fs;
use std::io::{Cursor, Write};

use tenfuse::files::{read_tensor, read_tensors, write_tensors};
use tenfuse::{DType, Scalar, Tensor};
use zip::write::SimpleFileOptions;

use crate::cli::tenfuse_with;

fn npy(fields: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{{fields}}}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

/// An archive of one compressed member, in a folder as zipping one leaves it.
fn compressed(name: &str, contents: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.add_directory("folder", SimpleFileOptions::default()).unwrap();
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
    // NumPy always writes the 64-bit form.
    archive.start_file(name, options.large_file(true)).unwrap();
    archive.write_all(contents).unwrap();
    archive.finish().unwrap().into_inner()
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
    let (path, archive) = (folder.path().join("x é.NPY"), folder.path().join("x é.Npz"));
    let data = [0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6];
    let first = npy("'descr': '>i2', 'fortran_order': True, 'shape': (2, 1, 3)", &data);
    // Later versions have four bytes for the header's length.
    let later =
        |version: u8| [&first[..6], &[version], &first[7..10], &[0, 0], &first[10..]].concat();
    let expected = Tensor::new(&[2, 1, 3], vec![1i16, 2, 3, 4, 5, 6]).unwrap();
    for bytes in [later(2), later(3), first.clone()] {
        fs::write(&path, &bytes).unwrap();
        assert_eq!(read_tensor(&path).unwrap(), expected);
        fs::write(&archive, compressed("é.npy", &bytes)).unwrap();
        assert_eq!(read_tensors(&archive).unwrap(), [("é".into(), expected.clone())]);
    }
    fs::write(
        &path,
        npy("'descr': '>f4', 'fortran_order': True, 'shape': ()", &2.5f32.to_be_bytes()),
    )
    .unwrap();
    assert_eq!(read_tensor(&path).unwrap(), Tensor::new(&[], vec![2.5f32]).unwrap());
}

#[test]
fn an_archive_is_judged_by_its_directory_before_it_is_decompressed() {
    let folder = tempfile::tempdir().unwrap();
    let (path, len) = (folder.path().join("a.npz"), 12_345_u64);
    let mut archive = compressed("a.npy", &vec![0; len as usize]);
    let last = archive.windows(8).rposition(|field| field == len.to_le_bytes()).unwrap();
    // The size is followed by the compressed size.
    for (at, words) in [(last, "over the limit of 68719476736"), (last + 8, "not a valid .npz")] {
        archive[at..][..8].copy_from_slice(&((64_u64 << 30) + 1).to_le_bytes());
        fs::write(&path, &archive).unwrap();
        let error = read_tensors(&path).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn the_command_takes_files_as_windows_saves_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let text = "\u{feff}tfir 1\r\n# scales\r\n%x = input : f32[]\r\n%w = weight external : f32[2]\r\n\
                %y = mul %x, %w\r\noutput %y\r\n";
    let vector = |values: [f32; 2]| Tensor::new(&[2], values.into()).unwrap();
    fs::write(path("É 1.TFIR"), text).unwrap();
    write_tensors(path("É 1.SAFETENSORS"), [("w", &vector([1.0, -2.0]))]).unwrap();
    let x = npy("'descr': '<f4', 'fortran_order': False, 'shape': ()", &3f32.to_le_bytes());
    fs::write(path("É X.NPY"), x).unwrap();
    for arguments in [
        &["compile", "É 1.TFIR", "-o", "É 2.TFX"][..],
        &["run", "É 2.TFX", "--input", "x=É X.NPY", "--output", "É Y.NPZ"],
    ] {
        let ran = tenfuse_with(folder.path(), &[], arguments);
        assert_eq!(ran.status, 0, "{}", ran.err);
    }
    assert_eq!(read_tensors(path("É Y.NPZ")).unwrap(), [("y".into(), vector([3.0, -6.0]))]);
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
        ("huge.npy", plain("<f4", "(1000000, 1000000)", &[]), "truncated"),
        ("later.npy", b"\x93NUMPY\x04\x00\x02\0\0\0{}".into(), "not a valid .npy"),
        ("vast.npy", plain("<f4", "(4294967296, 4294967296, 4294967296)", &[]), "2^56 bytes"),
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
