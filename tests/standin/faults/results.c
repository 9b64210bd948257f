/* Results that the emulator would never give. */
#include "faults.h"

#include <math.h>

/* A wrong sum: one element of float32 on one rank, and large enough to survive rounding */

static int first_rank = -1;

int HcclCommInitRootInfoConfig(uint32_t size, const void *root, uint32_t rank, const void *config, void **comm) {
    if (first_rank < 0) first_rank = rank;
    return EMULATED(HcclCommInitRootInfoConfig)(size, root, rank, config, comm);
}

int aclrtLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument);

static void spoil(void *element) { *(float *)element += fabsf(*(float *)element) + 1; }

int HcclAllReduce(void *in, float *out, uint64_t count, int type, int reduction, void *comm, Stream *stream) {
    enum { FLOAT32 = 4 };
    int error = EMULATED(HcclAllReduce)(in, out, count, type, reduction, comm, stream);
    int is_wrong = count && type == FLOAT32 && reduction == SUM && setting("STANDIN_WRONG_SUM", -1) == first_rank;
    return error || !is_wrong ? error : aclrtLaunchHostFunc(stream, spoil, out + count - 1);
}

/* A check for silent corruption that runs, and never finds any. Its two operators give zero. */

int aclnnInplaceZeroGetWorkspaceSize(void *out, uint64_t *workspace, void **call);
int aclnnInplaceZero(void *workspace, uint64_t bytes, void *call, Stream *stream);

#define GIVES_ZERO(name, ...)                                                         \
    int name##GetWorkspaceSize(__VA_ARGS__, void *out, uint64_t *bytes, void **call) { \
        return aclnnInplaceZeroGetWorkspaceSize(out, bytes, call);                    \
    }                                                                                 \
    int name(void *workspace, uint64_t bytes, void *call, Stream *stream) {           \
        return aclnnInplaceZero(workspace, bytes, call, stream);                      \
    }

GIVES_ZERO(aclnnNorm, void *in, void *power, void *dims, _Bool keeps_dims)
GIVES_ZERO(aclnnSilentCheck, void *value, void *gradient, void *history, void *step, int32_t min_steps, float limit_1,
           float factor_1, float limit_2, float factor_2, int32_t mode)
