//! The CPU target of tenfuse, on Cranelift (internal).
