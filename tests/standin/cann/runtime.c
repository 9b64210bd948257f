/* Chips, memory, streams and events. Device memory is host memory, and all work is done at once. */
#include "standin.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BAD_DEVICE = 107001, NO_CONTEXT = 107002, NO_MEMORY = 207001, NO_DEVICE = 207004, NO_START = 507033 };
enum { MAX_CHIPS = 64, MAX_PIDS = 1 << 22, VERSION_BYTES = 128 };

static char recent_error[256];
static __thread int current_device = -1;
static pid_t loader, opener[MAX_CHIPS];

int fail(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(recent_error, sizeof recent_error, format, arguments);
    va_end(arguments);
    return code;
}

static const char *text_setting(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

int setting(const char *variable, int otherwise) {
    const char *value = text_setting(variable, NULL);
    return value ? atoi(value) : otherwise;
}

__attribute__((constructor)) static void note_loader(void) { loader = getpid(); }

const char *aclGetRecentErrMsg(void) { return recent_error; }
const char *aclrtGetSocName(void) { return text_setting("STANDIN_NAME", "Ascend910B3"); }

int aclsysGetCANNVersion(int module, char *version) {
    snprintf(version, VERSION_BYTES, "%s", text_setting("STANDIN_CANN", "9.0.0"));
    return 0;
}

/* Chips */

int drvGetDevNum(uint32_t *count) {
    int chips = setting("STANDIN_CHIPS", 8);
    *count = chips < MAX_CHIPS ? chips : MAX_CHIPS;
    return 0;
}

/* Lists the logical ids within the mask. Reading stops at a bad entry, and ids out of order hide all. */
static uint32_t visible(int ids[MAX_CHIPS]) {
    const char *mask = getenv("ASCEND_RT_VISIBLE_DEVICES");
    uint32_t chips, count = 0;
    drvGetDevNum(&chips);
    for (; !mask && count < chips; count++) ids[count] = count;
    while (mask && *mask >= '0' && *mask <= '9') {
        char *end;
        long id = strtol(mask, &end, 10);
        if (id >= chips) break;
        if (count && id <= ids[count - 1]) return 0;
        ids[count++] = id;
        mask = *end == ',' ? end + 1 : NULL;
    }
    return count;
}

int aclrtGetDeviceCount(uint32_t *count) {
    int ids[MAX_CHIPS];
    *count = visible(ids);
    return *count ? 0 : fail(NO_DEVICE, "EL0001: the stand-in has no chip within the mask");
}

/* Appends to the log of openings, which chip_log.py reads.
 *
 * A process holds a chip until it ends, and may end with no chance to say so. So it locks one byte of the
 * log, in the chip's range, and the kernel tells the next one whether anybody is still there. */
static void log_opening(int chip) {
    static int log = -1;
    const char *path = text_setting("STANDIN_LOG", NULL);
    if (!path) return;
    if (log < 0) log = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    off_t range = (off_t)chip * MAX_PIDS;
    struct flock mine = {.l_type = F_RDLCK, .l_start = range + getpid(), .l_len = 1};
    struct flock others = {.l_type = F_WRLCK, .l_start = range, .l_len = MAX_PIDS};
    if (fcntl(log, F_SETLK, &mine) || fcntl(log, F_GETLK, &others)) {
        perror(path);
        abort();
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    dprintf(log, "%d %d %ld.%09ld %d %d\n", chip, getpid(), (long)now.tv_sec, now.tv_nsec,
            setting("HCCL_IF_BASE_PORT", 0), others.l_type == F_UNLCK ? 0 : others.l_pid);
}

int aclrtSetDevice(int32_t device) {
    int ids[MAX_CHIPS], seeded = setting("STANDIN_OPEN_ERROR", 0);
    if ((uint32_t)device >= visible(ids)) return fail(BAD_DEVICE, "EL0002: there is no device %d", device);
    if (seeded) return fail(seeded, "the stand-in was told to fail here");
    if (setting("STANDIN_NO_FORK", 0) && getpid() != loader)
        return fail(NO_START, "the stand-in was told to refuse forked processes");
    if (__atomic_exchange_n(&opener[ids[device]], getpid(), __ATOMIC_SEQ_CST) != getpid())
        log_opening(setting("STANDIN_FIRST_CHIP", 0) + ids[device]);
    current_device = device;
    return 0;
}

int aclrtGetDevice(int32_t *device) {
    if (current_device < 0) return NO_CONTEXT;
    *device = current_device;
    return 0;
}

/* A context is its device's number, plus one so that it is not null. */
int aclrtGetCurrentContext(intptr_t *context) {
    *context = current_device + 1;
    return *context ? 0 : NO_CONTEXT;
}

int aclrtSetCurrentContext(intptr_t context) {
    current_device = context - 1;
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
SUCCEEDS(aclFinalize)
SUCCEEDS(aclInit)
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
