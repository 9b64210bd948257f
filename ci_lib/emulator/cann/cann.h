/* What the parts of the emulated CANN share. They declare CANN's types themselves, so no header of CANN is needed. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#include "races.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* CANN's error codes. 207000, "not supported", is never returned, since torch_npu takes it for a success. */
enum {
    BAD_ARGUMENT = 107000,
    BAD_DEVICE = 107001,
    NO_CONTEXT = 107002,
    NO_MEMORY = 207001,
    NO_DEVICE = 207004,
    NOT_EMULATED = 500000,
    TASK_FAILED = 507000,
    WAIT_TIMED_OUT = 507046,
};

/* errors.c */

/* Keeps the message for aclGetRecentErrMsg, and returns `code`. */
int emulator_fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *aclGetRecentErrMsg(void);

/* streams.c */

typedef struct Stream Stream;

/* Waits for all that the stream has been given. The race check does not hear of it. */
int emulator_wait(Stream *stream);
int aclrtSynchronizeStream(Stream *stream);

#pragma GCC visibility push(hidden)

/* errors.c */

/* Records a gap of the emulator for the supervisor, and returns NOT_EMULATED. */
int not_emulated(const char *name);

/* The same for a C++ function, which has no error code. */
_Noreturn void throw_not_emulated(const char *name);

/* Returns the folder of this process's gang, or "" outside a run. */
const char *gang_folder(void);

/* Returns zeroed memory for one of our own records. */
void *new_record(size_t bytes);

/* chips.c */

enum { MAX_CHIPS = 64 };

typedef struct {
    const char *generation, *name;
    size_t memory_bytes;
    int cube_cores, vector_cores;
    int reduces_uneven_int64;
} Model;

const Model *chip_model(void);

/* Returns the number on this host of the chip that the thread uses. */
int current_chip(void);

/* streams.c */

/* A stream has reached a position once it has done that many tasks. */
typedef struct {
    Stream *stream;
    uint64_t count;
} Position;

/* It returns 0, or the result of emulator_fail. */
typedef int Work(void *arguments);

/* Does the work at once if the stream is idle, and queues it otherwise. Either way, `arguments` is freed. */
int run_in_order(Stream *stream, Work *work, void *arguments);

/* Queues work that waits for other processes. It also comes after `*last`, which then moves to its end. */
int queue_after(Position *last, Stream *stream, Work *work, void *arguments);

int is_anything_queued(void);

/* hccl.c */

/* An event is being recorded on the stream, perhaps between HcclGroupStart and HcclGroupEnd. */
void note_record_for_group(Stream *stream);

/* elements.c */

typedef enum { NO_TYPE, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, F16, BF16, F32, F64, C64, C128 } Type;
typedef enum { SUM, PRODUCT, MAXIMUM, MINIMUM } Reduction;

size_t size_of(Type type);

/* Steps count elements. */
void convert(Type to, void *out, int64_t out_step, Type from, const void *in, int64_t in_step, int64_t count);

/* Combines each element of `total` with that of `part`, and rounds the result to the type. */
void reduce_into(Type type, Reduction reduction, void *restrict total, const void *restrict part, size_t count);

#pragma GCC visibility pop
