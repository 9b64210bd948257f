/* Converts and combines runs of elements. The loops are simple enough for the compiler to vectorise. */
#include "cann.h"

#include <string.h>

size_t size_of(Type type) {
    static const uint8_t sizes[] = {
        [I8] = 1,  [I16] = 2, [I32] = 4,  [I64] = 8, [U8] = 1,  [U16] = 2, [U32] = 4,   [U64] = 8,
        [BOOL] = 1, [F16] = 2, [BF16] = 2, [F32] = 4, [F64] = 8, [C64] = 8, [C128] = 16,
    };
    return sizes[type];
}

/* The 16-bit floats, rounded to the nearest even value as torch rounds them */

static inline uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){.value = value}.bits; }
static inline float float_of(uint32_t bits) { return (union { float value; uint32_t bits; }){.bits = bits}.value; }

static inline float from_bf16(uint16_t bits) { return float_of((uint32_t)bits << 16); }

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float from_f16(uint16_t bits) {
    int32_t size = bits & 0x7fff;
    uint32_t wide = size >= 0x7c00  ? 0x7f800000 | size << 13   /* infinite, or not a number */
                    : size >= 0x400 ? 0x38000000 + (size << 13) /* normal */
                                    : bits_of(size * 0x1p-24f);
    return float_of((uint32_t)(bits & 0x8000) << 16 | wide);
}

static inline uint16_t to_f16(float value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t narrow = size > 0x7f800000    ? 0x7e00
                      : size >= 0x477ff000 ? 0x7c00 /* from 65520 on */
                      : size >= 0x38800000 ? (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13
                                           : bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* the sum rounds */
    return (bits_of(value) >> 16 & 0x8000) | narrow;
}

/* Each real type, how it is stored, and how it is read and written. An integer wraps. */
#define SAME(value) (value)
#define WHOLE(value) ((int64_t)(value))
#define TRUTH(value) ((value) != 0)
#define INTEGERS(each)                                                                          \
    each(I8, int8_t, SAME, WHOLE) each(I16, int16_t, SAME, WHOLE) each(I32, int32_t, SAME, WHOLE) \
    each(I64, int64_t, SAME, WHOLE) each(U8, uint8_t, SAME, WHOLE) each(U16, uint16_t, SAME, WHOLE) \
    each(U32, uint32_t, SAME, WHOLE) each(U64, uint64_t, SAME, SAME) each(BOOL, uint8_t, TRUTH, TRUTH)
#define FLOATS(each)                                                              \
    each(F16, uint16_t, from_f16, to_f16) each(BF16, uint16_t, from_bf16, to_bf16) \
    each(F32, float, SAME, SAME) each(F64, double, SAME, SAME)

/* Conversion. Elements pass through a block of int64_t or of double, which holds them exactly. */

enum { BLOCK = 512 };

#define READ(type, Stored, read, write)                                                         \
    case type:                                                                                  \
        for (int64_t n = 0; n < count; n++) block[n] = read(((const Stored *)in)[n * in_step]); \
        break;
#define WRITE(type, Stored, read, write)                                                     \
    case type:                                                                               \
        for (int64_t n = 0; n < count; n++) ((Stored *)out)[n * out_step] = write(block[n]); \
        break;
#define CONVERT_THROUGH(Wide)                                                                                  \
    static void through_##Wide(Type to, void *out, int64_t out_step, Type from, const void *in, int64_t in_step, \
                               int64_t count) {                                                                \
        Wide block[BLOCK];                                                                                     \
        switch (from) { INTEGERS(READ) FLOATS(READ) default: return; }                                         \
        switch (to) { INTEGERS(WRITE) FLOATS(WRITE) default: return; }                                         \
    }

CONVERT_THROUGH(int64_t)
CONVERT_THROUGH(double)

#define COPY_AS(Stored) \
    for (int64_t n = 0; n < count; n++) ((Stored *)out)[n * out_step] = ((const Stored *)in)[n * in_step]

static void copy(size_t size, void *out, int64_t out_step, const void *in, int64_t in_step, int64_t count) {
    if (out_step == 1 && in_step == 1) memmove(out, in, count * size);
    else if (size == 1) COPY_AS(uint8_t);
    else if (size == 2) COPY_AS(uint16_t);
    else if (size == 4) COPY_AS(uint32_t);
    else COPY_AS(uint64_t);
}

static Type part_of(Type type) { return type == C64 ? F32 : type == C128 ? F64 : type; }

static void convert_complex(Type to, char *out, int64_t out_step, Type from, const char *in, int64_t in_step,
                            int64_t count) {
    Type out_part = part_of(to), in_part = part_of(from);
    int gives_pairs = out_part != to, takes_pairs = in_part != from;
    if (gives_pairs) out_step *= 2;
    if (takes_pairs) in_step *= 2;
    convert(out_part, out, out_step, in_part, in, in_step, count);
    if (gives_pairs && takes_pairs)
        convert(out_part, out + size_of(out_part), out_step, in_part, in + size_of(in_part), in_step, count);
    else if (gives_pairs)
        convert(out_part, out + size_of(out_part), out_step, F64, &(double){0}, 0, count);
    for (int64_t n = 0; to == BOOL && n < count; n++) {
        uint8_t is_imaginary;
        convert(BOOL, &is_imaginary, 1, in_part, in + (n * in_step + 1) * size_of(in_part), 1, 1);
        out[n * out_step] |= is_imaginary;
    }
}

void convert(Type to, void *out, int64_t out_step, Type from, const void *in, int64_t in_step, int64_t count) {
    if (to >= C64 || from >= C64) return convert_complex(to, out, out_step, from, in, in_step, count);
    if (to == from) return copy(size_of(to), out, out_step, in, in_step, count);
    int is_whole = from < F16 && !(from == U64 && to >= F16);
    for (int64_t done = 0; done < count; done += BLOCK)
        (is_whole ? through_int64_t : through_double)(to, (char *)out + done * out_step * size_of(to), out_step, from,
                                                      (const char *)in + done * in_step * size_of(from), in_step,
                                                      count - done < BLOCK ? count - done : BLOCK);
}

/* Reduction. A maximum or minimum that meets a NaN is NaN. */

#define EACH_PAIR(Stored, read, write, result)                                        \
    for (size_t n = 0; n < count; n++) {                                              \
        __auto_type one = read(((Stored *)total)[n]);                                 \
        __auto_type other = read(((const Stored *)part)[n]);                          \
        ((Stored *)total)[n] = write(result);                                         \
    }
#define REDUCE(type, Stored, read, write)                                                                \
    case type:                                                                                           \
        if (reduction == SUM) EACH_PAIR(Stored, read, write, one + other)                                \
        if (reduction == PRODUCT) EACH_PAIR(Stored, read, write, one * other)                            \
        if (reduction == MAXIMUM) EACH_PAIR(Stored, read, write, one > other || one != one ? one : other) \
        if (reduction == MINIMUM) EACH_PAIR(Stored, read, write, one < other || one != one ? one : other) \
        break;

void reduce_into(Type type, Reduction reduction, void *restrict total, const void *restrict part, size_t count) {
    switch (type) {
        REDUCE(I8, int8_t, SAME, SAME)
        REDUCE(I16, int16_t, SAME, SAME)
        REDUCE(I32, int32_t, SAME, SAME)
        REDUCE(I64, int64_t, SAME, SAME)
        REDUCE(F16, uint16_t, from_f16, to_f16)
        REDUCE(BF16, uint16_t, from_bf16, to_bf16)
        REDUCE(F32, float, SAME, SAME)
    default: break; /* hccl.c has refused it */
    }
}
