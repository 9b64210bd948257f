/* Memory, streams and events. Device memory is host memory, and all work is done at once. */
#include "standin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_MEMORY = 207001, VERSION_BYTES = 128 };

const char *text_setting(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

int setting(const char *variable, int otherwise) {
    const char *value = text_setting(variable, NULL);
    return value ? atoi(value) : otherwise;
}

int aclsysGetCANNVersion(int module, char *version) {
    snprintf(version, VERSION_BYTES, "%s", text_setting("STANDIN_CANN", "9.0.0"));
    return 0;
}

/* Options */

size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }

int aclGetCompileopt(int option, char *value, size_t size) {
    snprintf(value, size, "disable");
    return 0;
}

int aclrtGetSysParamOpt(int option, int64_t *value) {
    *value = 0;
    return 0;
}

/* Memory */

int aclrtMallocHost(void **memory, size_t size) {
    return posix_memalign(memory, 512, size) ? fail(NO_MEMORY, "EL0004: no room for %zu bytes", size) : 0;
}

int aclrtMalloc(void **memory, size_t size, int policy) { return aclrtMallocHost(memory, size); }
int aclrtMallocAlign32(void **memory, size_t size, int policy) { return aclrtMallocHost(memory, size); }

int aclrtFree(void *memory) {
    free(memory);
    return 0;
}

int aclrtFreeHost(void *memory) { return aclrtFree(memory); }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int direction) {
    memmove(to, from, size);
    return 0;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int direction, void *stream) {
    return aclrtMemcpy(to, room, from, size, direction);
}

/* Streams and events */

static int new_handle(intptr_t *handle) {
    static intptr_t last;
    *handle = __atomic_add_fetch(&last, 16, __ATOMIC_SEQ_CST);
    return 0;
}

int aclrtCreateStream(intptr_t *stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(intptr_t *stream, uint32_t rank, uint32_t flag) { return new_handle(stream); }
int aclrtCreateEventWithFlag(intptr_t *event, uint32_t flag) { return new_handle(event); }
int aclrtCreateEventExWithFlag(intptr_t *event, uint32_t flag) { return new_handle(event); }

int aclrtQueryEventStatus(void *event, int *is_complete) {
    *is_complete = 1;
    return 0;
}

/* Only functions with no output belong here: success with an output unwritten corrupts the caller. */
#define SUCCEEDS(name) \
    int name(void) { return 0; }

SUCCEEDS(aclAppLog)
SUCCEEDS(aclSetCompileopt)
SUCCEEDS(aclrtCtxSetSysParamOpt)
SUCCEEDS(aclrtDestroyEvent)
SUCCEEDS(aclrtDestroyStream)
SUCCEEDS(aclrtDestroyStreamForce)
SUCCEEDS(aclrtRecordEvent)
SUCCEEDS(aclrtResetDevice)
SUCCEEDS(aclrtResetEvent)
SUCCEEDS(aclrtSetDeviceSatMode)
SUCCEEDS(aclrtSetOpExecuteTimeOut)
SUCCEEDS(aclrtSetOpWaitTimeout)
SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtSetSysParamOpt)
SUCCEEDS(aclrtStreamWaitEvent)
SUCCEEDS(aclrtSynchronizeDevice)
SUCCEEDS(aclrtSynchronizeEvent)
SUCCEEDS(aclrtSynchronizeStream)
SUCCEEDS(aclrtSynchronizeStreamWithTimeout)
SUCCEEDS(HcclSetConfig)
