/* The operators that torch_npu's own copies, casts and collectives are made of. All others are in Python.
 *
 * CANN runs an operator in two calls: one that takes the arguments and returns an executor, and one that puts it on
 * a stream. Here the executor is a record of the arguments. */
#include "cann.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DIMS = 25, TILE = 64 };

typedef struct {
    Type type; /* NO_TYPE for one that these operators cannot read */
    char *start;
    int64_t count, dims, sizes[MAX_DIMS], strides[MAX_DIMS];
} Tensor;

typedef struct {
    int64_t count;
    Tensor *tensors[];
} TensorList;

typedef struct {
    int64_t count, values[];
} IntArray;

typedef struct {
    Type type;
    _Alignas(16) char value[16];
} Scalar;

typedef struct {
    Work *work;
    const char *name;
    Tensor out;
    Scalar scalar;
    int64_t dim, count;
    Tensor in[];
} Call;

static Type type_of(uint32_t acl_type) {
    static const Type types[] = {
        [0] = F32, [1] = F16,  [2] = I8,   [3] = I32,   [4] = U8,   [6] = I16,   [7] = U16,  [8] = U32,
        [9] = I64, [10] = U64, [11] = F64, [12] = BOOL, [16] = C64, [17] = C128, [27] = BF16,
    };
    return acl_type < LENGTH(types) ? types[acl_type] : NO_TYPE;
}

/* Arguments */

Tensor *aclCreateTensor(const int64_t *sizes, uint64_t dims, int acl_type, const int64_t *strides, int64_t offset,
                        int format, const int64_t *storage_sizes, uint64_t storage_dims, char *storage) {
    Tensor *tensor = new_record(sizeof *tensor);
    if (dims > MAX_DIMS) return tensor;
    Type type = type_of(acl_type);
    *tensor = (Tensor){type, storage + offset * size_of(type), .count = 1, .dims = dims};
    for (uint64_t dim = 0; dim < dims; dim++) {
        tensor->count *= tensor->sizes[dim] = sizes[dim];
        tensor->strides[dim] = strides[dim];
    }
    return tensor;
}

TensorList *aclCreateTensorList(Tensor *const *tensors, uint64_t count) {
    TensorList *list = new_record(sizeof *list + count * sizeof *tensors);
    for (; list->count < count; list->count++) list->tensors[list->count] = tensors[list->count];
    return list;
}

int aclDestroyTensorList(TensorList *list) {
    while (list && list->count) free(list->tensors[--list->count]);
    return free(list), 0;
}

Scalar *aclCreateScalar(const void *value, int acl_type) {
    Scalar *scalar = new_record(sizeof *scalar);
    scalar->type = type_of(acl_type);
    memcpy(scalar->value, value, size_of(scalar->type));
    return scalar;
}

IntArray *aclCreateIntArray(const int64_t *values, uint64_t count) {
    IntArray *array = new_record(sizeof *array + count * sizeof *values);
    for (; array->count < count; array->count++) array->values[array->count] = values[array->count];
    return array;
}

#define FREES(name) \
    int name(void *record) { return free(record), 0; }

FREES(aclDestroyTensor)
FREES(aclDestroyScalar)
FREES(aclDestroyIntArray)

/* Walking through tensors */

/* Broadcasts `in` to the shape of `out`, and gives both the fewest dimensions, in the order of `out`'s memory. */
static void simplify(Tensor *out, Tensor *in) {
    const Tensor given_out = *out, given_in = *in;
    int64_t dims = 0;
    for (int64_t dim = 0; dim < given_out.dims; dim++) {
        if (given_out.sizes[dim] == 1) continue;
        int64_t in_dim = dim + given_in.dims - given_out.dims, at = dims++;
        for (; at && out->strides[at - 1] < given_out.strides[dim]; at--) {
            out->sizes[at] = out->sizes[at - 1];
            out->strides[at] = out->strides[at - 1];
            in->strides[at] = in->strides[at - 1];
        }
        out->sizes[at] = given_out.sizes[dim];
        out->strides[at] = given_out.strides[dim];
        in->strides[at] = in_dim >= 0 && given_in.sizes[in_dim] > 1 ? given_in.strides[in_dim] : 0;
    }
    out->dims = 0;
    for (int64_t dim = 0; dim < dims; dim++) {
        int64_t last = out->dims - 1, size = out->sizes[dim];
        if (last >= 0 && out->strides[last] == size * out->strides[dim] && in->strides[last] == size * in->strides[dim])
            size *= out->sizes[last];
        else
            last = out->dims++;
        out->sizes[last] = size;
        out->strides[last] = out->strides[dim];
        in->strides[last] = in->strides[dim];
    }
    if (!out->dims) out->dims = out->sizes[0] = out->strides[0] = in->strides[0] = 1;
    in->dims = out->dims;
    memcpy(in->sizes, out->sizes, sizeof in->sizes);
}

static char *address_of(const Tensor *tensor, int64_t element) {
    int64_t offset = 0;
    for (int64_t dim = tensor->dims - 1; element; element /= tensor->sizes[dim--])
        offset += element % tensor->sizes[dim] * tensor->strides[dim];
    return tensor->start + offset * size_of(tensor->type);
}

static void copy_into(Tensor out, Tensor in) {
    simplify(&out, &in);
    int64_t last = out.dims - 1, columns = out.sizes[last], out_step = out.strides[last], in_step = in.strides[last];
    /* A transposing copy takes a few columns at a time, so that the next row finds its elements in the cache. */
    int64_t width = in_step >= TILE ? TILE : columns;
    for (int64_t first = 0; out.count && first < columns; first += width)
        for (int64_t at = first; at < out.count; at += columns)
            convert(out.type, address_of(&out, at), out_step, in.type, address_of(&in, at), in_step,
                    columns - first < width ? columns - first : width);
}

static void show_access(Stream *stream, Tensor tensor, int is_write, const char *name) {
    races_access_tensor(stream, tensor.start, size_of(tensor.type), tensor.dims, tensor.sizes, tensor.strides,
                        is_write, name);
}

/* Kernels */

static int copy(void *arguments) {
    const Call *call = arguments;
    copy_into(call->out, *call->in);
    return 0;
}

static int fill(void *arguments) {
    Call *call = arguments;
    Scalar cast = {call->out.type};
    convert(cast.type, cast.value, 1, call->scalar.type, call->scalar.value, 1, 1);
    copy_into(call->out, (Tensor){cast.type, cast.value, .count = 1});
    return 0;
}

static int pad_end(void *arguments) {
    const Call *call = arguments;
    Tensor start = call->out;
    start.count = call->in->count;
    memcpy(start.sizes, call->in->sizes, sizeof start.sizes);
    fill(arguments);
    copy_into(start, *call->in);
    return 0;
}

static int concatenate(void *arguments) {
    const Call *call = arguments;
    Tensor slice = call->out;
    for (const Tensor *in = call->in; in < call->in + call->count; in++) {
        if (!in->count) continue;
        slice.count = in->count;
        slice.sizes[call->dim] = in->sizes[call->dim];
        copy_into(slice, *in);
        slice.start += in->sizes[call->dim] * slice.strides[call->dim] * size_of(slice.type);
    }
    return 0;
}

static int join_parts(void *arguments) {
    const Call *call = arguments;
    Tensor part = call->out;
    part.type = call->in->type;
    for (int64_t dim = 0; dim < part.dims; dim++) part.strides[dim] *= 2;
    copy_into(part, call->in[0]);
    part.start += size_of(part.type);
    copy_into(part, call->in[1]);
    return 0;
}

static int divide(void *arguments) {
    const Call *call = arguments;
    Tensor out = call->out, twin = out;
    double divisor, block[512];
    convert(F64, &divisor, 1, call->scalar.type, call->scalar.value, 1, 1);
    simplify(&out, &twin);
    int64_t row = out.sizes[out.dims - 1], step = out.strides[out.dims - 1];
    for (int64_t done = 0, count; done < out.count; done += count) {
        count = row - done % row < LENGTH(block) ? row - done % row : LENGTH(block);
        convert(F64, block, 1, out.type, address_of(&out, done), step, count);
        for (int64_t n = 0; n < count; n++) block[n] /= divisor;
        convert(out.type, address_of(&out, done), step, F64, block, 1, count);
    }
    return 0;
}

/* Operators */

static const Scalar ZERO = {I8}, ONE = {I8, {1}};

static int prepare(Work *work, const char *name, const Tensor *out, Tensor *const *in, int64_t count,
                   const Scalar *scalar, uint64_t *workspace, Call **call) {
    int is_known = out && out->type && scalar && scalar->type;
    for (int64_t n = 0; n < count; n++) is_known &= in[n] && in[n]->type;
    if (!is_known) return not_emulated("a copy, cast or fill of this dtype");
    *workspace = 0;
    *call = new_record(sizeof **call + count * sizeof(Tensor));
    **call = (Call){work, name, *out, *scalar, .count = count};
    for (int64_t n = 0; n < count; n++) (*call)->in[n] = *in[n];
    return 0;
}

static int launch(Call *call, Stream *stream) {
    for (int64_t n = 0; n < call->count; n++) show_access(stream, call->in[n], 0, call->name);
    show_access(stream, call->out, 1, call->name);
    return run_in_order(stream, call->work, call);
}

static int prepare_copy(const Tensor *out, Tensor *in, uint64_t *workspace, Call **call) {
    for (int64_t back = 1; out && in && back <= in->dims; back++) {
        int64_t size = in->sizes[in->dims - back];
        if (size != 1 && (back > out->dims || size != out->sizes[out->dims - back]))
            return emulator_fail(BAD_ARGUMENT, "EZ1001: the source of a copy cannot be broadcast to its target");
    }
    return prepare(copy, "copy", out, &in, 1, &ZERO, workspace, call);
}

#define OPERATOR(name, ...)                                                                                 \
    int name(void *workspace, uint64_t bytes, Call *call, Stream *stream) { return launch(call, stream); } \
    int name##GetWorkspaceSize(__VA_ARGS__, uint64_t *workspace, Call **call)

OPERATOR(aclnnInplaceCopy, Tensor *out, Tensor *in) { return prepare_copy(out, in, workspace, call); }
OPERATOR(aclnnCast, Tensor *in, int acl_type, Tensor *out) { return prepare_copy(out, in, workspace, call); }
OPERATOR(aclnnInplaceZero, Tensor *out) { return prepare(fill, "fill", out, NULL, 0, &ZERO, workspace, call); }
OPERATOR(aclnnInplaceOne, Tensor *out) { return prepare(fill, "fill", out, NULL, 0, &ONE, workspace, call); }

OPERATOR(aclnnInplaceFillScalar, Tensor *out, Scalar *value) {
    return prepare(fill, "fill", out, NULL, 0, value, workspace, call);
}

/* A copy of a conjugated tensor ends with this. */
OPERATOR(aclnnComplex, Tensor *real, Tensor *imaginary, Tensor *out) {
    if (!real || !out || size_of(out->type) != 2 * size_of(real->type)) return not_emulated("aclnnComplex");
    return prepare(join_parts, "copy", out, (Tensor *[]){real, imaginary}, 2, &ZERO, workspace, call);
}

/* HCCL has no average, so torch_npu sums and then divides. */
OPERATOR(aclnnInplaceDivs, Tensor *out, Scalar *divisor) {
    if (!out || out->type < F16 || out->type > F64) return not_emulated("aclnnInplaceDivs");
    return prepare(divide, "div_", out, NULL, 0, divisor, workspace, call);
}

OPERATOR(aclnnCat, TensorList *in, int64_t dim, Tensor *out) {
    int error = prepare(concatenate, "cat", out, in->tensors, in->count, &ZERO, workspace, call);
    if (!error) (*call)->dim = dim < 0 ? dim + out->dims : dim;
    return error;
}

/* All-gather rounds its input up to a whole number of blocks. */
OPERATOR(aclnnConstantPadNd, Tensor *in, IntArray *pad, Scalar *value, Tensor *out) {
    for (int64_t n = 0; n + 1 < pad->count; n += 2)
        if (pad->values[n] || pad->values[n + 1] < 0) return not_emulated("aclnnConstantPadNd");
    return prepare(pad_end, "pad", out, &in, 1, value, workspace, call);
}
