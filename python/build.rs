//! Linker options for the extension module.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    match std::env::var("CARGO_CFG_TARGET_OS").unwrap_or_default().as_str() {
        // The `cuda` extra puts NVRTC here, and the environment need not have been activated.
        "linux" => println!("cargo::rustc-link-arg-cdylib=-Wl,-rpath,$ORIGIN/../nvidia/cu13/lib"),
        // Python's functions come from the process that imports the module.
        "macos" => println!("cargo::rustc-link-arg-cdylib=-Wl,-undefined,dynamic_lookup"),
        _ => {}
    }
}
