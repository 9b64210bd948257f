/* What the parts of the stand-in share. They declare CANN's types themselves: no CANN header is needed. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#define INTERNAL __attribute__((visibility("hidden")))

/* An element type: a signed or unsigned integer, or a float with this many exponent bits. */
typedef struct {
    enum { NO_KIND, SIGNED, UNSIGNED, FLOAT, BOOLEAN } kind;
    int bytes, exponent_bits;
} Type;

/* A long double holds every value of every type exactly. */
INTERNAL long double load(Type type, const void *elements, int64_t index);
INTERNAL void store(Type type, void *elements, int64_t index, long double value);

/* Keeps the message for aclGetRecentErrMsg, and returns `code`. */
INTERNAL int fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));

INTERNAL void flush_device_log(void);

INTERNAL const char *text_setting(const char *variable, const char *otherwise);
INTERNAL int setting(const char *variable, int otherwise);
