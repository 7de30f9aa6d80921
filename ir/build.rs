//! Fingerprints the source, for the version of object files.

fn main() -> std::io::Result<()> {
    tenfuse_fingerprint::emit()
}
