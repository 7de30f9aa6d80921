//! Compiling and launching through cudarc, and running a test in a process of its own.

use std::ffi::{CString, c_char};
use std::process::{Command, Output};
use std::ptr::null;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DeviceRepr, DriverError, LaunchConfig,
    PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use libloading::Library;

pub type Result<T = ()> = std::result::Result<T, DriverError>;

/// Declarations that let the real NVRTC compile a kernel. Their host twins are what runs.
const PRELUDE: &str = "
#ifdef __CUDACC_RTC__
#define TF_DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]
__device__ float tf_f16_to_f32(unsigned short) { return 0; }
__device__ unsigned short tf_f32_to_f16(float) { return 0; }
__device__ unsigned short tf_f32_to_bf16(float) { return 0; }
__device__ void tf_mma_f16(float*, const unsigned*, const unsigned*) {}
__device__ void tf_mma_bf16(float*, const unsigned*, const unsigned*) {}
__device__ void tf_mma_tf32(float*, const unsigned*, const unsigned*) {}
__device__ void tf_mma_f16_m16n8k8(float*, const unsigned*, unsigned) {}
template <class... T> __device__ void tf_mma_m8n8k16(T...) {}
template <class... T> __device__ void tf_mma_m16n8k32(T...) {}
#endif
// A stray brace in a comment { and another kernel, which g++ never sees.
extern \"C\" __global__ void __launch_bounds__(32) other() { asm(\"exit;\"); }
";

/// A cubin with `planted(T* x, int n)`, in whose body `t` is the thread's index.
pub fn cubin(element: &str, body: &str, arch: &str) -> Ptx {
    let source = format!(
        "{PRELUDE}extern \"C\" __global__ void __launch_bounds__(128) planted({element}* x, int n) {{
        const int t = threadIdx.x;\n{body}\n}}"
    );
    let source = CString::new(source).unwrap();
    let option = CString::new(format!("--gpu-architecture={arch}")).unwrap();
    let path = std::env::var_os("TENFUSE_NVRTC").expect("run this under `cargo xtask cuda-sim`");
    type Text = *const c_char;
    // SAFETY: the signatures are those of nvrtc.h, and the buffer has the size that it asks for.
    unsafe {
        let nvrtc = Box::leak(Box::new(Library::new(path).unwrap()));
        macro_rules! call {
            ($name:ident($($argument:expr => $type:ty),*)) => {
                let function = nvrtc.get::<extern "C" fn($($type),*) -> i32>(stringify!($name));
                assert_eq!(function.unwrap()($($argument),*), 0, stringify!($name));
            };
        }
        let (mut program, mut size) = (0, 0);
        call!(nvrtcCreateProgram(
            &mut program => *mut usize, source.as_ptr() => Text, null() => Text,
            0 => i32, null() => *const Text, null() => *const Text
        ));
        call!(nvrtcCompileProgram(program => usize, 1 => i32, &option.as_ptr() => *const Text));
        call!(nvrtcGetCUBINSize(program => usize, &mut size => *mut usize));
        let mut cubin = vec![0; size];
        call!(nvrtcGetCUBIN(program => usize, cubin.as_mut_ptr() => *mut u8));
        call!(nvrtcDestroyProgram(&mut program => *mut usize));
        Ptx::from_binary(cubin)
    }
}

pub fn config(blocks: u32, threads: u32, shared_mem_bytes: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes }
}

/// The error of a call that must fail.
pub fn code<T>(result: Result<T>) -> CUresult {
    result.err().expect("the call should fail").0
}

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn new() -> Self {
        let context = CudaContext::new(0).unwrap();
        assert!(context.name().unwrap().starts_with("Simulated"));
        // SAFETY: the tests order their own work.
        unsafe { context.disable_event_tracking() };
        Self { stream: context.new_stream().unwrap(), context }
    }

    pub fn kernel(&self, element: &str, body: &str) -> CudaFunction {
        let module = self.context.load_module(cubin(element, body, "sm_80")).unwrap();
        module.load_function("planted").unwrap()
    }

    pub fn launch<T>(
        &self,
        kernel: &CudaFunction,
        x: &CudaSlice<T>,
        config: LaunchConfig,
    ) -> Result {
        // SAFETY: the arguments match the parameters, and the simulator checks the rest.
        unsafe { self.stream.launch_builder(kernel).arg(x).arg(&(x.len() as i32)).launch(config) }
            .map(drop)
    }

    /// What a kernel's body makes of `x`.
    pub fn run<T: DeviceRepr>(
        &self,
        element: &str,
        body: &str,
        x: &[T],
        config: LaunchConfig,
    ) -> Result<Vec<T>> {
        let x = self.stream.clone_htod(x)?;
        self.launch(&self.kernel(element, body), &x, config)?;
        self.stream.clone_dtoh(&x)
    }
}

/// Runs the calling test again in a new process, where this calls `body` and exits.
pub fn spawn(variables: &[(&str, &str)], body: impl FnOnce(Gpu)) -> Output {
    const CHILD: &str = "CUDA_SIM_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body(Gpu::new());
        std::process::exit(42);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    child.env(CHILD, "1").envs(variables.iter().copied()).output().unwrap()
}

/// Checks that a process from [`spawn`] got to its end, and said all of these things.
pub fn assert_says(output: &Output, phrases: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(42), "{said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "{phrase:?} is not in:\n{said}");
    }
}

/// Runs `body` in its own process, since a fault affects every thread of one.
pub fn isolated(phrases: &[&str], body: impl FnOnce(Gpu)) {
    assert_says(&spawn(&[], body), phrases);
}
