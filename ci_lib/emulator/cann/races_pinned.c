/* Sees the host's uses of pinned memory while a copy is pending, whichever library or thread makes them.
 *
 * The pages of such a copy are protected until the host has waited for it, so that a use faults. A page may also hold
 * bytes that are free to use. Then it is opened for one instruction, and protected again. Where the processor cannot
 * step, and after many steps, it stays open until the next copy or wait. */
#define _GNU_SOURCE
#include "races_pinned.h"

#include "races.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef __x86_64__
enum { MOST_STEPS = 512, TRAP_FLAG = 0x100, WRITE_FAULT = 2 };
#else
enum { MOST_STEPS = 0 };
#endif
enum { OPEN = PROT_READ | PROT_WRITE };

typedef struct {
    uintptr_t start, end;
    int is_write, slot; /* these and `time` are the copy's, if this is a guard */
    uint64_t time;
} Range;

typedef struct {
    Range *items;
    size_t count, room;
} Ranges;

#define EACH(range, ranges) for (Range *range = (ranges).items; range != end_of(ranges); range++)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Ranges blocks, guards;
static Ranges opened; /* their pages may be more open than the guards want */
static Touched *report;
static struct sigaction earlier_handlers[NSIG];
static int steps; /* since the last copy or wait */
static __thread int is_stepping;

static Range *end_of(Ranges ranges) { return ranges.count ? ranges.items + ranges.count : ranges.items; }

static void append(Ranges *ranges, Range range) {
    if (ranges->count == ranges->room) {
        ranges->room = 2 * ranges->room + 16;
        if (!(ranges->items = realloc(ranges->items, ranges->room * sizeof range))) abort();
    }
    ranges->items[ranges->count++] = range;
}

static int overlap(Range one, Range other) { return one.start < other.end && other.start < one.end; }

static Range bytes_at(uintptr_t start, size_t bytes) { return (Range){start, start + bytes}; }

static int any_overlaps(Ranges ranges, Range wanted) {
    EACH(range, ranges) if (overlap(*range, wanted)) return 1;
    return 0;
}

/* Pages */

static Range pages_of(Range range) {
    uintptr_t mask = getpagesize() - 1;
    return (Range){range.start & ~mask, (range.end + mask) & ~mask};
}

static void set_access(Range range, int access) {
    Range pages = pages_of(range);
    mprotect((void *)pages.start, pages.end - pages.start, access);
}

/* Gives these pages the protection that the guards ask for. The stricter guards come last. */
static void protect(Range range) {
    Range pages = pages_of(range);
    for (int is_write = 0; is_write < 2; is_write++) EACH(guard, guards) {
        if (guard->is_write != is_write || !overlap(*guard, pages)) continue;
        Range part = {guard->start > pages.start ? guard->start : pages.start,
                      guard->end < pages.end ? guard->end : pages.end};
        set_access(part, is_write ? PROT_NONE : PROT_READ);
    }
}

static void open_pages(Range range) {
    set_access(range, OPEN);
    append(&opened, range);
}

static void protect_open_pages(void) {
    EACH(range, opened) protect(*range);
    opened.count = 0;
}

/* The guard's place is taken by the last one. */
static void drop(Range *guard) {
    open_pages(*guard);
    *guard = guards.items[--guards.count];
}

/* Faults */

#ifdef __x86_64__
static greg_t *registers(void *context) { return ((ucontext_t *)context)->uc_mcontext.gregs; }
static int is_write_fault(void *context, Range byte) { return !!(registers(context)[REG_ERR] & WRITE_FAULT); }

static void set_stepping(void *context, int is_on) {
    registers(context)[REG_EFL] = (registers(context)[REG_EFL] & ~TRAP_FLAG) | (is_on ? TRAP_FLAG : 0);
    is_stepping = is_on;
}
#else
/* Only a write faults on a page that may be read. */
static int is_write_fault(void *context, Range byte) {
    EACH(guard, guards) if (guard->is_write && overlap(*guard, pages_of(byte))) return 0;
    return 1;
}

static void set_stepping(void *context, int is_on) {}
#endif

/* A fault happens again on return, and then meets the earlier handler. That one may pass it back, as Python's does. */
static void pass_on(int number, siginfo_t *info) {
    sigaction(number, &earlier_handlers[number], NULL);
    earlier_handlers[number] = (struct sigaction){.sa_handler = SIG_DFL};
    if (info->si_code <= 0 || number == SIGTRAP) raise(number);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    Range byte = bytes_at((uintptr_t)info->si_addr, 1), *hit = NULL;
    if (info->si_code != SEGV_ACCERR) return pass_on(number, info);
    int saved_errno = errno;
    pthread_mutex_lock(&lock);
    int is_pinned = any_overlaps(blocks, byte), is_write = is_write_fault(context, byte);
    EACH(guard, guards) if (overlap(*guard, byte) && (is_write || guard->is_write)) hit = guard;
    if (hit) {
        drop(hit);
        protect_open_pages();
    } else if (is_pinned) {
        open_pages(byte);
        if (steps++ < MOST_STEPS) set_stepping(context, 1);
    }
    pthread_mutex_unlock(&lock);
    if (hit) report(byte.start, is_write);
    if (!is_pinned) pass_on(number, info);
    errno = saved_errno;
}

static void on_step(int number, siginfo_t *info, void *context) {
    if (!is_stepping) return pass_on(number, info);
    int saved_errno = errno;
    set_stepping(context, 0);
    pthread_mutex_lock(&lock);
    protect_open_pages();
    pthread_mutex_unlock(&lock);
    errno = saved_errno;
}

/* Someone may have replaced the handler since the last time, as pytest does. */
static void handle(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction earlier, ours = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(number, &ours, &earlier);
    if (earlier.sa_sigaction != handler) earlier_handlers[number] = earlier;
}

/* For races.c */

void pinned_guard(uintptr_t start, size_t bytes, int is_write, int slot, uint64_t time, Touched *touched) {
    Range wanted = {start, start + bytes, !!is_write, slot, time}, *same = NULL;
    pthread_mutex_lock(&lock);
    if (any_overlaps(blocks, wanted)) {
        report = touched;
        handle(SIGSEGV, on_fault);
        if (MOST_STEPS) handle(SIGTRAP, on_step);
        EACH(guard, guards) if (!memcmp(guard, &wanted, offsetof(Range, time))) same = guard;
        if (same)
            same->time = time;
        else
            append(&guards, wanted);
        protect(wanted);
        protect_open_pages();
        steps = 0;
    }
    pthread_mutex_unlock(&lock);
}

void pinned_release(const uint64_t *host_clock) {
    pthread_mutex_lock(&lock);
    for (size_t n = guards.count; n--;)
        if (!host_clock || guards.items[n].time <= host_clock[guards.items[n].slot]) drop(guards.items + n);
    protect_open_pages();
    steps = 0;
    pthread_mutex_unlock(&lock);
}

int pinned_forget(uintptr_t start) {
    Range *found = NULL;
    pthread_mutex_lock(&lock);
    EACH(block, blocks) if (block->start == start) found = block;
    if (found) {
        for (size_t n = guards.count; n--;)
            if (overlap(guards.items[n], *found)) drop(guards.items + n);
        *found = blocks.items[--blocks.count];
    }
    pthread_mutex_unlock(&lock);
    return found != NULL;
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }

/* No copy goes to or from a child's memory. */
static void in_child(void) {
    after_fork();
    pinned_release(NULL);
}

void pinned_prepare_for_forks(void) { pthread_atfork(before_fork, after_fork, in_child); }

/* For the runtime */

void races_pin(const void *address, size_t bytes) {
    pthread_mutex_lock(&lock);
    append(&blocks, pages_of(bytes_at((uintptr_t)address, bytes)));
    pthread_mutex_unlock(&lock);
}

void races_move(void *to, const void *from, size_t bytes) {
    Range sides[] = {pages_of(bytes_at((uintptr_t)to, bytes)), pages_of(bytes_at((uintptr_t)from, bytes))};
    pthread_mutex_lock(&lock);
    if (!any_overlaps(blocks, sides[0]) && !any_overlaps(blocks, sides[1])) {
        pthread_mutex_unlock(&lock);
        memmove(to, from, bytes);
        return;
    }
    for (int side = 0; side < 2; side++)
        if (any_overlaps(guards, sides[side])) open_pages(sides[side]);
    memmove(to, from, bytes);
    protect_open_pages();
    pthread_mutex_unlock(&lock);
}
