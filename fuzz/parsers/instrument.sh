#!/bin/sh
# Runs rustc for the workspace's crates, with libFuzzer's counters in those that read files. Other
# crates, Cranelift among them, are shared with the ordinary debug build.
counted() {
    exec "$@" --cfg fuzzing -Cdebug-assertions -Coverflow-checks -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-level=3 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
        -Cllvm-args=-sanitizer-coverage-pc-table
}
compares=-Cllvm-args=-sanitizer-coverage-trace-compares

case "$CARGO_CRATE_NAME" in
# Watching the comparisons of the size algebra would take a quarter of the time.
tenfuse_ir) counted "$@" -Copt-level=2 ;;
tenfuse_onnx | tenfuse_torch) counted "$@" -Copt-level=2 "$compares" ;;
tenfuse_ops) counted "$@" -Copt-level=1 ;;
tenfuse) counted "$@" -Copt-level=1 "$compares" ;;
tenfuse_fuzz_parsers | fuzz_parsers) exec "$@" -Copt-level=1 ;;
# Only a trainer of one weight runs on it.
tenfuse_runtime_cpu) exec "$@" -Copt-level=0 ;;
*) exec "$@" ;;
esac
