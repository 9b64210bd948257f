/* Reads and writes tensor elements of any type. */
#include "standin.h"

#include <math.h>

/* The two 16-bit floats are coded by hand, because older compilers have neither. */
static long double from_half(uint16_t bits, int exponent_bits) {
    int fraction_bits = 15 - exponent_bits, top = (1 << exponent_bits) - 1, bias = top / 2;
    int exponent = (bits >> fraction_bits) & top, fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent == 0 ? ldexp(fraction, 1 - bias - fraction_bits)
                                  : ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    return bits >> 15 ? -size : size;
}

static uint16_t to_half(double value, int exponent_bits) {
    int fraction_bits = 15 - exponent_bits, top = (1 << exponent_bits) - 1, bias = top / 2;
    int sign = signbit(value) ? 0x8000 : 0, infinity = top << fraction_bits;
    if (isnan(value)) return infinity | 1 << (fraction_bits - 1);
    if (value == 0) return sign;
    int exponent = ilogb(value) < 1 - bias ? 1 - bias : ilogb(value);
    if (exponent > bias) return sign | infinity;
    /* The leading bit of the rounded significand, and any carry, add to the exponent field. */
    int significand = rint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}

#define AT(c_type) ((c_type *)elements)[index]

long double load(Type type, const void *elements, int64_t index) {
    int is_signed = type.kind == SIGNED;
    switch (type.bytes) {
    case 1:
        return is_signed ? AT(int8_t) : AT(uint8_t);
    case 2:
        if (type.kind == FLOAT) return from_half(AT(uint16_t), type.exponent_bits);
        return is_signed ? AT(int16_t) : AT(uint16_t);
    case 4:
        if (type.kind == FLOAT) return AT(float);
        return is_signed ? (long double)AT(int32_t) : AT(uint32_t);
    default:
        if (type.kind == FLOAT) return AT(double);
        return is_signed ? (long double)AT(int64_t) : AT(uint64_t);
    }
}

void store(Type type, void *elements, int64_t index, long double value) {
    if (type.kind == FLOAT) {
        if (type.bytes == 2) AT(uint16_t) = to_half(value, type.exponent_bits);
        if (type.bytes == 4) AT(float) = value;
        if (type.bytes == 8) AT(double) = value;
        return;
    }
    uint64_t bits = type.kind == BOOLEAN ? value != 0 : (uint64_t)(__int128)value; /* integers wrap */
    if (type.bytes == 1) AT(uint8_t) = bits;
    if (type.bytes == 2) AT(uint16_t) = bits;
    if (type.bytes == 4) AT(uint32_t) = bits;
    if (type.bytes == 8) AT(uint64_t) = bits;
}
