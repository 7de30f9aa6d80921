//! ONNX import for tenfuse (internal).
