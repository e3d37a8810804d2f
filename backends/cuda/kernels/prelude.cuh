// What every kernel starts with: launch order, faults, and the operators of ir/algebra/expr.h.
// GPU_ARCH, such as 80, is the architecture whose instructions it keeps to. It may run on a newer
// one.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define ENTRY extern "C" __global__ void __launch_bounds__(THREADS) ENTRY_NAME
#define KERNEL_ENTRY(blocks)                                                                       \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) ENTRY_NAME

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;

template <bool CHOICE, class Then, class Otherwise> struct Choose { typedef Then Type; };

template <class Then, class Otherwise> struct Choose<false, Then, Otherwise> {
    typedef Otherwise Type;
};

template <int NUMBER> struct Number { static constexpr int VALUE = NUMBER; };

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_FLOAT = IS_SAME<T, float> || IS_SAME<T, double>;
template <class T> constexpr bool IS_SIGNED = (T)-1 < (T)0;

// The unsigned type of a register that holds a T.
template <class T> using Word = typename Choose<sizeof(T) == 8, u64, u32>::Type;

// ---- Launches ----

// Lets the next kernel start. It then waits for this one to end before it touches its results.
INLINE void launch_dependents() {
#if GPU_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_inputs() {
#if GPU_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The assembler puts a read-only load off until after the wait, but not a plain one.
INLINE i64 read_symbol(const i64 *parameters, u32 number) {
    i64 value;
    asm volatile("ld.global.s64 %0, [%1];" : "=l"(value) : "l"(parameters + number));
    return value;
}

// Asks the L2 cache for data, which is safe at any time: all writes go through it.
INLINE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// All threads take the same turns. Otherwise the assembler may take a warp for diverged from here
// on, and give up its uniform registers.
INLINE void prefetch_by_first_block(const void *start, int bytes) {
#pragma unroll 1
    for (int first = 0; blockIdx.x == 0 && first < bytes; first += 64 * blockDim.x) {
        if (first + 64 * threadIdx.x < bytes)
            prefetch((const char *)start + first + 64 * threadIdx.x);
    }
}

// Memory of which the blocks of a grid take pieces in turn.
struct Stretch {
    const char *start;
    u32 bytes;
    u32 share; // the bytes of a piece
    u32 pitch; // from one piece to the next
};

// Only `thread` asks.
template <int COUNT>
INLINE void prefetch_shares(const Stretch (&stretches)[COUNT], unsigned thread = blockDim.x - 1) {
#if GPU_ARCH >= 90
    if (threadIdx.x != thread || blockIdx.y != 0)
        return;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const Stretch &all = stretches[i];
#pragma unroll 1
        for (u64 start = (u64)(blockIdx.x * gridDim.z + blockIdx.z) * all.pitch; start < all.bytes;
             start += (u64)(gridDim.x * gridDim.z) * all.pitch)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(all.start + start),
                         "r"(min(all.share, all.bytes - (u32)start)));
    }
#endif
}

// Calls `work` with this block's share of `count` pieces. With 32-bit indices the grid has a block
// for each piece.
template <class Index, class Work> INLINE void for_each_block(Index count, Work work) {
    if constexpr (sizeof(Index) == 4) {
        if ((Index)blockIdx.x < count)
            work((Index)blockIdx.x);
    } else {
        for (Index block = blockIdx.x; block < count; block += gridDim.x)
            work(block);
    }
}

// ---- Faults ----

struct FaultReport {
    i64 value;
    u32 site;
};

// The first thread to take the claim, which is on the device, fills the report in host memory.
struct FaultWord {
    u32 *claim;
    FaultReport *report;
};

INLINE void latch_fault(const FaultWord &word, u32 site, i64 value) {
    if (atomicCAS(word.claim, 0u, site) == 0u) {
        word.report->value = value;
        word.report->site = site;
    }
}

// ---- Indices; a divisor is positive ----

template <class T> INLINE T plain_div(T left, T right) {
    return (T)((Word<T>)left / (Word<T>)right);
}

template <class T> INLINE T plain_mod(T left, T right) {
    return (T)((Word<T>)left % (Word<T>)right);
}

template <class T> INLINE T floor_div(T left, T right) {
    const T sign = left < 0 ? -1 : 0;
    return plain_div<T>(left ^ sign, right) ^ sign;
}

template <class T> INLINE T floor_mod(T left, T right) {
    return left - floor_div(left, right) * right;
}

template <class T, class Divisor> INLINE T ceil_div(T value, Divisor divisor) {
    return plain_div<T>(value + (divisor - 1), divisor);
}

// ---- Conversions ----

template <class To, class From> INLINE To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

template <class T> INLINE T infinity() {
    return (T)bit_cast<float>(0x7f800000u);
}

template <class To, class From> INLINE To cast(From value) {
    if constexpr (IS_SAME<To, bool>)
        return value != (From)0;
    else if constexpr (IS_SAME<From, float> && !IS_FLOAT<To>)
        return value != value ? (To)0 : (To)__float2ll_rz(value);
    else if constexpr (IS_SAME<From, double> && !IS_FLOAT<To>)
        return value != value ? (To)0 : (To)__double2ll_rz(value);
    else
        return (To)value;
}

// ---- Arithmetic. Integers are computed unsigned, so that they wrap. ----

template <class T> INLINE T add(T left, T right) {
    if constexpr (IS_FLOAT<T>)
        return left + right;
    else
        return (T)((Word<T>)left + (Word<T>)right);
}

template <class T> INLINE T subtract(T left, T right) {
    if constexpr (IS_FLOAT<T>)
        return left - right;
    else
        return (T)((Word<T>)left - (Word<T>)right);
}

// The product is rounded before a sum takes it. Fused, x * s - max(x * s) would miss 0, and
// quantisation would round some values to the other side.
template <class T> INLINE T multiply_rounded(T left, T right) {
    if constexpr (IS_SAME<T, float>)
        return __fmul_rn(left, right);
    else if constexpr (IS_SAME<T, double>)
        return __dmul_rn(left, right);
    else
        return (T)((Word<T>)left * (Word<T>)right);
}

template <class T> INLINE T negate(T value) {
    if constexpr (IS_FLOAT<T>)
        return -value;
    else
        return subtract((T)0, value);
}

template <class T> INLINE T absolute(T value) {
    if constexpr (IS_FLOAT<T>)
        return fabs(value);
    else if constexpr (IS_SIGNED<T>)
        return value < 0 ? negate(value) : value;
    else
        return value;
}

template <class T> INLINE T complement(T value) {
    if constexpr (IS_SAME<T, bool>)
        return !value;
    else
        return (T)~value;
}

template <class T> INLINE T quotient(T left, T right) {
    if constexpr (IS_FLOAT<T>)
        return left / right;
    else if (IS_SIGNED<T> && right == (T)-1)
        return negate(left);
    else
        return right == (T)0 ? (T)0 : (T)(left / right);
}

// Division where lanes share the divisor, and so its reciprocal. The rest has no branch, so they
// overlap. The correction rounds the quotient correctly unless the residual underflows.
INLINE float quotient_by_shared(float left, float right) {
    const float size = fabsf(right);
    const float scale = size > 0x1p64f ? 0x1p-64f : size < 0x1p-64f ? 0x1p64f : 1.0f;
    const float divisor = size * scale;
    const float dividend = left * copysignf(scale, right);
    const float reciprocal = 1.0f / divisor;
    const float estimate = __fmul_rn(dividend, reciprocal);
    const float residual = __fmaf_rn(estimate, divisor, -dividend);
    const float corrected = __fmaf_rn(-residual, reciprocal, estimate);
    return corrected != corrected ? estimate : corrected;
}

template <class T> INLINE T truncated_remainder(T left, T right) {
    if constexpr (IS_FLOAT<T>)
        return fmod(left, right);
    else
        return right == (T)0 || (IS_SIGNED<T> && right == (T)-1) ? (T)0 : (T)(left % right);
}

template <class T> INLINE T power(T base, T exponent) {
    if constexpr (IS_FLOAT<T>) {
        return pow(base, exponent);
    } else {
        if constexpr (IS_SIGNED<T>) {
            if (exponent < 0 && base != 1 && base != -1)
                return 0;
        }
        T result = 1;
        for (Word<T> rest = (Word<T>)exponent; rest != 0; rest >>= 1) {
            if (rest & 1)
                result = multiply_rounded(result, base);
            base = multiply_rounded(base, base);
        }
        return result;
    }
}

template <class T> INLINE T minimum(T left, T right) {
    if constexpr (IS_SAME<T, float>) {
#if GPU_ARCH >= 80
        float result;
        asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(left), "f"(right));
        return result;
#else
        return left != left || right != right ? left + right : fminf(left, right);
#endif
    } else {
        return left < right || left != left ? left : right;
    }
}

template <class T> INLINE T maximum(T left, T right) {
    if constexpr (IS_SAME<T, float>) {
#if GPU_ARCH >= 80
        float result;
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(left), "f"(right));
        return result;
#else
        return left != left || right != right ? left + right : fmaxf(left, right);
#endif
    } else {
        return left > right || left != left ? left : right;
    }
}

template <class T> INLINE T shift_left(T value, T count) {
    return (Word<T>)count >= 8 * sizeof(T) ? (T)0 : (T)((Word<T>)value << count);
}

template <class T> INLINE T shift_right(T value, T count) {
    if ((Word<T>)count < 8 * sizeof(T))
        return (T)(value >> count);
    return IS_SIGNED<T> ? (T)(value >> (8 * sizeof(T) - 1)) : (T)0;
}

// ---- Activations, to within three units in the last place of 1 ----

INLINE float near_reciprocal(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

INLINE float near_exp2(float value) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

// 1 + erf(value * scale), or half of that, for a constant scale. The polynomial is a minimax fit of
// log2(erfc(t)) / t, weighted for the absolute error of erfc, which is 1.6e-8. It falls without
// end, so large values need no clamp.
template <bool IS_HALVED> INLINE float one_plus_erf(float value, double scale) {
    const double square = scale * scale;
    const double fourth = square * square;
    const float size = fabsf(value);
    float fit = (float)(-4.53584071e-05 * fourth * fourth);
    fit = __fmaf_rn(fit, size, (float)(0.000445506099 * fourth * square * scale));
    fit = __fmaf_rn(fit, size, (float)(-0.00148943672 * fourth * square));
    fit = __fmaf_rn(fit, size, (float)(-0.000774637447 * fourth * scale));
    fit = __fmaf_rn(fit, size, (float)(0.0282536875 * fourth));
    fit = __fmaf_rn(fit, size, (float)(-0.148481622 * square * scale));
    fit = __fmaf_rn(fit, size, (float)(-0.918416381 * square));
    fit = __fmaf_rn(fit, size, (float)(-1.62790859 * scale));
    const float tail = near_exp2(__fmaf_rn(fit, size, IS_HALVED ? -1.0f : 0.0f));
    return value > 0.0f ? (IS_HALVED ? 1.0f : 2.0f) - tail : tail;
}

// A small result is within 5e-6 of itself, until it is flushed to 0 below 2^-126.
INLINE float sigmoid(float value) {
    constexpr float LOG2_E = 1.44269504f;
    return near_reciprocal(1.0f + near_exp2(-LOG2_E * value));
}

INLINE float one_plus_tanh(float value) {
    constexpr float TWICE_LOG2_E = 2.88539008f;
    return 2.0f * near_reciprocal(1.0f + near_exp2(-TWICE_LOG2_E * value));
}

// ---- Folds ----

enum class Fold {
    ADD,
    MUL,
    MIN,
    MAX,
    AND,
    OR
};

template <Fold FOLD, class T> INLINE T combine(T left, T right) {
    if constexpr (FOLD == Fold::ADD)
        return add(left, right);
    else if constexpr (FOLD == Fold::MUL)
        return multiply_rounded(left, right);
    else if constexpr (FOLD == Fold::MIN)
        return minimum(left, right);
    else if constexpr (FOLD == Fold::MAX)
        return maximum(left, right);
    else if constexpr (FOLD == Fold::AND)
        return (T)(left & right);
    else
        return (T)(left | right);
}

template <Fold FOLD> INLINE float fold_warp(float value) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = combine<FOLD>(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

// A type that the warp's shuffles take, and that holds any T.
template <class T> using Shuffled = typename Choose<(sizeof(T) < 4), int, T>::Type;
