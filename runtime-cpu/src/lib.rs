//! Microkernels, weight packing and the thread pool of tenfuse (internal).
