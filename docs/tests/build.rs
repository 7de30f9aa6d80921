//! Gathers the Rust examples of the README and the docs into one block, with a scope for each page.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=..\ncargo::rerun-if-changed=../../README.md");
    let mut pages = vec![PathBuf::from("../../README.md")];
    for entry in fs::read_dir("..")? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    let mut code = String::new();
    for page in pages {
        let text = fs::read_to_string(&page)?;
        let blocks = text.split("```").filter_map(|block| block.strip_prefix("rust\n"));
        let body: String = blocks.collect();
        if !body.is_empty() {
            let call = if body.contains("fn main()") { "main()?;" } else { "" };
            code += &format!("{{\nprintln!(\"{}\");\n{body}{call}}}\n", page.display());
        }
    }
    let folder = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&folder).join("examples.rs"), format!("{{\n{code}}}\n"))
}
