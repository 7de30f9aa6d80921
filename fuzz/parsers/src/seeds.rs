//! The first inputs of each parser, in `seeds/NAME`.

use std::error::Error;
use std::fs;
use std::path::Path;

use tenfuse::Graph;

use crate::{EXTENSIONS, archive, aten, container, trainer};

/// The length beyond which inputs slow the fuzzer more than they teach it. PyTorch's JSON is wordy.
pub fn longest(parser: &str) -> usize {
    if parser == "pt2" { 8000 } else { 6000 }
}

fn keep(parser: &str, bytes: &[u8]) -> std::io::Result<()> {
    let folder = Path::new("seeds").join(parser);
    fs::create_dir_all(&folder)?;
    let name = format!("{:08x}", crc32fast::hash(bytes));
    if bytes.len() > longest(parser) { Ok(()) } else { fs::write(folder.join(name), bytes) }
}

/// Makes seeds of the models and tensor files in `samples`. Each model also serves as text IR and
/// as a `.tfx` file.
pub fn derive() -> Result<(), Box<dyn Error>> {
    trainer().save_checkpoint("samples/line.checkpoint.safetensors")?;
    aten::graphs().try_for_each(|graph| keep("pt2", graph.as_bytes()))?;
    aten::symbolic_graphs().try_for_each(|graph| keep("pt2", graph.as_bytes()))?;
    for entry in fs::read_dir("samples")? {
        let path = entry?.path();
        let (name, bytes) = (path.to_string_lossy(), fs::read(&path)?);
        if let Some(kind) = EXTENSIONS.iter().rposition(|extension| name.ends_with(extension)) {
            keep("tensors", &[&[kind as u8], &bytes[..]].concat())?;
            continue;
        }
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("onnx") => keep("onnx", &bytes)?,
            Some("pt2") => {
                [bytes.clone(), archive::split(&bytes)?].iter().try_for_each(|x| keep("pt2", x))?
            }
            Some("tfir") => keep("text", &bytes)?,
            _ => keep_file(&bytes)?,
        }
        if let Ok(graph) = tenfuse::load(&path) {
            keep_forms(&graph)?;
        }
    }
    Ok(())
}

fn keep_forms(graph: &Graph) -> std::io::Result<()> {
    keep("text", graph.to_string().replace("external", "1").as_bytes())?;
    tenfuse::save_to_bytes(graph).map_or(Ok(()), |file| keep_file(&file))
}

fn keep_file(file: &[u8]) -> std::io::Result<()> {
    keep("tfx", file)?;
    keep("tfx", &container::split(file)?)
}
