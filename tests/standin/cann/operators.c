/* The few operators that ProcessGroupHCCL uses around its collectives.
 *
 * CANN runs an operator in two calls: one that takes the arguments and returns an executor, and one that
 * launches it, later and from torch_npu's queue thread. Here the executor is a record of the arguments. */
#include "standin.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIMS = 16, BAD_ARGUMENT = 161002 };

typedef struct {
    Type type;
    char *elements;
    int64_t offset, count, dims, sizes[MAX_DIMS], strides[MAX_DIMS];
} Tensor;

typedef struct {
    int64_t count;
    Tensor *tensors[];
} TensorList;

typedef struct {
    int64_t count, values[];
} IntArray;

typedef struct Call {
    void (*run)(const struct Call *);
    Tensor out;
    long double scalar;
    int64_t count;
    Tensor in[];
} Call;

static Type type_of(int acl_type) {
    static const Type types[] = {
        [0] = {FLOAT, 4},    [1] = {FLOAT, 2, 5}, [2] = {SIGNED, 1},   [3] = {SIGNED, 4},
        [4] = {UNSIGNED, 1}, [6] = {SIGNED, 2},   [9] = {SIGNED, 8},   [11] = {FLOAT, 8},
        [12] = {BOOLEAN, 1}, [27] = {FLOAT, 2, 8},
    };
    return (size_t)acl_type < sizeof types / sizeof *types ? types[acl_type] : (Type){NO_KIND};
}

/* Arguments */

Tensor *aclCreateTensor(const int64_t *sizes, uint64_t dims, int type, const int64_t *strides, int64_t offset,
                        int format, const int64_t *storage_sizes, uint64_t storage_dims, void *elements) {
    if (dims > MAX_DIMS || !type_of(type).kind) return NULL;
    Tensor *tensor = malloc(sizeof *tensor);
    *tensor = (Tensor){type_of(type), elements, offset, .count = 1, .dims = dims};
    for (uint64_t dim = 0; dim < dims; dim++) {
        tensor->count *= tensor->sizes[dim] = sizes[dim];
        tensor->strides[dim] = strides[dim];
    }
    return tensor;
}

TensorList *aclCreateTensorList(Tensor *const *tensors, uint64_t count) {
    TensorList *list = malloc(sizeof *list + count * sizeof *tensors);
    list->count = count;
    memcpy(list->tensors, tensors, count * sizeof *tensors);
    return list;
}

long double *aclCreateScalar(const void *value, int type) {
    if (!type_of(type).kind) return NULL;
    long double *scalar = malloc(sizeof *scalar);
    *scalar = load(type_of(type), value, 0);
    return scalar;
}

IntArray *aclCreateIntArray(const int64_t *values, uint64_t count) {
    IntArray *array = malloc(sizeof *array + count * sizeof *values);
    array->count = count;
    memcpy(array->values, values, count * sizeof *values);
    return array;
}

int aclDestroyTensor(void *tensor) { return free(tensor), 0; }
int aclDestroyScalar(void *scalar) { return free(scalar), 0; }
int aclDestroyIntArray(void *array) { return free(array), 0; }

int aclDestroyTensorList(TensorList *list) {
    while (list && list->count) free(list->tensors[--list->count]);
    return free(list), 0;
}

/* Kernels */

/* Where in `tensor` the nth element of `shape` is. Dimensions that it lacks are broadcast. */
static int64_t place(const Tensor *tensor, const Tensor *shape, int64_t n) {
    int64_t index = tensor->offset;
    for (int64_t dim = tensor->dims - 1, of = shape->dims - 1; dim >= 0 && of >= 0; dim--, of--) {
        if (tensor->sizes[dim] > 1) index += n % shape->sizes[of] * tensor->strides[dim];
        n /= shape->sizes[of];
    }
    return index;
}

static void copy_into(const Tensor *out, const Tensor *in) {
    for (int64_t n = 0; n < out->count; n++)
        store(out->type, out->elements, place(out, out, n), load(in->type, in->elements, place(in, out, n)));
}

static void copy(const Call *call) { copy_into(&call->out, call->in); }

static void fill(const Call *call) {
    const Tensor *out = &call->out;
    for (int64_t n = 0; n < out->count; n++) store(out->type, out->elements, place(out, out, n), call->scalar);
}

static void pad_end(const Call *call) {
    Tensor start = call->out;
    start.count = call->in->count;
    memcpy(start.sizes, call->in->sizes, sizeof start.sizes);
    fill(call);
    copy_into(&start, call->in);
}

static void concatenate(const Call *call) {
    Tensor slice = call->out;
    int dim = call->scalar < 0 ? call->scalar + slice.dims : call->scalar;
    for (const Tensor *in = call->in; in < call->in + call->count; in++) {
        if (!in->count) continue;
        slice.count = in->count;
        slice.sizes[dim] = in->sizes[dim];
        copy_into(&slice, in);
        slice.offset += in->sizes[dim] * slice.strides[dim];
    }
}

static void divide(const Call *call) {
    const Tensor *out = &call->out;
    for (int64_t n = 0; n < out->count; n++) {
        int64_t at = place(out, out, n);
        store(out->type, out->elements, at, load(out->type, out->elements, at) / call->scalar);
    }
}

static void norm(const Call *call) {
    const Tensor *in = call->in;
    long double sum = 0;
    for (int64_t n = 0; n < in->count; n++) sum += powl(load(in->type, in->elements, place(in, in, n)), 2);
    store(call->out.type, call->out.elements, call->out.offset, sqrtl(sum));
}

/* Operators */

static int refuse(void) { return fail(BAD_ARGUMENT, "EZ1001: the stand-in lacks this dtype or this form"); }

static int prepare(void (*run)(const Call *), const Tensor *out, Tensor *const *in, int64_t count,
                   long double scalar, uint64_t *workspace, Call **call) {
    for (int64_t n = 0; n < count; n++)
        if (!in[n]) return refuse();
    if (!out) return refuse();
    *workspace = 0;
    *call = malloc(sizeof **call + count * sizeof(Tensor));
    **call = (Call){run, *out, scalar, count};
    for (int64_t n = 0; n < count; n++) (*call)->in[n] = *in[n];
    return 0;
}

#define OPERATOR(name, ...)                                                    \
    int name(void *workspace, uint64_t size, Call *call, void *stream) {       \
        if (call) call->run(call);                                             \
        return free(call), 0;                                                  \
    }                                                                          \
    int name##GetWorkspaceSize(__VA_ARGS__, uint64_t *workspace, Call **call)

OPERATOR(aclnnInplaceZero, Tensor *out) { return prepare(fill, out, NULL, 0, 0, workspace, call); }
OPERATOR(aclnnInplaceOne, Tensor *out) { return prepare(fill, out, NULL, 0, 1, workspace, call); }
OPERATOR(aclnnInplaceCopy, Tensor *out, Tensor *in) { return prepare(copy, out, &in, 1, 0, workspace, call); }
OPERATOR(aclnnCast, Tensor *in, int to, Tensor *out) { return prepare(copy, out, &in, 1, 0, workspace, call); }

OPERATOR(aclnnInplaceFillScalar, Tensor *out, long double *value) {
    return value ? prepare(fill, out, NULL, 0, *value, workspace, call) : refuse();
}

/* HCCL has no average, so torch_npu sums and then divides. */
OPERATOR(aclnnInplaceDivs, Tensor *out, long double *divisor) {
    if (!divisor || !out || out->type.kind != FLOAT) return refuse();
    return prepare(divide, out, NULL, 0, *divisor, workspace, call);
}

OPERATOR(aclnnCat, TensorList *in, int64_t dim, Tensor *out) {
    return prepare(concatenate, out, in->tensors, in->count, dim, workspace, call);
}

/* All-gather rounds its input up to a whole number of blocks. */
OPERATOR(aclnnConstantPadNd, Tensor *in, IntArray *pad, long double *value, Tensor *out) {
    for (int64_t n = 0; n + 1 < pad->count; n += 2)
        if (pad->values[n] || pad->values[n + 1] < 0) return refuse();
    return value ? prepare(pad_end, out, &in, 1, *value, workspace, call) : refuse();
}

OPERATOR(aclnnNorm, Tensor *in, long double *power, IntArray *dims, _Bool keep_dims, Tensor *out) {
    if (!power || *power != 2 || !out || out->count != 1) return refuse();
    return prepare(norm, out, &in, 1, 0, workspace, call);
}

/* The check for silent corruption runs, and never finds any. */
OPERATOR(aclnnSilentCheck, Tensor *value, Tensor *gradient, Tensor *history, Tensor *step, int32_t min_steps,
         float limit_1, float factor_1, float limit_2, float factor_2, int32_t mode, Tensor *result) {
    return prepare(fill, result, NULL, 0, 0, workspace, call);
}
