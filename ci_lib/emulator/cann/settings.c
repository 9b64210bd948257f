/* The runtime's start and end, its versions and its options. The build defines the versions and CHIP_COUNT. */
#include "cann.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int aclInit(const char *configuration) {
    gang_folder();
    /* Operators run on the thread that calls them, so torch_npu must not put its other work on a queue of its own.
     * It reads this variable only now, and the program may have changed it. */
    setenv("TASK_QUEUE_ENABLE", "0", 1);
    return 0;
}

int drvGetDevNum(uint32_t *count) {
    *count = CHIP_COUNT;
    return 0;
}

/* Versions */

int aclsysGetCANNVersion(int package, char *version) {
    enum { DRIVER = 7 };
    strcpy(version, package == DRIVER ? DRIVER_VERSION : CANN_VERSION);
    return 0;
}

int aclsysGetVersionStr(const char *package, char *version) {
    strcpy(version, strcmp(package, "driver") ? CANN_VERSION : DRIVER_VERSION);
    return 0;
}

/* Both models have all that CANN can be asked about: infinities, bfloat16, and operators that need no compiling. */
int aclGetCannAttribute(int attribute, int32_t *value) {
    enum { INF_NAN, BFLOAT16, JIT_COMPILE };
    *value = attribute != JIT_COMPILE;
    return 0;
}

/* Options. They tune kernels that are not here, so they are only kept. */

static char compile_options[64][128];
static int64_t system_options[16];

int aclSetCompileopt(uint32_t option, const char *value) {
    enum { JIT_COMPILE = 10 };
    if (option >= LENGTH(compile_options)) return not_emulated(__func__);
    if (option == JIT_COMPILE && !strcmp(value, "enable")) return not_emulated("jit_compile=True");
    snprintf(compile_options[option], sizeof *compile_options, "%s", value);
    return 0;
}

static const char *compile_option(uint32_t option) {
    return option < LENGTH(compile_options) && *compile_options[option] ? compile_options[option] : "disable";
}

size_t aclGetCompileoptSize(uint32_t option) { return strlen(compile_option(option)) + 1; }

int aclGetCompileopt(uint32_t option, char *value, size_t size) {
    snprintf(value, size, "%s", compile_option(option));
    return 0;
}

int aclrtSetSysParamOpt(uint32_t option, int64_t value) {
    if (option >= LENGTH(system_options)) return not_emulated(__func__);
    system_options[option] = value;
    return 0;
}

int aclrtCtxSetSysParamOpt(uint32_t option, int64_t value) { return aclrtSetSysParamOpt(option, value); }

int aclrtGetSysParamOpt(uint32_t option, int64_t *value) {
    if (option >= LENGTH(system_options)) return not_emulated(__func__);
    *value = system_options[option];
    return 0;
}

int aclrtSetOpExecuteTimeOutV2(uint64_t microseconds, uint64_t *granted) {
    *granted = microseconds;
    return 0;
}

int aclrtSetDeviceSatMode(int mode) {
    enum { SATURATE, INF_NAN };
    return mode == INF_NAN ? 0 : not_emulated("saturation in place of infinities");
}

/* No stream is ever being captured, since the function that would begin that is not emulated. */
int aclmdlRICaptureGetInfo(void *stream, int *status, void **graph) {
    *status = 0;
    return 0;
}

/* torch_npu asks at each collective whether a profiler is listening. */
int msptiActivityIsEnabled(int kind) { return 0; }

/* Only a function that has no output, and no effect on any result, belongs here. */
#define SUCCEEDS(name) \
    int name(void) { return 0; }

SUCCEEDS(aclAppLog)
SUCCEEDS(aclFinalize)
SUCCEEDS(aclmdlRICaptureThreadExchangeMode)
SUCCEEDS(aclprofMarkEx)
SUCCEEDS(aclrtCmoAsync)
SUCCEEDS(aclrtGetLastError)
SUCCEEDS(aclrtPeekAtLastError)
SUCCEEDS(aclrtSetOpExecuteTimeOut)
SUCCEEDS(aclrtSetOpWaitTimeout)
SUCCEEDS(aclrtSetStreamAttribute)
SUCCEEDS(aclrtSetStreamFailureMode)
SUCCEEDS(aclshmem_finalize)
SUCCEEDS(HcclSetConfig)
SUCCEEDS(MsprofRegisterCallback)
