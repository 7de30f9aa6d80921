// Host twins of the functions that the back end's prelude writes in PTX.

namespace sim {

SIM_INLINE float from_f16(unsigned short bits) {
    unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
    // Scaling moves the exponent, and normalises a subnormal number.
    unsigned finite = __float_as_uint(__uint_as_float(rest) * 0x1p112f);
    return __uint_as_float(sign | ((bits & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : finite));
}

SIM_INLINE float from_bf16(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }

inline unsigned short to_f16(float x) {
    unsigned sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(x) & 0x7fffffff;
    float size = __uint_as_float(bits);
    if (x != x) return 0x7fff;
    if (size >= 65520) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | unsigned(rintf(size * 0x1p24f));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline unsigned short to_bf16(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// One lane's part of the operands of `mma.sync`, with `pack` elements from each register.
template <int pack> struct Fragments { float a[4][pack], b[2][pack]; };

// Adds this lane's four elements of a 16 x 8 product to `c`. In the layouts of the PTX manual, lanes
// 4g to 4g + 3 hold rows g and g + 8 of A and column g of B, and lane 4g + t gets columns 2t and
// 2t + 1 of those rows. Register 2h + r of A (row g + 8r) meets register h of B.
template <int pack>
SIM_UNCHECKED void mma(float* c, const Fragments<pack>& mine, int line) {
    u64 slots = exchange(mine, line).slots;
    float sums[4] = {};
    for (int t = 0; t < 4; ++t) {
        auto* left = (const Fragments<pack>*)(slots + 64 * (lane() / 4 * 4 + t));
        for (int column = 0; column < 2; ++column) {
            auto* right = (const Fragments<pack>*)(slots + 64 * ((lane() % 4 * 2 + column) * 4 + t));
            for (int h = 0; h < 2; ++h)
                for (int i = 0; i < pack; ++i) {
                    sums[column] += left->a[2 * h][i] * right->b[h][i];
                    sums[2 + column] += left->a[2 * h + 1][i] * right->b[h][i];
                }
        }
    }
    for (int i = 0; i < 4; ++i) c[i] += sums[i];
}

template <bool brain>
SIM_UNCHECKED void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b, int line) {
    Fragments<2> mine;
    for (int i = 0; i < 12; ++i) {
        unsigned short bits = (i < 8 ? a[i / 2] : b[i / 2 - 4]) >> 16 * (i % 2);
        (i < 8 ? mine.a[i / 2] : mine.b[i / 2 - 4])[i % 2] = brain ? from_bf16(bits) : from_f16(bits);
    }
    mma(c, mine, line);
}

SIM_UNCHECKED void mma_m16n8k8(float* c, const unsigned* a, const unsigned* b, int line) {
    Fragments<1> mine;
    for (int i = 0; i < 6; ++i)
        (i < 4 ? mine.a[i] : mine.b[i - 4])[0] = __uint_as_float((i < 4 ? a[i] : b[i - 4]) & ~0x1fffu);
    mma(c, mine, line);
}

// Element i of the fragment in some registers, which hold the first element in their lowest bits.
template <class T> SIM_UNCHECKED T element(const unsigned* registers, int i) {
    return ((const T*)registers)[i];
}

// What a lane passes to an `mma.sync`, padded to fill its slot.
struct Operands { unsigned a[4], b[2], unused[10]; };

// The operands of each lane of the warp, which pass `a_count` and `b_count` registers.
SIM_UNCHECKED const Operands* operands(const unsigned* a, int a_count, const unsigned* b, int b_count, int line) {
    Operands mine = {};
    for (int i = 0; i < a_count; ++i) mine.a[i] = a[i];
    for (int i = 0; i < b_count; ++i) mine.b[i] = b[i];
    return (const Operands*)exchange(mine, line).slots;
}

}  // namespace sim

inline float tf_f16_to_f32(unsigned short bits) { return sim::from_f16(bits); }
inline unsigned short tf_f32_to_f16(float x) { return sim::to_f16(x); }
inline unsigned short tf_f32_to_bf16(float x) { return sim::to_bf16(x); }

// `cvt.rna.tf32.f32`: ties go away from zero.
inline unsigned tf_f32_to_tf32(float x) {
    return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & ~0x1fffu;
}

// c += a * b, with 4, 4 and 2 registers.
inline void tf_mma_f16(float* c, const unsigned* a, const unsigned* b, SIM_LINE) {
    sim::mma_m16n8k16<false>(c, a, b, line);
}
inline void tf_mma_bf16(float* c, const unsigned* a, const unsigned* b, SIM_LINE) {
    sim::mma_m16n8k16<true>(c, a, b, line);
}
inline void tf_mma_tf32(float* c, const unsigned* a, const unsigned* b, SIM_LINE) {
    sim::mma_m16n8k8(c, a, b, line);
}

// The next three follow the PTX manual's tables of fragments, each read backwards: from a row and a
// column to the lane that holds the element, and to its number there. In all of them lane 4g + t
// has c_i at row g + 8 * (i / 2) and column 2t + i % 2.

// a_i is at row g + 8 * (i / 2) and column 2t + i % 2, and b_i at row 2t + i and column g.
SIM_UNCHECKED void tf_mma_f16_m16n8k8(float* c, const unsigned* a, unsigned b, SIM_LINE) {
    const sim::Operands* lanes = sim::operands(a, 2, &b, 1, line);
    for (int i = 0; i < 4; ++i) {
        int row = sim::lane() / 4 + i / 2 * 8, column = sim::lane() % 4 * 2 + i % 2;
        float sum = 0;
        for (int k = 0; k < 8; ++k) {
            auto x = sim::element<unsigned short>(lanes[row % 8 * 4 + k / 2].a, row / 8 * 2 + k % 2);
            auto y = sim::element<unsigned short>(lanes[column * 4 + k / 2].b, k % 2);
            sum += sim::from_f16(x) * sim::from_f16(y);
        }
        c[i] += sum;
    }
}

// a_i is at row g and column 4t + i, and b_i at row 4t + i and column g.
template <class A, class B>
SIM_UNCHECKED void tf_mma_m8n8k16(A, B, unsigned* c, unsigned a, unsigned b, SIM_LINE) {
    const sim::Operands* lanes = sim::operands(&a, 1, &b, 1, line);
    for (int i = 0; i < 2; ++i) {
        int row = sim::lane() / 4, column = sim::lane() % 4 * 2 + i;
        for (int k = 0; k < 16; ++k)
            c[i] += sim::element<A>(lanes[row * 4 + k / 4].a, k % 4) *
                    sim::element<B>(lanes[column * 4 + k / 4].b, k % 4);
    }
}

// a_i is at row g + 8 * (i / 4 % 2) and column 4t + i % 4 + 16 * (i / 8), and b_i at row
// 4t + i % 4 + 16 * (i / 4) and column g.
template <class A, class B>
SIM_UNCHECKED void tf_mma_m16n8k32(A, B, unsigned* c, const unsigned* a, const unsigned* b, SIM_LINE) {
    const sim::Operands* lanes = sim::operands(a, 4, b, 2, line);
    for (int i = 0; i < 4; ++i) {
        int row = sim::lane() / 4 + i / 2 * 8, column = sim::lane() % 4 * 2 + i % 2;
        for (int k = 0; k < 32; ++k)
            c[i] += sim::element<A>(lanes[row % 8 * 4 + k % 16 / 4].a, k / 16 * 8 + row / 8 * 4 + k % 4) *
                    sim::element<B>(lanes[column * 4 + k % 16 / 4].b, k / 16 * 4 + k % 4);
    }
}

template <class A, class B> SIM_UNCHECKED unsigned tf_dp4a(A, B, unsigned c, unsigned a, unsigned b) {
    for (int i = 0; i < 32; i += 8) c += A(a >> i) * B(b >> i);
    return c;
}

// `ldmatrix.x4`: lane 8q + r points at row r of matrix q, and lane 4g + t gets elements 2t and
// 2t + 1 of row g, or of column g with `.trans`.
template <bool turned>
SIM_UNCHECKED void tf_load_matrices(unsigned* to, const void* row, SIM_LINE) {
    if ((size_t)row % 16) sim::trap(line, sim::MISALIGNED);
    sim::check(row, 16, sim::READ);
    sim::u64 slots = sim::exchange(*(const uint4*)row, line).slots;
    unsigned g = sim::lane() / 4, t = sim::lane() % 4;
    for (int q = 0; q < 4; ++q) {
        auto* matrix = (const unsigned short(*)[32])(slots + 64 * 8 * q);
        to[q] = turned ? matrix[2 * t][g] | unsigned(matrix[2 * t + 1][g]) << 16
                       : matrix[g][2 * t] | unsigned(matrix[g][2 * t + 1]) << 16;
    }
}

// `cp.async`. A copy spoils its target with NaN when it starts and lands only when it is waited
// for, so a kernel that reads too early or overwrites too soon goes wrong here too.
struct tf_copies {
    static constexpr unsigned MOST = 512;
    struct { void* to; const void* from; unsigned bytes, group; } pending[MOST];
    unsigned started = 0, landed = 0, groups = 0;
};

template <int bytes>
SIM_UNCHECKED void tf_copy(tf_copies& copies, void* to, const void* from, bool inside, SIM_LINE) {
    if ((size_t)to % bytes || (inside && (size_t)from % bytes)) sim::trap(line, sim::MISALIGNED);
    if (copies.started - copies.landed == copies.MOST) sim::trap(line, sim::EXPLICIT);
    if (inside) sim::check(from, bytes, sim::READ);
    sim::check(to, bytes, sim::WRITE);
    for (int i = 0; i < bytes / 4; ++i) ((unsigned*)to)[i] = ~0u;
    copies.pending[copies.started++ % copies.MOST] = {to, inside ? from : nullptr, bytes, copies.groups};
}

SIM_UNCHECKED void tf_commit(tf_copies& copies) { ++copies.groups; }

template <int pending> SIM_UNCHECKED void tf_await(tf_copies& copies) {
    for (; copies.landed != copies.started; ++copies.landed) {
        auto& copy = copies.pending[copies.landed % copies.MOST];
        if (copy.group + pending >= copies.groups) break;
        sim::check(copy.to, copy.bytes, sim::WRITE);
        for (unsigned i = 0; i < copy.bytes / 4; ++i)
            ((unsigned*)copy.to)[i] = copy.from ? ((const unsigned*)copy.from)[i] : 0;
    }
}
