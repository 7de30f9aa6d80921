//! Memory stays flat however long a process calls and compiles. These tests measure the whole
//! process, so they have a binary of their own and take turns.

#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use tenfuse::{CancelToken, CompileOptions, ErrorKind, Graph, Module, RunOptions, Tensor};

struct Counting;

static HEAP: AtomicIsize = AtomicIsize::new(0);
static TURN: Mutex<()> = Mutex::new(());

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What the process holds. Memory is in KiB.
#[derive(Clone, Copy, Debug)]
struct Usage {
    heap: isize,
    resident: isize,
    executable: isize,
    mappings: isize,
    threads: isize,
}

impl Usage {
    fn now() -> Self {
        let heap = HEAP.load(Ordering::Relaxed) >> 10;
        let [status, maps] = ["status", "maps"]
            .map(|file| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap());
        let number = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            line.split_whitespace().next().unwrap().parse().unwrap()
        };
        let code = maps.lines().filter(|line| line.contains(" r-xp ")).map(|line| {
            let mut bounds = line.split(['-', ' ']).map(|hex| isize::from_str_radix(hex, 16));
            (-bounds.next().unwrap().unwrap() + bounds.next().unwrap().unwrap()) >> 10
        });
        let (executable, mappings) = (code.sum(), maps.lines().count() as isize);
        Self {
            heap,
            resident: number("RssAnon:"),
            executable,
            mappings,
            threads: number("Threads:"),
        }
    }

    fn amounts(self) -> [isize; 5] {
        [self.heap, self.resident, self.executable, self.mappings, self.threads]
    }

    /// Checks that nothing has grown by more than is `allowed`, once threads have had time to end.
    fn check_growth(self, allowed: Self) {
        let is_flat = |now: Self| {
            let growth = now.amounts().into_iter().zip(self.amounts()).map(|(new, old)| new - old);
            growth.zip(allowed.amounts()).all(|(growth, allowed)| growth <= allowed)
        };
        for _ in 0..500 {
            let now = Self::now();
            if is_flat(now) {
                return println!("from {self:?} to {now:?}");
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("{self:?} has grown to {:?}", Self::now());
    }
}

const THREADS: usize = 8;
const ROWS: usize = 50;
const WIDTH: usize = 64;
const LONGEST: usize = 200;

/// Looks rows up, and multiplies them by packed weights. `y` is `WIDTH` times `x + id`. The loop
/// repeats the ids, so that a call has a second stage whose size depends on the first.
fn model(with_loop: bool) -> Graph {
    let mut text = format!(
        "tfir 1
        %ids = input : i64[n]
        %x = input : f32[n, {WIDTH}]
        %rows = iota {ROWS}
        %column = reshape %rows, [{ROWS}, 1]
        %table = cast %column, f32
        %picked = take %table, %ids, 0
        %sum = add %x, %picked
        %w = weight 1.0 : f32[{WIDTH}, {WIDTH}]
        %y = matmul %sum, %w
        output %y\n"
    );
    if with_loop {
        text += "%go = constant true : bool[]
            %doubling = loop %go, %ids, double, carried=1 : i64[m]
            %repeated = result %doubling, 0
            output %repeated
            function double
            %x = input : i64[len]
            %longer = concat %x, %x, 0
            %lens = sizes [len]
            %len = reshape %lens, []
            %again = lt %len, 100
            output %again
            output %longer";
    }
    tenfuse_ir::text::parse(&text, "test.tfir", &mut |_| None).unwrap()
}

fn options() -> CompileOptions {
    CompileOptions::new().target("cpu").threads(2)
}

/// Makes one call with `n` rows. Its `kind` chooses what is wrong with it, if anything.
fn call(module: &Module, n: usize, kind: usize) {
    let mut ids: Vec<i64> = (0..n).map(|row| ((row + n) % ROWS) as i64).collect();
    let x = |rows: usize| Tensor::new(&[rows, WIDTH], vec![n as f32; rows * WIDTH]).unwrap();
    ids[n / 2] += if kind == 0 { ROWS as i64 } else { 0 };
    let mut inputs = vec![("ids", Tensor::new(&[n], ids.clone()).unwrap()), ("x", x(n))];
    let (token, mut options) = (CancelToken::new(), RunOptions::new());
    match kind {
        1 => inputs[1].1 = x(n + 1),
        2 => inputs[0].1 = Tensor::new(&[n], vec![0i32; n]).unwrap(),
        3 => inputs.truncate(1),
        4 => options = options.memory_limit(n * WIDTH * 4 + 8),
        5 => token.cancel(),
        _ => {}
    }
    let result = std::thread::scope(|scope| {
        if kind == 6 {
            scope.spawn(|| token.cancel());
        }
        module.run_with(&inputs, &options.cancel_token(&token))
    });
    match (kind, result.map_err(|error| error.kind())) {
        (0..=3, Err(ErrorKind::Input))
        | (4, Err(ErrorKind::Memory))
        | (5 | 6, Err(ErrorKind::Cancelled)) => {}
        (6.., Ok(outputs)) => {
            let y = outputs.get("y").unwrap().values::<f32>().unwrap();
            let rows = ids.iter().map(|&id| [((id as usize + n) * WIDTH) as f32; WIDTH]);
            assert!(y.iter().copied().eq(rows.flatten()), "wrong answer for {n} rows");
            if let Ok(repeated) = outputs.get("repeated") {
                let copies = 100usize.div_ceil(n).next_power_of_two() * 2;
                assert_eq!(repeated.values::<i64>().unwrap()[..], ids.repeat(copies));
            }
        }
        (_, result) => panic!("a call of kind {kind} with {n} rows gave {result:?}"),
    }
}

#[test]
fn ten_thousand_good_and_bad_calls_from_eight_threads() {
    let _turn = TURN.lock();
    let graph = model(true);
    let round = |module: &Module, calls: usize| {
        let start = &Barrier::new(THREADS);
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || {
                    start.wait();
                    for at in (thread..calls).step_by(THREADS) {
                        call(module, 1 + at * 37 % LONGEST, at % 13);
                    }
                });
            }
        });
    };
    round(&tenfuse::compile(&graph, &options()).unwrap(), 1000);
    let without = Usage::now();
    let module = tenfuse::compile(&graph, &options()).unwrap();
    round(&module, 1000);
    let warm = Usage::now();
    round(&module, 10_000);
    // The module keeps working memory for as many calls as have overlapped, which is up to chance.
    let allowed = Usage { heap: 32, resident: 4096, executable: 0, mappings: 128, threads: 1 };
    warm.check_growth(Usage { heap: 100 * THREADS as isize, ..allowed });
    drop(module);
    without.check_growth(allowed);
}

#[test]
fn a_thousand_modules_come_and_go() {
    let _turn = TURN.lock();
    let graph = model(false);
    let cycles = |count| {
        (0..count).for_each(|_| call(&tenfuse::compile(&graph, &options()).unwrap(), 3, 7));
    };
    cycles(50);
    let before = Usage::now();
    cycles(1000);
    before.check_growth(Usage {
        heap: 32,
        resident: 2048,
        executable: 0,
        mappings: 32,
        threads: 1,
    });
}

#[test]
fn working_memory_can_be_released() {
    let _turn = TURN.lock();
    let module = tenfuse::compile(&model(false), &options().opt_level(0)).unwrap();
    call(&module, 3, 7);
    let (small, output_kib) = (Usage::now(), 200_000 * WIDTH as isize / 256);
    call(&module, 200_000, 7);
    assert!(Usage::now().resident > small.resident + output_kib);
    module.release_memory();
    assert!(Usage::now().resident < small.resident + output_kib);
    call(&module, 3, 7);
}
