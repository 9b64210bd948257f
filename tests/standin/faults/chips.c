/* Other chips and other versions of CANN, and the habits and faults of a real host that opens a chip. */
#include "faults.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { NO_START = 507033, DRIVER_FAULT = 507899, MAX_PIDS = 1 << 22 };

int aclrtGetLogicDevIdByUserDevId(int32_t device, int32_t *chip);

static pid_t loader, opener[MAX_CHIPS];

static void *watch_for_crashes(void *unused) {
    for (;;) pause();
    return NULL;
}

static void start_watcher(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, watch_for_crashes, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

__attribute__((constructor)) static void note_loader(void) {
    loader = getpid();
    if (strcmp(text_setting("ASCEND_COREDUMP_SIGNAL", ""), "none")) pthread_atfork(NULL, NULL, start_watcher);
}

int drvGetDevNum(uint32_t *count) {
    int chips = setting("STANDIN_CHIPS", 8);
    *count = chips < MAX_CHIPS ? chips : MAX_CHIPS;
    return 0;
}

const char *aclrtGetSocName(void) { return text_setting("STANDIN_NAME", EMULATED(aclrtGetSocName)()); }

int aclsysGetCANNVersion(int package, char *version) {
    enum { DRIVER = 7 };
    int error = EMULATED(aclsysGetCANNVersion)(package, version);
    if (package != DRIVER) strcpy(version, text_setting("STANDIN_CANN", "9.0.0"));
    return error;
}

int aclsysGetVersionStr(const char *package, char *version) { return aclsysGetCANNVersion(0, version); }

/* A process holds a chip until it ends, and may end with no chance to say so. So it locks one byte of the log
 * of openings, in the chip's range, and the kernel tells the next one whether anybody is still there. It also
 * leaves a mark, LOG.CHIP.PID, until it finalises. The mark of a process that has gone is an abandoned chip:
 * it gains a line for each refusal, and npu-smi adds one each time that it shows the chip's memory. */

static pid_t holder(int log, int chip, pid_t pid) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)chip * MAX_PIDS + pid, .l_len = pid ? 1 : MAX_PIDS};
    fcntl(log, F_GETLK, &lock);
    return lock.l_type == F_UNLCK ? 0 : lock.l_pid;
}

static int count_lines(FILE *file, const char *wanted) {
    char line[16];
    int count = 0;
    rewind(file);
    while (fgets(line, sizeof line, file)) count += !strcmp(line, wanted);
    return count;
}

static int is_refused(const char *path, int log, int chip, int *has_memory) {
    char pattern[PATH_MAX];
    glob_t marks = {0};
    int refuses = 0;
    snprintf(pattern, sizeof pattern, "%s.%d.*", path, chip);
    glob(pattern, 0, NULL, &marks);
    for (size_t at = 0; at < marks.gl_pathc && !refuses; at++) {
        if (holder(log, chip, atoi(strrchr(marks.gl_pathv[at], '.') + 1))) continue;
        FILE *mark = fopen(marks.gl_pathv[at], "r+e");
        if (!mark) continue;
        *has_memory |= count_lines(mark, "shown\n") < setting("STANDIN_LATE_FREES", 0);
        refuses = count_lines(mark, "refused\n") < setting("STANDIN_REFUSALS", 0);
        if (refuses) fputs("refused\n", mark);
        fclose(mark);
    }
    globfree(&marks);
    return refuses;
}

static const char *own_mark(const char *path, int chip) {
    static char name[PATH_MAX];
    snprintf(name, sizeof name, "%s.%d.%d", path, chip, getpid());
    return name;
}

/* Appends to the log of openings, which chip_log.py reads. */
static int open_chip(int chip) {
    static int log = -1;
    const char *path = text_setting("STANDIN_LOG", NULL);
    if (!path) return 0;
    if (log < 0) log = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    int has_memory = 0, refused = is_refused(path, log, chip, &has_memory);
    struct flock mine = {.l_type = F_RDLCK, .l_start = (off_t)chip * MAX_PIDS + getpid(), .l_len = 1};
    if (!refused && (fcntl(log, F_SETLK, &mine) || close(creat(own_mark(path, chip), 0666)))) {
        perror(path);
        abort();
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    dprintf(log, "%d %d %ld.%09ld %d %d %d %d\n", chip, getpid(), (long)now.tv_sec, now.tv_nsec,
            setting("HCCL_IF_BASE_PORT", 0), holder(log, chip, 0), refused, has_memory);
    return refused;
}

int aclInit(const char *configuration) {
    if (getpwuid(getuid())) return EMULATED(aclInit)(configuration);
    return emulator_fail(DRIVER_FAULT, "the stand-in finds no passwd entry for uid %d", getuid());
}

int aclFinalize(void) {
    const char *path = text_setting("STANDIN_LOG", NULL);
    for (int id = 0; path && id < MAX_CHIPS; id++)
        if (opener[id] == getpid()) unlink(own_mark(path, setting("STANDIN_FIRST_CHIP", 0) + id));
    flush_device_log();
    return EMULATED(aclFinalize)();
}

int aclrtSetDevice(int32_t device) {
    int id, error = aclrtGetLogicDevIdByUserDevId(device, &id), seeded = setting("STANDIN_OPEN_ERROR", 0);
    if (error) return error;
    if (seeded) return emulator_fail(seeded, "the stand-in was told to fail here");
    if (setting("STANDIN_NO_FORK", 0) && getpid() != loader)
        return emulator_fail(DRIVER_FAULT, "the stand-in was told to refuse forked processes");
    if (__atomic_exchange_n(&opener[id], getpid(), __ATOMIC_SEQ_CST) != getpid() &&
        open_chip(setting("STANDIN_FIRST_CHIP", 0) + id)) {
        opener[id] = 0;
        return emulator_fail(NO_START, "EJ0001: the last process on chip %d did not finalise it", id);
    }
    return EMULATED(aclrtSetDevice)(device);
}
