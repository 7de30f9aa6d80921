// The interface between a kernel and the simulator's scheduler (src/grid/block.rs).
//
// Register r15 holds the address of a `Registers` while a kernel runs. It is read with inline
// assembly, which the sanitizers do not instrument.

#define __global__
#define __device__
#define __host__
#define __constant__
#define __restrict__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
// A host thread runs one block at a time.
#define __shared__ thread_local
#define TF_DYNAMIC_SHARED(name) unsigned char* const name = (unsigned char*)sim::word<72>()

#define SIM_INLINE inline __attribute__((always_inline))
#define SIM_UNCHECKED inline __attribute__((no_sanitize("thread", "undefined")))

typedef unsigned long size_t;
typedef long ptrdiff_t;

// g++ calls these before each access to memory and on each undefined operation. The numbers are
// those of `Access` and `Trap`.
asm(R"(
.pushsection .text
.macro sim_access name, bytes, kind
\name: mov $\bytes, %esi; mov $\kind, %edx; mov %r15, %rcx; jmp *48(%r15)
.endm
.irp bytes, 1, 2, 4, 8, 16
sim_access __tsan_read\bytes, \bytes, 0
sim_access __tsan_write\bytes, \bytes, 1
.endr
__tsan_read_range: mov $0, %edx; mov %r15, %rcx; jmp *48(%r15)
__tsan_write_range: mov $1, %edx; mov %r15, %rcx; jmp *48(%r15)
__tsan_init: ret
.macro sim_trap name, kind
\name: mov 8(%rdi), %edi; mov $\kind, %esi; mov %r15, %rdx; jmp *56(%r15)
.endm
sim_trap __ubsan_handle_type_mismatch_v1_abort, 0
sim_trap __ubsan_handle_out_of_bounds_abort, 1
sim_trap __ubsan_handle_divrem_overflow_abort, 2
.popsection
)");

struct uint3 { unsigned x, y, z; };
typedef uint3 dim3;

namespace sim {

typedef unsigned long long u64;

enum Access { READ, WRITE, ATOMIC };
enum Trap { MISALIGNED, INDEX, DIVISION, PARTIAL_MASK, EXPLICIT };
enum Wait { BARRIER, WARP_BARRIER, EXCHANGE };

SIM_INLINE void* registers() {
    void* address;
    asm("mov %%r15, %0" : "=r"(address));
    return address;
}

template <int offset> SIM_INLINE u64 word() {
    u64 value;
    asm("mov %c1(%%r15), %0" : "=r"(value) : "i"(offset));
    return value;
}

template <int offset> SIM_INLINE uint3 triple() {
    unsigned x, y, z;
    asm("mov %c3(%%r15), %0; mov %c3+4(%%r15), %1; mov %c3+8(%%r15), %2"
        : "=r"(x), "=r"(y), "=r"(z) : "i"(offset));
    return {x, y, z};
}

SIM_INLINE unsigned lane() { return word<80>() % 32; }

inline void check(const void* address, size_t bytes, Access access) {
    ((void (*)(const void*, size_t, int, void*))word<48>())(address, bytes, access, registers());
}

[[noreturn]] inline void trap(int line, Trap trap) {
    ((void (*)(int, int, void*))word<56>())(line, trap, registers());
    __builtin_unreachable();
}

// Lets the other threads run. The result depends on the kind of wait: see `block::wait`.
inline u64 wait(int line, Wait kind, const void* data, size_t bytes) {
    asm volatile("" ::: "memory");
    auto call = (u64 (*)(int, int, const void*, size_t, void*))word<64>();
    u64 result = call(line, kind, data, bytes, registers());
    asm volatile("" ::: "memory");
    return result;
}

// What each lane of a warp passed to `exchange`. It lasts until this lane's next exchange.
template <class T> struct Lanes {
    u64 slots;
    SIM_UNCHECKED T operator[](unsigned lane) const { return *(const T*)(slots + 64 * lane); }
};

template <class T> inline Lanes<T> exchange(T mine, int line, unsigned mask = ~0u) {
    static_assert(sizeof(T) <= 64, "a lane's slot holds 64 bytes");
    if (mask != ~0u) trap(line, PARTIAL_MASK);
    return {wait(line, EXCHANGE, &mine, sizeof(T))};
}

template <class T> constexpr unsigned parameter_size = sizeof(T);
template <class T> constexpr unsigned parameter_size<T*> = 0;

template <class Kernel> struct Signature;
template <class... Parameter> struct Signature<void(Parameter...)> {
    static_assert(((sizeof(Parameter) <= 8) && ...), "parameters must be pointers or numbers");
    unsigned bound;
    unsigned count = sizeof...(Parameter);
    unsigned sizes[sizeof...(Parameter) + 1] = {parameter_size<Parameter>...};

    template <int... index> struct Indices {
        static SIM_UNCHECKED void call(void (*kernel)(Parameter...), const u64* arguments) {
            kernel(*(const Parameter*)(arguments + index)...);
        }
    };
    typedef Indices<__integer_pack(sizeof...(Parameter))...> Caller;
};

}  // namespace sim

#define threadIdx (sim::triple<0>())
#define blockIdx (sim::triple<12>())
#define blockDim (sim::triple<24>())
#define gridDim (sim::triple<36>())
constexpr int warpSize = 32;

// What src/object.rs looks up.
#define SIM_EXPORT(kernel, bound)                                                              \
    extern "C" __attribute__((externally_visible))                                             \
    const sim::Signature<decltype(kernel)> sim_signature = {bound};                            \
    extern "C" __attribute__((externally_visible)) void sim_entry(const sim::u64* arguments) { \
        sim::Signature<decltype(kernel)>::Caller::call(kernel, arguments);                     \
    }
