//! Values that stay on the device between calls.

use tenfuse_ir::{ErrorKind, Tensor};
use tenfuse_runtime::Carried;

use crate::device::{PLACES, Place};
use crate::harness::{Compiled, Subject, floats, integers};

// In each graph the first output feeds the first input, and the second input is indices.

/// A cache that grows along an inner axis, so that its spare room lies between its elements.
const APPEND: &str = "
    %past = input : f32[2, p, 4]
    %ids = input : i64[s]
    %table = constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] : f32[2, 2, 4]
    %new = take %table, %ids, 1
    %present = concat %past, %new, 1
    %y = reduce %present, sum, [1]
    output %present
    output %y";

/// A total that one elementwise kernel updates, after the lookup that may fail.
const UPDATE: &str = "
    %total = input : f32[2, p, 4]
    %ids = input : i64[s]
    %table = constant [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16] : f32[2, 2, 4]
    %new = take %table, %ids, 1
    %sums = scan %new, sum, 1
    %y = reduce %sums, max, [1]
    %next = add %total, %y
    output %next
    output %y";

/// Each way to carry a value: by appending, by overwriting it, and by swapping two buffers.
fn each_kind() -> [Compiled; 3] {
    [Compiled::new(APPEND), Compiled::new(UPDATE).updating("next", "total"), Compiled::new(UPDATE)]
}

fn start() -> Tensor {
    floats(1, &[2, 3, 4])
}

fn ids(values: &[i64]) -> Tensor {
    integers(&[values.len()], values)
}

fn held(subject: &Subject, carried: &Carried) -> Option<Tensor> {
    // SAFETY: each test carries values for one machine.
    unsafe { carried.download(&subject.machine, 0) }.unwrap()
}

/// Makes a first call, which gives the carried input.
fn started(subject: &Subject) -> Carried {
    let mut carried = Carried::new(&subject.machine, &[(0, 0)]);
    subject.carry(&mut carried, &[Some(&start()), Some(&ids(&[0]))]).unwrap();
    carried
}

/// Makes a further call, and checks its output and the value that it leaves.
fn step(subject: &Subject, carried: &mut Carried, ids: Tensor) {
    let expected = subject.interpret(&[held(subject, carried).unwrap(), ids.clone()]);
    let outputs = subject.carry(carried, &[None, Some(&ids)]).unwrap();
    assert_eq!(outputs, [None, Some(expected[1].clone())]);
    assert_eq!(held(subject, carried).unwrap(), expected[0]);
}

#[test]
fn a_carried_value_is_what_feeding_the_output_back_gives() {
    for compiled in each_kind() {
        for subject in PLACES.map(|place| compiled.load(place)) {
            let mut carried = started(&subject);
            let first = subject.interpret(&[start(), ids(&[0])]);
            assert_eq!(held(&subject, &carried).unwrap(), first[0]);
            for count in [1, 2, 29, 1, 100, 1] {
                let alternating: Vec<i64> = (0..count).map(|at| (at + count) % 2).collect();
                step(&subject, &mut carried, ids(&alternating));
            }
        }
    }
}

#[test]
fn a_cache_moves_only_when_it_is_full_and_frees_what_it_outgrew() {
    let subject = Compiled::new(APPEND).load(Place::Host);
    let mut carried = started(&subject);
    subject.allocations();
    let moves = (5..=200).filter(|_| {
        step(&subject, &mut carried, ids(&[1]));
        !subject.allocations().is_empty()
    });
    // The first call's 4 positions get 32 more, and after that the room doubles.
    assert_eq!(moves.collect::<Vec<_>>(), [37, 75, 151]);
    subject.machine.release_memory();
    assert_eq!(subject.log.get().live, 2 * 151 * 32);
}

#[test]
fn an_update_in_place_needs_one_buffer_and_not_two() {
    let [_, updating, swapping] = each_kind();
    for (compiled, buffers) in [(updating, 1), (swapping, 2)] {
        let subject = compiled.load(Place::Host);
        let mut carried = started(&subject);
        (0..3).for_each(|_| step(&subject, &mut carried, ids(&[1])));
        subject.machine.release_memory();
        assert_eq!(subject.log.get().live, buffers * start().bytes().len());
    }
}

#[test]
fn a_failed_call_leaves_the_value_as_it_was() {
    for compiled in each_kind() {
        for subject in PLACES.map(|place| compiled.load(place)) {
            let mut carried = started(&subject);
            let before = held(&subject, &carried);
            // In a cache, the first would fit and the second would have to move it.
            for bad in [ids(&[1, 9]), ids(&[9; 99])] {
                let error = subject.carry(&mut carried, &[None, Some(&bad)]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Input);
                assert_eq!(held(&subject, &carried), before);
            }
            step(&subject, &mut carried, ids(&[1]));
        }
    }
}

#[test]
fn a_value_is_forgotten_if_the_device_fails_while_overwriting_it() {
    let doubling = "%total = input : f32[2, p, 4]
                    %ids = input : i64[s]
                    %next = mul %total, 2
                    output %next";
    let updating = Compiled::new(doubling).updating("next", "total");
    for (compiled, survives) in [(updating, false), (Compiled::new(doubling), true)] {
        let subject = compiled.load(Place::Apart);
        let mut carried = started(&subject);
        let before = held(&subject, &carried);
        subject.log.get().fails_launches = true;
        let error = subject.carry(&mut carried, &[None, Some(&ids(&[]))]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert_eq!(held(&subject, &carried), before.filter(|_| survives));
    }
}

#[test]
fn a_value_can_be_replaced_or_cleared() {
    for compiled in each_kind() {
        let subject = compiled.load(Place::Apart);
        let (mut carried, other) = (started(&subject), floats(2, &[2, 5, 4]));
        let before = held(&subject, &carried);
        // SAFETY: the value is for this machine.
        let upload =
            |carried: &mut Carried| unsafe { carried.upload(&subject.machine, &[(0, &other)]) };

        subject.log.get().largest = Some(0);
        assert_eq!(upload(&mut carried).unwrap_err().kind(), ErrorKind::Memory);
        assert_eq!(held(&subject, &carried), before);

        subject.log.get().largest = None;
        upload(&mut carried).unwrap();
        assert_eq!(held(&subject, &carried).unwrap(), other);
        step(&subject, &mut carried, ids(&[1, 0]));

        carried.clear();
        assert!(!carried.holds(0));
        let error = subject.carry(&mut carried, &[None, Some(&ids(&[0]))]).unwrap_err();
        assert!(error.to_string().starts_with("missing input"), "{error}");
    }
}
