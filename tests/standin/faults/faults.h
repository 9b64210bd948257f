/* This library is loaded ahead of the emulator's, and takes over some of its functions. */
#pragma once
#include "cann.h"

#include <dlfcn.h>
#include <stdlib.h>

/* The emulator's own function of that name */
#define EMULATED(name) ((__typeof__(name) *)dlsym(dlopen("libemulated_cann.so", RTLD_LAZY), #name))

void flush_device_log(void);

static inline const char *text_setting(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

static inline int setting(const char *variable, int otherwise) {
    const char *value = text_setting(variable, NULL);
    return value ? atoi(value) : otherwise;
}
