//! Linker options for the extension module.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The `cuda` extra puts NVRTC here, and the environment need not have been activated.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-rpath,$ORIGIN/../nvidia/cu13/lib");
    }
}
