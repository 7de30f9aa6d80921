//! A `.pt2` archive as its entries in a row, so that a change to one does not break the zip file.

use std::error::Error;
use std::io::{Cursor, Read, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// Stands after each name and each entry. No JSON holds it, and a weight can do without it.
const END: u8 = 0xff;

/// The entries that the importer reads. What it passes over in the JSON is left out too, for length.
pub fn split(file: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
    let (mut archive, mut all) = (ZipArchive::new(Cursor::new(file))?, Vec::new());
    for position in 0..archive.len() {
        let (mut entry, mut contents) = (archive.by_index(position)?, Vec::new());
        entry.read_to_end(&mut contents)?;
        if let Ok(mut json @ serde_json::Value::Object(_)) = serde_json::from_slice(&contents) {
            shorten(&mut json);
            contents = json.to_string().into();
        }
        contents.iter_mut().filter(|byte| **byte == END).for_each(|byte| *byte -= 1);
        all.extend([entry.name()?.as_bytes(), &[END], &contents, &[END]].concat());
    }
    Ok(all)
}

fn shorten(json: &mut serde_json::Value) {
    let unread = ["device", "hint", "in_spec", "is_hop_single_tensor_return", "kind", "metadata"];
    if let Some(fields) = json.as_object_mut() {
        fields.retain(|name, _| !unread.contains(&name.as_str()));
        fields.values_mut().for_each(shorten);
    }
    json.as_array_mut().into_iter().flatten().for_each(shorten);
}

/// The inverse of [`split`]. What starts as an archive stays as it is.
pub fn seal(data: &[u8]) -> Vec<u8> {
    if tenfuse_torch::is_archive(data) {
        return data.into();
    }
    let (mut parts, mut zip) =
        (data.split(|&byte| byte == END), ZipWriter::new(Cursor::new(Vec::new())));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    while let Some((name, contents)) = parts.next().zip(parts.next()) {
        if zip.start_file(String::from_utf8_lossy(name), stored).is_ok() {
            zip.write_all(contents).expect("memory can be written");
        }
    }
    zip.finish().map(Cursor::into_inner).unwrap_or_default()
}
