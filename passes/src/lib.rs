//! Graph rewrites, fusion, lowering and memory planning for tenfuse (internal).
