/* Which chips a process sees, what they are, and which of them each thread uses. */
#include "cann.h"

#include <stdlib.h>
#include <string.h>

int drvGetDevNum(uint32_t *count);

/* npu_smi.py shows the same chips. The capacities are those that real chips leave to a process. */
static const Model MODELS[] = {
    {"A2", "Ascend910B3", 65452113920, 20, 40, .reduces_uneven_int64 = 0},
    {"A3", "Ascend910_9391", 65787658240, 24, 48, .reduces_uneven_int64 = 1},
};
static const int64_t L2_BYTES = 192 << 20;

static const Model *model = MODELS;
static int visible_chips[MAX_CHIPS], visible_count = -1;
static char is_open[MAX_CHIPS];
static __thread int current_device = -1;

__attribute__((constructor)) static void choose_model(void) {
    const char *generation = getenv("CI_LIB_EMULATE");
    for (size_t at = 0; generation && at < LENGTH(MODELS); at++)
        if (!strcmp(generation, MODELS[at].generation)) model = MODELS + at;
}

const Model *chip_model(void) { return model; }

/* Reading stops at a bad entry, and ids out of order hide all. */
static int read_mask(int chips[MAX_CHIPS]) {
    const char *mask = getenv("ASCEND_RT_VISIBLE_DEVICES");
    uint32_t installed, count = 0;
    drvGetDevNum(&installed);
    for (; !mask && count < installed; count++) chips[count] = count;
    while (mask && *mask >= '0' && *mask <= '9') {
        char *end;
        long chip = strtol(mask, &end, 10);
        if (chip >= installed) break;
        if (count && chip <= chips[count - 1]) return 0;
        chips[count++] = chip;
        mask = *end == ',' ? end + 1 : NULL;
    }
    return count;
}

/* The runtime reads the mask at its first call, and forked processes inherit the answer. */
static uint32_t visible(void) {
    if (visible_count < 0) visible_count = read_mask(visible_chips);
    return visible_count;
}

static int check_device(uint32_t device) {
    return device < visible() ? 0 : emulator_fail(BAD_DEVICE, "EL0002: there is no device %d", (int)device);
}

int current_chip(void) { return visible() ? visible_chips[current_device < 0 ? 0 : current_device] : 0; }

int aclrtGetDeviceCount(uint32_t *count) {
    *count = visible();
    return *count ? 0 : emulator_fail(NO_DEVICE, "EL0001: ASCEND_RT_VISIBLE_DEVICES leaves no chip");
}

int aclrtGetLogicDevIdByUserDevId(int32_t device, int32_t *chip) {
    int error = check_device(device);
    if (!error) *chip = visible_chips[device];
    return error;
}

/* Properties */

const char *aclrtGetSocName(void) {
    visible();
    return model->name;
}

int aclGetDeviceCapability(uint32_t device, uint32_t property, int64_t *value) {
    const int64_t values[] = {model->cube_cores, model->vector_cores, L2_BYTES};
    if (property >= LENGTH(values)) return not_emulated(__func__);
    *value = values[property];
    return check_device(device);
}

int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t *value) {
    enum { AI_CORES = 101, CUBE_CORES = 102, VECTOR_CORES = 201, MEMORY = 301, L2_CACHE = 302 };
    switch (attribute) {
    case AI_CORES:
    case CUBE_CORES: *value = model->cube_cores; break;
    case VECTOR_CORES: *value = model->vector_cores; break;
    case MEMORY: *value = model->memory_bytes; break;
    case L2_CACHE: *value = L2_BYTES; break;
    default: return not_emulated(__func__);
    }
    return check_device(device);
}

/* The functions that would lower a limit are not emulated. */
int aclrtGetDeviceResLimit(int32_t device, int is_of_vector_cores, uint32_t *cores) {
    *cores = is_of_vector_cores ? model->vector_cores : model->cube_cores;
    return check_device(device);
}

int aclrtGetStreamResLimit(Stream *stream, int is_of_vector_cores, uint32_t *cores) {
    return aclrtGetDeviceResLimit(0, is_of_vector_cores, cores);
}

int aclrtDeviceGetUuid(int32_t device, char uuid[16]) {
    int32_t chip, error = aclrtGetLogicDevIdByUserDevId(device, &chip);
    if (error) return error;
    strncpy(uuid, "emulated", 16);
    uuid[15] = chip;
    return 0;
}

int aclrtDeviceCanAccessPeer(int32_t *can_access, int32_t device, int32_t peer) {
    *can_access = device != peer;
    return check_device(device) ?: check_device(peer);
}

int aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) { return check_device(peer); }

/* The current device. A context is its device's number, plus one so that it is not null. */

int aclrtSetDevice(int32_t device) {
    int error = check_device(device);
    if (error) return error;
    is_open[device] = 1;
    current_device = device;
    return 0;
}

int aclrtResetDevice(int32_t device) {
    int error = check_device(device);
    if (!error) is_open[device] = 0;
    return error;
}

int aclrtGetDevice(int32_t *device) {
    if (current_device < 0) return NO_CONTEXT;
    *device = current_device;
    return 0;
}

int aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *is_active) {
    int error = check_device(device);
    if (!error) *is_active = is_open[device];
    return error;
}

int aclrtGetCurrentContext(intptr_t *context) {
    *context = current_device + 1;
    return *context ? 0 : NO_CONTEXT;
}

int aclrtSetCurrentContext(intptr_t context) {
    current_device = context - 1;
    return 0;
}
