/* The device log. As in CANN, its folder and its file's name are fixed when the library loads. */
#include "faults.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char path[PATH_MAX], unwritten[1 << 14];
static int is_buffered;

__attribute__((constructor)) static void choose_file(void) {
    const char *folder = text_setting("ASCEND_PROCESS_LOG_PATH", NULL);
    if (folder) snprintf(path, sizeof path, "%s/debug/plog/plog-%d_20260101000000000.log", folder, getpid());
    is_buffered = !setting("ASCEND_LOG_SYNC_SAVE", 0);
}

void flush_device_log(void) {
    if (!*path || !*unwritten) return;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0777);
    }
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(file, "%s", unwritten);
    close(file);
    *unwritten = 0;
}

void log_error(const char *text) {
    size_t used = strlen(unwritten);
    snprintf(unwritten + used, sizeof unwritten - used,
             "[ERROR] RUNTIME(%d,python):2026-01-01-00:00:00.000.000 [standin.c:1] %s\n", getpid(), text);
    if (!is_buffered) flush_device_log();
}

int emulator_fail(int code, const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_error(text);
    return EMULATED(emulator_fail)(code, "%s", text);
}
