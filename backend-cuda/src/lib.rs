//! The CUDA target of tenfuse (internal).
