//! Handing pages back to a file.

#![cfg(target_os = "linux")]

use std::io::Write;

use tenfuse_host::{Hold, open_file};
use tenfuse_ir::{DType, Tensor};

#[test]
fn releasing_pages_shrinks_a_mapping_and_changes_no_tensor() {
    let contents = vec![7u8; 4 << 20];
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&contents).unwrap();
    let mapping = open_file(file.path(), Hold::Mapped).unwrap();
    let start = format!("\n{:x}-", mapping.as_ptr().addr());
    let resident_kib = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let figure = maps.split_once(&start).unwrap().1.split_once("Rss:").unwrap().1;
        figure.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let mapped = Tensor::from_owner(DType::U8, &[contents.len()], mapping).unwrap();
    let owned = Tensor::new(&[contents.len()], contents.clone()).unwrap();
    assert!(mapped == owned && resident_kib() == 4096);
    mapped.release_pages();
    owned.release_pages();
    assert_eq!(resident_kib(), 0);
    assert!(mapped.bytes() == contents && owned.bytes() == contents);
}
