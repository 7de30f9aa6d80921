//! Types, symbolic sizes and the three IR levels of tenfuse (internal).
