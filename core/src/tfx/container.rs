//! The outer layer: a header, a table, and numbered sections of bytes.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut, Bytes};
use flate2::Compression;
use flate2::read::{ZlibDecoder, ZlibEncoder};
use rustc_hash::FxHashMap;
use tenfuse_host::{HostBuffer, release_pages};
use tenfuse_ir::limits::TFX_BYTES;
use tenfuse_ir::{Result, Tensor, bail, ensure, error};

use crate::files::io_error;

/// How every file starts. Whatever rewrites line ends or drops high bits spoils it.
pub const MAGIC: [u8; 8] = *b"\x89TFX\r\n\x1a\n";
const VERSION: u32 = 1;
const HEADER: usize = 32;
/// The header's last field is the checksum of the rest of it and of the table.
const CHECKED: usize = HEADER - 4;
const ENTRY: usize = 24;
const ALIGNMENT: usize = 64;
/// The encodings of a section.
const PLAIN: u32 = 0;
const ZLIB: u32 = 1;
/// A pass over a mapped file keeps about this much of it resident.
const WINDOW: usize = 4 << 20;

/// The sections of a file that is to be written.
#[derive(Default)]
pub(crate) struct Contents {
    sections: Vec<Section>,
    /// The sections that have each length, encoding and checksum.
    alike: FxHashMap<(usize, u32, u32), Vec<usize>>,
    /// What the compressed sections come to.
    inflated: u64,
}

struct Section {
    bytes: Bytes,
    encoding: u32,
    checksum: u32,
}

/// Keeps a tensor alive as the bytes of a section.
struct Elements(Tensor);

impl AsRef<[u8]> for Elements {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Contents {
    /// Stores a tensor's elements, and gives their section's number.
    pub(super) fn tensor(&mut self, tensor: Tensor) -> usize {
        self.plain(Bytes::from_owner(Elements(tensor)))
    }

    /// Stores bytes so that they can be mapped.
    pub(super) fn plain(&mut self, bytes: Bytes) -> usize {
        self.add(bytes, PLAIN)
    }

    /// Stores bytes so that they take little room.
    pub(super) fn compressed(&mut self, bytes: &[u8]) -> Result<usize> {
        let bytes = self.compress(bytes)?;
        Ok(self.add(bytes, ZLIB))
    }

    /// Adds the last section, which says what the others are.
    pub(super) fn finish(mut self, manifest: &[u8]) -> Result<Self> {
        let bytes = self.compress(manifest)?;
        self.sections.push(Section { checksum: checksum(&bytes), bytes, encoding: ZLIB });
        Ok(self)
    }

    fn compress(&mut self, bytes: &[u8]) -> Result<Bytes> {
        self.inflated += bytes.len() as u64;
        check_inflated(self.inflated, TFX_BYTES)?;
        let mut packed = Vec::new();
        ZlibEncoder::new(bytes, Compression::fast()).read_to_end(&mut packed).map_err(io_error)?;
        Ok(packed.into())
    }

    fn add(&mut self, bytes: Bytes, encoding: u32) -> usize {
        let checksum = checksum(&bytes);
        let alike = self.alike.entry((bytes.len(), encoding, checksum)).or_default();
        if let Some(&same) = alike.iter().find(|&&other| self.sections[other].bytes == bytes) {
            return same;
        }
        alike.push(self.sections.len());
        self.sections.push(Section { bytes, encoding, checksum });
        self.sections.len() - 1
    }

    /// The header with the table, and the length of the file.
    fn front(&self) -> (Vec<u8>, usize) {
        let (mut table, mut end) = (Vec::new(), HEADER + ENTRY * self.sections.len());
        for Section { bytes, encoding, checksum } in &self.sections {
            let start = end.next_multiple_of(ALIGNMENT);
            table.put_u64_le(start as u64);
            table.put_u64_le(bytes.len() as u64);
            table.put_u32_le(*encoding);
            table.put_u32_le(*checksum);
            end = start + bytes.len();
        }
        let mut front = MAGIC.to_vec();
        front.put_u32_le(VERSION);
        front.put_u64_le(end as u64);
        front.put_u64_le(self.sections.len() as u64);
        front.put_u32_le(front_checksum(&front, &table));
        front.extend(table);
        (front, end)
    }

    pub fn write(&self, file: &mut impl Write) -> io::Result<()> {
        let (front, _) = self.front();
        file.write_all(&front)?;
        let mut end = front.len();
        for Section { bytes, .. } in &self.sections {
            let start = end.next_multiple_of(ALIGNMENT);
            file.write_all(&[0; ALIGNMENT][..start - end])?;
            for window in bytes.chunks(WINDOW) {
                file.write_all(window)?;
                release_pages(window);
            }
            end = start + bytes.len();
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (mut bytes, (_, len)) = (Vec::new(), self.front());
        bytes.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot allocate {len} bytes"))?;
        self.write(&mut bytes).map(|()| bytes).map_err(io_error)
    }
}

fn check_inflated(bytes: u64, limit: u64) -> Result<()> {
    ensure!(
        bytes <= limit,
        Unsupported,
        "the graph's text and kernels come to over the limit of {limit} bytes"
    );
    Ok(())
}

/// How long a zlib stream is when decompressed, or a length above `most`. This takes no memory.
fn inflated_len(bytes: &[u8], most: u64) -> io::Result<u64> {
    io::copy(&mut ZlibDecoder::new(bytes).take(most + 1), &mut io::sink())
}

fn inflate(bytes: &[u8], len: u64) -> Result<Bytes> {
    let mut plain = HostBuffer::zeroed(len as usize)?;
    ZlibDecoder::new(bytes).read_exact(plain.as_mut()).map_err(io_error)?;
    Ok(Bytes::from_owner(plain))
}

fn front_checksum(header: &[u8], table: &[u8]) -> u32 {
    crc32fast::hash(&[&header[..CHECKED], table].concat())
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for window in bytes.chunks(WINDOW) {
        hasher.update(window);
        release_pages(window);
    }
    hasher.finalize()
}

/// Checks every byte of a file, and gives its sections, decompressed.
pub(super) fn open(file: &Bytes) -> Result<Vec<Bytes>> {
    open_within(file, TFX_BYTES)
}

fn open_within(file: &Bytes, limit: u64) -> Result<Vec<Bytes>> {
    let (mut table, mut inflated) = (table(file)?, 0);
    let (mut sections, mut end) = (Vec::new(), HEADER + table.len());
    while table.has_remaining() {
        let number = sections.len();
        let (offset, len) = (table.get_u64_le(), table.get_u64_le());
        let (encoding, recorded) = (table.get_u32_le(), table.get_u32_le());
        let start = end.next_multiple_of(ALIGNMENT);
        let fits = offset == start as u64 && offset.saturating_add(len) <= file.len() as u64;
        ensure!(fits, Model, "the file is damaged: section {number} is out of place");
        let bytes = file.slice(start..start + len as usize);
        let is_whole = file[end..start].iter().all(|&x| x == 0) && checksum(&bytes) == recorded;
        ensure!(
            is_whole,
            Model,
            "the file is damaged or altered: section {number} fails its checksum"
        );
        end = start + bytes.len();
        sections.push(match encoding {
            PLAIN => bytes,
            ZLIB => {
                let len = inflated_len(&bytes, limit - inflated)
                    .map_err(|cause| error!(Model, "section {number} is damaged: {cause}"))?;
                inflated += len;
                check_inflated(inflated, limit)?;
                inflate(&bytes, len)?
            }
            _ => bail!(Unsupported, "section {number} has encoding {encoding}; update tenfuse"),
        });
    }
    ensure!(end == file.len(), Model, "the file is damaged: there are bytes after its sections");
    release_pages(file);
    Ok(sections)
}

/// Checks the header, and gives the table.
fn table(file: &[u8]) -> Result<&[u8]> {
    let held = file.len();
    ensure!(file.iter().zip(MAGIC).all(|(a, b)| *a == b), Model, "this is not a .tfx file");
    let truncated = || error!(Model, "the file is truncated after {held} bytes; copy it again");
    let mut header = file.get(MAGIC.len()..HEADER).ok_or_else(truncated)?;
    // Nothing after the version has to mean the same in another.
    let version = header.get_u32_le();
    ensure!(
        version == VERSION,
        Unsupported,
        "the file has format version {version}, and tenfuse {} reads only version {VERSION}",
        env!("CARGO_PKG_VERSION")
    );
    let (len, count, recorded) = (header.get_u64_le(), header.get_u64_le(), header.get_u32_le());
    let table_len = usize::try_from(count.saturating_mul(ENTRY as u64)).ok();
    let table = match table_len.and_then(|table_len| file[HEADER..].get(..table_len)) {
        Some(table) if front_checksum(file, table) == recorded => table,
        None if (held as u64) < len => return Err(truncated()),
        _ => bail!(Model, "the file is damaged or altered: its header fails its checksum"),
    };
    if (held as u64) < len {
        return Err(truncated());
    }
    ensure!(held as u64 == len, Model, "the file is altered: it has {held} bytes, not {len}");
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_compressed_sections_share_one_limit() {
        let mut contents = Contents::default();
        contents.compressed(&[7; 600]).unwrap();
        contents.plain(vec![7; 5000].into());
        let file = contents.finish(&[8; 400]).unwrap().to_bytes().unwrap().into();
        assert_eq!(open_within(&file, 1000).unwrap()[2], [8; 400][..]);
        let error = open_within(&file, 999).unwrap_err().to_string();
        assert!(error.contains("limit of 999 bytes"), "{error}");

        let full = Contents { inflated: TFX_BYTES, ..Contents::default() };
        assert!(full.finish(b"{}").is_err_and(|error| error.to_string().contains("limit of")));
    }

    #[test]
    fn only_equal_bytes_share_a_section() {
        // The second differs from the first by CRC-32's polynomial.
        let (first, second): (&[u8], &[u8]) = (&[0; 5], &[0x41, 0x06, 0x71, 0xdb, 0x01]);
        assert_eq!(checksum(first), checksum(second));
        let mut contents = Contents::default();
        let numbers = [first, second, first].map(|x| contents.plain(Bytes::copy_from_slice(x)));
        assert_eq!(numbers, [0, 1, 0]);
        let file = contents.finish(b"end").unwrap().to_bytes().unwrap();
        assert_eq!(open(&file.into()).unwrap(), [first, second, b"end"]);
    }
}
