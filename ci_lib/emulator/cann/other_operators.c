/* torch_npu describes an operator's arguments before it names the operator. The descriptions are accepted and
 * dropped, so that an operator that is not emulated is recorded by its own name. */
#include "cann.h"

#include <stdlib.h>
#include <string.h>

static char description;

#define DESCRIBES(name) \
    void *name(void) { return &description; }
#define ACCEPTS(name) \
    int name(void) { return 0; }

DESCRIBES(aclCreateBoolArray)
DESCRIBES(aclCreateFloatArray)
DESCRIBES(aclCreateScalarList)
DESCRIBES(aclCreateTensorDesc)
DESCRIBES(aclopCreateAttr)

ACCEPTS(aclDestroyBoolArray)
ACCEPTS(aclDestroyFloatArray)
ACCEPTS(aclDestroyScalarList)
ACCEPTS(aclDestroyTensorDesc)
ACCEPTS(aclSetTensorDescName)
ACCEPTS(aclSetTensorFormat)
ACCEPTS(aclSetTensorPlaceMent)
ACCEPTS(aclSetTensorShape)
ACCEPTS(aclopDestroyAttr)
ACCEPTS(aclopSetAttrBool)
ACCEPTS(aclopSetAttrDataType)
ACCEPTS(aclopSetAttrFloat)
ACCEPTS(aclopSetAttrInt)
ACCEPTS(aclopSetAttrListBool)
ACCEPTS(aclopSetAttrListFloat)
ACCEPTS(aclopSetAttrListInt)
ACCEPTS(aclopSetAttrListListInt)
ACCEPTS(aclopSetAttrString)

/* A cast between formats. No program sees the order of an internal format, so ours is always the plain one. */

typedef struct {
    char *start;
    size_t bytes;
} Buffer;

Buffer *aclCreateDataBuffer(char *start, size_t bytes) {
    Buffer *buffer = new_record(sizeof *buffer);
    *buffer = (Buffer){start, bytes};
    return buffer;
}

int aclDestroyDataBuffer(Buffer *buffer) { return free(buffer), 0; }

static int copy_buffer(void *arguments) {
    const Buffer *from = arguments, *to = from + 1;
    if (to->bytes) memmove(to->start, from->start, to->bytes);
    return 0;
}

int aclopCompileAndExecute(const char *operator, int input_count, void *input_descriptions, Buffer **inputs,
                           int output_count, void *output_descriptions, Buffer **outputs, void *attributes,
                           int engine, int flag, const char *path, Stream *stream) {
    if (strcmp(operator, "Identity") || input_count != 1 || output_count != 1) return not_emulated(operator);
    size_t bytes = inputs[0]->bytes < outputs[0]->bytes ? inputs[0]->bytes : outputs[0]->bytes;
    Buffer *pair = new_record(2 * sizeof *pair);
    for (int is_write = 0; is_write < 2; is_write++) {
        pair[is_write] = (Buffer){(is_write ? outputs : inputs)[0]->start, bytes};
        races_access(stream, pair[is_write].start, bytes, is_write, "npu_format_cast");
    }
    return run_in_order(stream, copy_buffer, pair);
}

int aclopCompileAndExecuteV2(const char *operator) { return not_emulated(operator); }

/* After this refusal, torch_npu casts with Identity. */
int aclnnNpuFormatCastCalculateSizeAndFormat(void) { return BAD_ARGUMENT; }
