//! The virtual machine of tenfuse (internal).
