//! `.tfx` files whose checksums are right, so that what lies behind those is reached.
//!
//! An input is either a whole file or, so that the text and the manifest are open to change, just
//! its sections, decompressed, with a separator between them.

use std::io::Read;
use std::ops::Range;

use flate2::read::ZlibDecoder;

const MAGIC: &[u8] = b"\x89TFX\r\n\x1a\n";
const SEPARATOR: u8 = 0xfa;
const HEADER: usize = 32;
const ENTRY: usize = 24;

fn number(file: &[u8], at: usize) -> Option<usize> {
    Some(usize::from_le_bytes(*file.get(at..)?.first_chunk()?))
}

/// Where each entry of the table is, and where it says that its section is.
fn entries(file: &[u8]) -> Vec<(usize, Range<usize>)> {
    let places = (HEADER..).step_by(ENTRY).take(number(file, 20).unwrap_or(0));
    let entries = places.map_while(|at| {
        let (start, len) = (number(file, at)?, number(file, at + 8)?);
        (at + ENTRY <= file.len()).then_some((at, start..start.saturating_add(len)))
    });
    entries.collect()
}

/// The file that an input stands for.
pub(crate) fn seal(data: &[u8]) -> Vec<u8> {
    let is_whole = data.len() >= HEADER && data.starts_with(MAGIC);
    let mut file = if is_whole { data.to_vec() } else { join(data) };
    let entries = entries(&file);
    for (at, section) in &entries {
        let checksum = crc32fast::hash(file.get(section.clone()).unwrap_or_default());
        file[at + 20..][..4].copy_from_slice(&checksum.to_le_bytes());
    }
    let front = [&file[..28], &file[HEADER..][..entries.len() * ENTRY]].concat();
    file[28..HEADER].copy_from_slice(&crc32fast::hash(&front).to_le_bytes());
    file
}

fn join(data: &[u8]) -> Vec<u8> {
    let sections: Vec<&[u8]> = data.split(|&byte| byte == SEPARATOR).collect();
    let mut file = [MAGIC, &1_u32.to_le_bytes(), &[0; 8], &sections.len().to_le_bytes()].concat();
    file.resize(HEADER + ENTRY * sections.len(), 0);
    for (section, at) in sections.into_iter().zip((HEADER..).step_by(ENTRY)) {
        file.resize(file.len().next_multiple_of(64), 0);
        let place = [file.len(), section.len()].map(usize::to_le_bytes);
        file[at..][..16].copy_from_slice(place.as_flattened());
        file.extend(section);
    }
    let len = file.len();
    file[12..20].copy_from_slice(&len.to_le_bytes());
    file
}

/// The sections of a valid file, as an input. Its weights may change a little.
pub(crate) fn split(file: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut sections = Vec::new();
    for (at, place) in entries(file) {
        let mut section = Vec::new();
        match file[at + 16] {
            0 => section.extend(&file[place]),
            _ => drop(ZlibDecoder::new(&file[place]).read_to_end(&mut section)?),
        }
        section.iter_mut().filter(|byte| **byte == SEPARATOR).for_each(|byte| *byte += 1);
        sections.push(section);
    }
    Ok(sections.join(&SEPARATOR))
}
