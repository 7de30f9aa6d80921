//! Queues, graph replay and device memory.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libloading::Library;
use tenfuse::{
    CompileOptions, DType, DeviceOptions, DeviceStream, ErrorKind, Module, RowKind, Tensor,
};
use tenfuse_backend_cuda::CudaTarget;
use tenfuse_ir::Target;

use crate::graph;

/// The simulator, which the tests take turns with so that each can count its own memory.
pub struct Simulator {
    library: Library,
    earlier_replays: u64,
    _turn: MutexGuard<'static, ()>,
}

impl Simulator {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        CudaTarget::survey().expect("the driver starts");
        // SAFETY: it is the library that the target has loaded.
        let library = unsafe { Library::new("libcuda.so") }.unwrap();
        let simulator = Self { library, earlier_replays: 0, _turn };
        Self { earlier_replays: simulator.replays(), ..simulator }
    }

    /// Calls a function that takes one or two pointers to 8-byte results, and gives the first.
    fn ask(&self, name: &str) -> u64 {
        let mut results = (0, 0);
        // SAFETY: the callers name only such functions, and the simulator's one ABI lets a function
        // ignore an argument.
        let status = unsafe {
            type Function = unsafe extern "C" fn(*mut u64, *mut u64) -> i32;
            self.library.get::<Function>(name).unwrap()(&mut results.0, &mut results.1)
        };
        assert_eq!(status, 0);
        results.0
    }

    fn replays(&self) -> u64 {
        type Count = unsafe extern "C" fn(*const std::ffi::c_char, *mut u64) -> i32;
        let mut total = 0;
        // SAFETY: that is the function's type.
        let status = unsafe {
            self.library.get::<Count>("cudaSimCount").unwrap()(c"replays".as_ptr(), &mut total)
        };
        assert_eq!(status, 0);
        total - self.earlier_replays
    }

    /// Holds the context and makes it current, as another library in the process would.
    fn with_context(&self, work: impl FnOnce()) {
        type Retain = unsafe extern "C" fn(*mut *mut (), i32) -> i32;
        type Set = unsafe extern "C" fn(*mut ()) -> i32;
        type Release = unsafe extern "C" fn(i32) -> i32;
        let (library, mut context) = (&self.library, ptr::null_mut());
        // SAFETY: the types are those of `cuda.h`.
        unsafe {
            let set = library.get::<Set>("cuCtxSetCurrent").unwrap();
            assert_eq!(
                library.get::<Retain>("cuDevicePrimaryCtxRetain").unwrap()(&mut context, 0),
                0
            );
            assert_eq!(set(context), 0);
            work();
            assert_eq!(set(ptr::null_mut()), 0);
            assert_eq!(library.get::<Release>("cuDevicePrimaryCtxRelease_v2").unwrap()(0), 0);
        }
    }
}

fn compile(text: &str) -> Module {
    tenfuse::compile(&graph(text), &CompileOptions::new().target("cuda")).unwrap()
}

/// Two gathers and a sum, in three launches. A long sum is split, and needs scratch memory.
const LOOKUPS: &str = "%table = input : i64[4]
                       %ids = input : i64[n]
                       %first = take %table, %ids, 0
                       %second = take %table, %first, 0
                       %total = reduce %second, sum, [0]
                       output %total";

fn lookups() -> Module {
    let options = CompileOptions::new().target("cuda").opt_level(0);
    tenfuse::compile(&graph(LOOKUPS), &options).unwrap()
}

fn total(module: &Module, table: [i64; 4], ids: Vec<i64>) -> tenfuse::Result<i64> {
    let inputs =
        [("table", Tensor::new(&[4], table.into())?), ("ids", Tensor::new(&[ids.len()], ids)?)];
    Ok(module.run(&inputs)?.get("total")?.values::<i64>()?[0])
}

/// Checks a call whose values depend on `seed`.
fn check(module: &Module, length: usize, seed: usize) {
    let table = [0, 1, 2, 3].map(|at| (at * 3 + seed as i64) % 4);
    let ids: Vec<i64> = (0..length).map(|at| ((at * at + seed / 4) % 4) as i64).collect();
    let expected: i64 = ids.iter().map(|&id| table[table[id as usize] as usize]).sum();
    assert_eq!(total(module, table, ids).unwrap(), expected);
}

#[test]
fn a_repeated_shape_is_replayed_on_new_values() {
    let (simulator, module) = (Simulator::take(), lookups());
    check(&module, 101, 0);
    assert_eq!(simulator.replays(), 0);
    (1..6).for_each(|seed| check(&module, 101, seed));
    assert_eq!(simulator.replays(), 5);
    (1..20).for_each(|length| check(&module, length, length));
    assert_eq!(simulator.replays(), 5);
    check(&module, 101, 7);
    assert_eq!(simulator.replays(), 6);
}

#[test]
fn replay_survives_memory_that_moves() {
    let (simulator, module) = (Simulator::take(), lookups());
    for (length, seed) in [20_001, 80_001, 20_001].into_iter().flat_map(|n| [n; 3]).zip(0..) {
        check(&module, length, seed);
    }
    assert_eq!(simulator.replays(), 7);
}

#[test]
fn a_replay_reports_the_earliest_fault_and_forgets_it() {
    let (simulator, module) = (Simulator::take(), lookups());
    check(&module, 2, 0);
    // Position 0 stands in for the bad index, so the second gather fails too.
    let error = total(&module, [77, 0, 0, 0], vec![1, 55]).unwrap_err().to_string();
    assert!(error.contains("first") && error.contains("55"), "{error}");
    let error = total(&module, [77, 0, 0, 0], vec![1, 0]).unwrap_err().to_string();
    assert!(error.contains("second") && error.contains("77"), "{error}");
    check(&module, 2, 1);
    assert_eq!(simulator.replays(), 3);
}

#[test]
fn any_thread_may_call_and_none_is_left_with_a_context() {
    let (simulator, module) = (Simulator::take(), lookups());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let module = &module;
            scope.spawn(move || (0..10).for_each(|seed| check(module, 50 + thread, seed)));
        }
    });
    check(&module, 9, 0);
    assert_eq!(simulator.ask("cuCtxGetCurrent"), 0);
    std::thread::spawn(move || drop(module)).join().unwrap();
}

#[test]
fn dropping_a_module_frees_its_memory() {
    let simulator = Simulator::take();
    simulator.with_context(|| {
        let (free, module) = (simulator.ask("cuMemGetInfo_v2"), lookups());
        (0..3).for_each(|seed| check(&module, 20_001, seed));
        assert!(simulator.ask("cuMemGetInfo_v2") < free);
        drop(module);
        assert_eq!(simulator.ask("cuMemGetInfo_v2"), free);
    });
}

#[test]
fn dropping_the_last_module_leaves_the_context_running() {
    let simulator = Simulator::take();
    drop(lookups());
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the type is that of `cuda.h`.
    let status = unsafe {
        type GetState = unsafe extern "C" fn(i32, *mut u32, *mut i32) -> i32;
        let get = simulator.library.get::<GetState>("cuDevicePrimaryCtxGetState").unwrap();
        get(0, &mut flags, &mut active)
    };
    assert_eq!((status, active), (0, 1));
}

#[test]
fn running_out_of_device_memory_leaves_the_module_usable() {
    let _simulator = Simulator::take();
    let module = compile(
        "%x = input : u8[n, 0]
         %count = iota n
         %sums = scan %count, sum, 0
         %most = reduce %sums, max, [0]
         output %most",
    );
    let call =
        |n: usize| module.run(&[("x", Tensor::from_scalars(DType::U8, &[n, 0], []).unwrap())]);
    for _ in 0..2 {
        assert_eq!(call(5).unwrap().get("most").unwrap().values::<i64>().unwrap()[0], 10);
        let error = call(1 << 37).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory);
        assert!(error.to_string().contains("CUDA device memory"), "{error}");
    }
}

#[test]
fn a_row_may_be_longer_than_31_bits_can_count() {
    let _simulator = Simulator::take();
    let module = compile("%x = input : u8[n, 0]\n%i = iota n\n%y = reduce %i, sum, [0]\noutput %y");
    let n = (1 << 31) + 4099;
    let outputs = module.run(&[("x", Tensor::from_scalars(DType::U8, &[n, 0], []).unwrap())]);
    let sum = outputs.unwrap().get("y").unwrap().values::<i64>().unwrap()[0];
    assert_eq!(sum as usize, n * (n - 1) / 2);
}

#[test]
fn a_profile_times_launches_with_events() {
    let (simulator, module) = (Simulator::take(), lookups());
    let indices = |length| Tensor::new(&[length], vec![1_i64; length]).unwrap();
    let profile = module.profile(&[("table", indices(4)), ("ids", indices(9))]).unwrap();
    assert_eq!(profile.rows.iter().filter(|row| row.kind == RowKind::Kernel).count(), 3);
    // Each launch went to the device by itself, between its events.
    assert_eq!(simulator.replays(), 0);
}

#[test]
fn copies_stay_on_the_device_and_may_be_empty() {
    let _simulator = Simulator::take();
    let device = CudaTarget::new(0, None, false, None).unwrap().load(&[]).unwrap();
    let [from, to, empty] = [5, 5, 0].map(|bytes| device.allocate(bytes).unwrap());
    let (mut queue, mut read) = (device.queue().unwrap(), [0; 3]);
    // SAFETY: every range lies within its allocation.
    unsafe {
        queue.write(from.address(), b"abcde").unwrap();
        queue.copy(to.address() + 1, from.address() + 2, 3).unwrap();
        queue.copy(empty.address(), from.address(), 0).unwrap();
        queue.read(&mut read, to.address() + 1).unwrap();
    }
    assert_eq!(&read, b"cde");
    assert_eq!(device.allocate(usize::MAX).err().unwrap().kind(), ErrorKind::Memory);
}

#[test]
fn tensors_stay_on_the_device_from_call_to_call() {
    let _simulator = Simulator::take();
    let text = "%x = input : i64[n]\n%y = add %x, %x\noutput %y";
    let (module, x) = (compile(text), Tensor::new(&[2], vec![1_i64, 5]).unwrap());
    // SAFETY: the default stream is always there.
    let options = DeviceOptions::new().stream(unsafe { DeviceStream::new(0) });
    let mut y = module.upload(&x).unwrap();
    for _ in 0..3 {
        y = module.run_on_device(&[("x", y)], &options).unwrap().get("y").unwrap().clone();
    }
    assert_eq!(format!("{y:?}"), "i64[2] on cuda:0");
    assert_eq!(y.to_host().unwrap().values::<i64>().unwrap()[..], [8, 40]);

    let twice = module.run_on_device(&[("x", y.clone()), ("x", x.clone().into())], &options);
    assert!(twice.unwrap_err().to_string().contains("twice"));
    let cpu = tenfuse::compile(&graph(text), &CompileOptions::new().target("cpu")).unwrap();
    let error = cpu.run_on_device(&[("x", y)], &options).unwrap_err().to_string();
    assert!(error.contains("on cuda:0, but the module runs on cpu"), "{error}");
    let on_host = cpu.run_on_device(&[("x", cpu.upload(&x).unwrap())], &options).unwrap();
    assert_eq!(on_host.get("y").unwrap().as_host().unwrap().values::<i64>().unwrap()[..], [2, 10]);
}
