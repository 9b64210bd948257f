/* Device memory and pinned memory, and copies. Both kinds are host memory, which costs nothing until it is used. */
#include "cann.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HOST = -1 };
enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST };

typedef struct {
    char *start;
    size_t bytes;
    int chip; /* or HOST */
} Block;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *blocks; /* a search tree */
static size_t used_bytes[MAX_CHIPS];

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(lock, unlock, unlock); }

/* Blocks that overlap are equal, so any address finds its block. */
static int compare(const void *left, const void *right) {
    const Block *one = left, *other = right;
    return (one->start >= other->start + other->bytes) - (other->start >= one->start + one->bytes);
}

static void remember(void *start, size_t bytes, int chip) {
    Block *block = new_record(sizeof *block);
    *block = (Block){start, bytes, chip};
    lock();
    tsearch(block, &blocks, compare);
    unlock();
}

/* Returns a block of no bytes if the address is in none. */
static Block find(const void *address, int is_to_be_forgotten) {
    lock();
    Block **node = tfind(&(Block){(char *)address, 1}, &blocks, compare);
    Block *block = node ? *node : NULL, found = block ? *block : (Block){0};
    if (block && is_to_be_forgotten) {
        tdelete(block, &blocks, compare);
        free(block);
    }
    unlock();
    return found;
}

/* Allocation */

static int take_from(int chip, size_t bytes) {
    lock();
    size_t room = chip_model()->memory_bytes - used_bytes[chip];
    if (bytes <= room) used_bytes[chip] += bytes;
    unlock();
    return bytes <= room ? 0 : emulator_fail(NO_MEMORY, "EL0004: %zu bytes wanted, %zu free", bytes, room);
}

static void give_back(int chip, size_t bytes) {
    lock();
    used_bytes[chip] -= bytes;
    unlock();
}

static int map(void **memory, size_t bytes, int protection) {
    if (!bytes) return emulator_fail(BAD_ARGUMENT, "EE1001: an allocation must not be empty");
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return not_emulated("more memory than this machine allows");
    *memory = start;
    return 0;
}

int aclrtMalloc(void **memory, size_t bytes, int policy) {
    int chip = current_chip(), error = take_from(chip, bytes);
    if (error) return error;
    if ((error = map(memory, bytes, PROT_READ | PROT_WRITE)))
        give_back(chip, bytes);
    else
        remember(*memory, bytes, chip);
    return error;
}

int aclrtMallocAlign32(void **memory, size_t bytes, int policy) { return aclrtMalloc(memory, bytes, policy); }

int aclrtMallocHost(void **memory, size_t bytes) {
    int error = map(memory, bytes, PROT_READ | PROT_WRITE);
    if (error) return error;
    remember(*memory, bytes, HOST);
    races_pin(*memory, bytes);
    return 0;
}

int aclrtFree(void *memory) {
    Block block = find(memory, 1);
    if (!block.bytes) return emulator_fail(BAD_ARGUMENT, "EE1001: %p has not been allocated", memory);
    races_free(block.start, block.bytes);
    if (block.chip != HOST) give_back(block.chip, block.bytes);
    /* A queued task of a wrong program may still use these addresses. That must not crash the process. */
    if (is_anything_queued())
        madvise(block.start, block.bytes, MADV_DONTNEED);
    else
        munmap(block.start, block.bytes);
    return 0;
}

int aclrtFreeHost(void *memory) { return aclrtFree(memory); }

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = chip_model()->memory_bytes;
    *free_bytes = *total_bytes - used_bytes[current_chip()];
    return 0;
}

/* Expandable segments. A handle stands only for an amount of memory; its pages come when it is mapped. */

int aclrtMallocPhysical(Block **handle, size_t bytes, const void *properties, uint64_t flags) {
    int chip = current_chip(), error = take_from(chip, bytes);
    if (error) return error;
    *handle = new_record(sizeof **handle);
    **handle = (Block){NULL, bytes, chip};
    return 0;
}

int aclrtFreePhysical(Block *handle) {
    give_back(handle->chip, handle->bytes);
    free(handle);
    return 0;
}

/* The page ahead of the addresses holds their number. */
enum { HEADER_BYTES = 1 << 16 };

int aclrtReserveMemAddress(char **start, size_t bytes, size_t alignment, void *wanted, uint64_t flags) {
    void *header;
    int error = map(&header, HEADER_BYTES + bytes, PROT_NONE);
    if (error) return error;
    mprotect(header, HEADER_BYTES, PROT_READ | PROT_WRITE);
    *(size_t *)header = bytes;
    *start = (char *)header + HEADER_BYTES;
    return 0;
}

int aclrtReleaseMemAddress(char *start) {
    void *header = start - HEADER_BYTES;
    if (!is_anything_queued()) munmap(header, HEADER_BYTES + *(size_t *)header);
    return 0;
}

int aclrtMapMem(void *start, size_t bytes, size_t offset, Block *handle, uint64_t flags) {
    if (mprotect(start, bytes, PROT_READ | PROT_WRITE)) return not_emulated("more memory than this machine allows");
    remember(start, bytes, handle->chip);
    return 0;
}

int aclrtUnmapMem(void *start) {
    Block block = find(start, 1);
    if (!block.bytes) return emulator_fail(BAD_ARGUMENT, "EE1001: %p has not been mapped", start);
    races_free(block.start, block.bytes);
    madvise(block.start, block.bytes, MADV_DONTNEED);
    return 0;
}

/* Copies */

typedef struct {
    void *to;
    const void *from; /* NULL to fill with `byte` */
    size_t bytes;
    int byte;
} Copy;

static int do_copy(void *arguments) {
    const Copy *copy = arguments;
    if (copy->from)
        races_move(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, copy->byte, copy->bytes);
    return 0;
}

static int issue(Copy copy, size_t room, Stream *stream) {
    if (copy.bytes > room)
        return emulator_fail(BAD_ARGUMENT, "EE1001: %zu bytes do not fit into %zu", copy.bytes, room);
    if (!copy.bytes) return 0;
    if (copy.from) races_access(stream, copy.from, copy.bytes, 0, "copy");
    races_access(stream, copy.to, copy.bytes, 1, copy.from ? "copy" : "fill");
    if (!stream) return do_copy(&copy);
    return run_in_order(stream, do_copy, memcpy(new_record(sizeof copy), &copy, sizeof copy));
}

int aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes, int direction) {
    return issue((Copy){to, from, bytes}, room, NULL);
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t bytes, int direction, Stream *stream) {
    /* CANN can queue a copy only if the host's side of it is pinned. Otherwise it waits. */
    if (bytes && direction <= DEVICE_TO_HOST && !find(direction == HOST_TO_DEVICE ? from : to, 0).bytes) {
        int error = emulator_wait(stream);
        if (error) return error;
        races_host_waited_stream(stream);
        stream = NULL;
    }
    return issue((Copy){to, from, bytes}, room, stream);
}

int aclrtMemcpyAsyncWithCondition(void *to, size_t room, const void *from, size_t bytes, int direction,
                                  Stream *stream) {
    return aclrtMemcpyAsync(to, room, from, bytes, direction, stream);
}

int aclrtMemset(void *to, size_t room, int byte, size_t bytes) {
    return issue((Copy){to, NULL, bytes, byte}, room, NULL);
}

int aclrtMemsetAsync(void *to, size_t room, int byte, size_t bytes, Stream *stream) {
    return issue((Copy){to, NULL, bytes, byte}, room, stream);
}
