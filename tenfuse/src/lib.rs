//! A tensor compiler for the CPU and NVIDIA GPUs.
