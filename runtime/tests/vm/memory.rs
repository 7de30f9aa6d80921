//! Arenas and their slots, the memory of outputs, and limits.

use tenfuse_host::HostBuffer;
use tenfuse_ir::{ErrorKind, RunOptions, Tensor};
use tenfuse_runtime::Trace;

use crate::device::{PLACES, Place};
use crate::harness::{Compiled, floats};

/// Five scans, each of the one before. At most two of the four values between them live at once.
const CHAIN: &str = "
    %x = input : f32[n, 16]
    %a = scan %x, max, 0
    %b = scan %a, sum, 1
    %c = scan %b, min, 0
    %d = scan %c, sum, 1
    %y = scan %d, max, 1
    output %y";

/// The bytes of a row of any of its values.
const ROW: usize = 64;

fn rows(n: usize) -> [Tensor; 1] {
    [floats(n as u64, &[n, 16])]
}

#[test]
fn values_share_aligned_slots() {
    let subject = Compiled::new(CHAIN).load(Place::Host);
    subject.check(&rows(5));
    // A slot of 320 bytes is rounded up to a multiple of 256.
    assert_eq!(subject.allocations(), [2 * 512]);
}

#[test]
fn an_isolating_device_gets_each_buffer_anew_at_its_exact_size() {
    let subject = Compiled::new(CHAIN).load(Place::Isolated);
    for n in [5, 5, 3] {
        subject.check(&rows(n));
        assert_eq!(subject.allocations(), [n * ROW; 6]);
    }
}

#[test]
fn memory_is_kept_between_calls_and_grows_with_room_to_spare() {
    let compiled = Compiled::new(CHAIN);
    for place in [Place::Host, Place::Apart] {
        let subject = compiled.load(place);
        let allocates = |n: usize| {
            subject.check(&rows(n));
            !subject.allocations().is_empty()
        };
        let sizes = [64, 64, 8, 0, 128, 132, 136, 520];
        assert_eq!(sizes.map(allocates), [true, false, false, false, true, false, false, true]);
    }
}

#[test]
fn a_full_device_is_asked_for_no_room_to_spare_and_then_fails_the_call() {
    let subject = Compiled::new(CHAIN).load(Place::Host);
    subject.log.get().largest = Some(2 * 128 * ROW);
    subject.check(&rows(64));
    subject.check(&rows(128));
    assert_eq!(subject.allocations(), [2 * 64 * ROW, 2 * 128 * ROW]);
    assert_eq!(subject.run(&rows(132)).unwrap_err().kind(), ErrorKind::Memory);
    subject.check(&rows(128));
}

#[test]
fn the_limit_counts_what_this_call_needs_and_not_what_is_kept() {
    let compiled = Compiled::new(CHAIN);
    // Two slots and the output; then the input's copy too; then no sharing of slots.
    for (place, values) in [(Place::Host, 3), (Place::Apart, 4), (Place::Isolated, 6)] {
        let (subject, needed) = (compiled.load(place), values * 8 * ROW);
        subject.check(&rows(100));
        let limit = |bytes: usize| RunOptions::new().memory_limit(bytes);
        let error = subject.run_with(&rows(8), &limit(needed - 1), None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory);
        let mut trace = Trace::new(Vec::new(), 0).unwrap();
        subject.run_with(&rows(8), &limit(needed), Some(&mut trace)).unwrap();
        assert_eq!(trace.peak_bytes, needed);
    }
}

#[test]
fn an_outputs_memory_is_used_again_only_once_it_is_dropped() {
    let compiled = Compiled::new(CHAIN);
    for place in PLACES {
        let (subject, other) = (compiled.load(place), [floats(99, &[8, 16])]);
        let kept = subject.run(&rows(8)).unwrap();
        let dropped = subject.run(&other).unwrap()[0].bytes().as_ptr();
        // Had the memory gone back to the allocator, this would likely take it.
        let _decoy = HostBuffer::zeroed(8 * ROW).unwrap();
        let next = subject.run(&other).unwrap();
        assert_eq!(next[0].bytes().as_ptr(), dropped);
        let expected = subject.interpret(&rows(8));
        drop(subject);
        assert_eq!(kept, expected);
    }
}

#[test]
fn releasing_memory_leaves_only_the_weights() {
    let weighted = "%x = input : f32[n, 16]
                    %w = weight [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] : f32[16]
                    %sums = scan %x, sum, 1
                    %y = add %sums, %w
                    output %y";
    let compiled = Compiled::new(weighted);
    // The host reads a weight where it lies.
    for (place, uploaded) in [(Place::Host, 0), (Place::Apart, ROW)] {
        let subject = compiled.load(place);
        assert_eq!(subject.machine.weight_bytes(), ROW);
        subject.check(&rows(8));
        let log = subject.log.clone();
        assert!(log.get().live > uploaded);
        subject.machine.release_memory();
        assert_eq!(log.get().live, uploaded);
        subject.check(&rows(8));
        drop(subject);
        assert_eq!(log.get().live, 0);
    }
}
