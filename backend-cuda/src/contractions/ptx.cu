// The instructions that contractions need. The simulator has a host twin of each.
#ifdef __CUDACC_RTC__
// A thread's copies in flight. The hardware tracks them; the simulator needs a place to.
struct tf_copies {};

// Starts copying 4, 8 or 16 bytes from global to shared memory. Unless `inside`, it reads nothing
// and writes zeros.
template <int BYTES> TF_INLINE void tf_copy(tf_copies&, void* to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  const u32 address = (u32)__cvta_generic_to_shared(to), read = inside ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(read) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(address), "l"(from), "r"(read), "n"(BYTES) : "memory");
  }
#else
  typedef tf_vector<u32, BYTES / 4> Words;
  *(Words*)to = inside ? *(const Words*)from : Words{};
#endif
}

// Closes a group of copies, which may be empty.
TF_INLINE void tf_commit(tf_copies&) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the latest PENDING groups of this thread.
template <int PENDING> TF_INLINE void tf_await(tf_copies&) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8q + r points at row r of matrix q. Of each
// matrix, lane 4g + t gets elements 2t and 2t + 1 of row g, or of column g if TURNED.
template <bool TURNED> TF_INLINE void tf_load_matrices(u32* to, const void* row) {
  const u32 address = (u32)__cvta_generic_to_shared(row);
  if constexpr (TURNED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  }
}

TF_INLINE u32 tf_f32_to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// c += a * b on the tensor cores, for a 16 x 8 tile of c.
#define TF_MMA(name, shape, type)                                                            \
  TF_INLINE void name(float* c, const u32* a, const u32* b) {                                \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "             \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));        \
  }
TF_MMA(tf_mma_f16, "m16n8k16", "f16")
TF_MMA(tf_mma_bf16, "m16n8k16", "bf16")
TF_MMA(tf_mma_tf32, "m16n8k8", "tf32")

// The shape that sm_75 has for f16, with half the depth.
TF_INLINE void tf_mma_f16_m16n8k8(float* c, const u32* a, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Sums of products of bytes, which wrap. The first two arguments only give the types of the bytes.
// Of the two shapes for the tensor cores, sm_75 has the smaller. `tf_dp4a` adds four products to c.
#define TF_BYTES(A, B, a_sign, b_sign)                                                         \
  TF_INLINE void tf_mma_m16n8k32(A, B, u32* c, const u32* a, const u32* b) {                   \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." a_sign "8." b_sign "8.s32 "          \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));          \
  }                                                                                            \
  TF_INLINE void tf_mma_m8n8k16(A, B, u32* c, u32 a, u32 b) {                                  \
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." a_sign "8." b_sign "8.s32 "           \
                 "{%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c[0]), "+r"(c[1]) : "r"(a), "r"(b)); \
  }                                                                                            \
  TF_INLINE u32 tf_dp4a(A, B, u32 c, u32 a, u32 b) {                                           \
    asm("dp4a." a_sign "32." b_sign "32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));          \
    return c;                                                                                  \
  }
TF_BYTES(i8, i8, "s", "s")
TF_BYTES(i8, u8, "s", "u")
TF_BYTES(u8, i8, "u", "s")
TF_BYTES(u8, u8, "u", "u")
#endif
