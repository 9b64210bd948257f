/* Errors, and the gaps of the emulator. */
#include "cann.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static __thread char recent_error[512];

int emulator_fail(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(recent_error, sizeof recent_error, format, arguments);
    va_end(arguments);
    return code;
}

const char *aclGetRecentErrMsg(void) { return recent_error; }

/* A fork may join another gang, and a test may clear the environment. So the last value seen is kept. */
const char *gang_folder(void) {
    static char folder[PATH_MAX];
    const char *named = getenv("CI_LIB_GANG");
    if (named) snprintf(folder, sizeof folder, "%s", named);
    return folder;
}

/* ci_lib.emulator.gaps reads these lines. */
static void record_gap(const char *gang, const char *name) {
    char path[PATH_MAX + 8], line[512];
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int length = snprintf(line, sizeof line, "%ld.%09ld %.400s\n", (long)now.tv_sec, now.tv_nsec, name);
    snprintf(path, sizeof path, "%s/gaps", gang);
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (write(file, line, length) != length) {
        snprintf(path, sizeof path, "%s/intact", gang);
        unlink(path);
    }
    if (file >= 0) close(file);
}

int not_emulated(const char *name) {
    const char *gang = gang_folder();
    if (*gang) record_gap(gang, name);
    return emulator_fail(NOT_EMULATED, "not emulated: %s", name);
}

void throw_not_emulated(const char *name) {
    not_emulated(name);
    /* The caller is C++, so that library is loaded. This is its std::__throw_runtime_error. */
    void (*throw)(const char *) = dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), "_ZSt21__throw_runtime_errorPKc");
    if (throw) throw(recent_error);
    abort();
}

void *new_record(size_t bytes) {
    void *record = calloc(1, bytes);
    if (!record) {
        perror("the emulated CANN");
        abort();
    }
    return record;
}
