/* The order of streams, as vector clocks. ci_lib/races reads them, and judges each access.
 *
 * The host and each stream have a slot. `races_clocks[a][b]` is how far `b` is sure to have got before anything that
 * is issued to `a` from now on. A stream's own time advances whenever something marks a place in it. What the host
 * knows, every stream knows. All of the program's threads count as one host. */
#include "races.h"

#include "races_pinned.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define FOR_PYTHON __attribute__((visibility("default")))

enum { HOST, SLOTS = 256, BUCKETS = 1024 };
/* An event with this flag alone can only be asked about. torch_npu's two allocators use such events. */
enum { CAPTURE_STREAM_PROGRESS = 2 };
/* A chip's queues are finite too. The host is taken to run ahead by at most this many events. */
enum { MOST_EVENTS_AHEAD = 1024 };

typedef struct Event {
    struct Event *next;
    const void *handle;
    uint32_t flags;
    int slot, count; /* of the stream that it was last recorded on, and of the times in `clock` */
    uint64_t number, *clock;
} Event;

typedef void Observer(int slot, uintptr_t address, size_t bytes, int is_write, const char *what, int dims,
                      const int64_t *sizes, const int64_t *strides);

FOR_PYTHON uint64_t races_clocks[SLOTS][SLOTS];
FOR_PYTHON int races_slots = 1; /* in use */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const void *streams[SLOTS];
static Event *events[BUCKETS];
static uint64_t records;
static Observer *observer;
static void *(*python_thread)(void);

/* Streams beyond the last slot share it, which can only hide a race. */
static int slot_of(const void *stream) {
    if (!stream) return HOST;
    for (int slot = 1; slot < races_slots; slot++)
        if (streams[slot] == stream) return slot;
    if (races_slots == SLOTS) return SLOTS - 1;
    streams[races_slots] = stream;
    memcpy(races_clocks[races_slots], races_clocks[HOST], sizeof *races_clocks);
    return races_slots++;
}

static Event **link_to(const void *handle) {
    Event **link = &events[((uintptr_t)handle >> 4) % BUCKETS];
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

static void join(uint64_t *clock, const uint64_t *other, int count) {
    for (int slot = 0; slot < count; slot++)
        if (clock[slot] < other[slot]) clock[slot] = other[slot];
}

static void host_learns(const uint64_t *clock, int count) {
    for (int slot = 0; slot < races_slots; slot++) join(races_clocks[slot], clock, count);
    pinned_release(races_clocks[HOST]);
}

static void host_learns_all_of(int slot) {
    races_clocks[slot][slot]++;
    host_learns(races_clocks[slot], races_slots);
}

static void enter(void) { pthread_mutex_lock(&lock); }
static void leave(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void prepare_for_forks(void) {
    pinned_prepare_for_forks(); /* first, so that a fork takes its lock last, as everyone else does */
    pthread_atfork(enter, leave, leave);
}

/* For Python */

/* With no observer, nothing is checked. `thread_state` is PyGILState_GetThisThreadState. */
FOR_PYTHON void races_observe(Observer *new_observer, void *(*thread_state)(void)) {
    python_thread = thread_state;
    observer = new_observer;
    if (!observer) pinned_release(NULL);
}

FOR_PYTHON int races_slot(const void *stream) {
    enter();
    int slot = slot_of(stream);
    leave();
    return slot;
}

/* Events */

void races_event_created(const void *handle, uint32_t flags) {
    Event *event = malloc(sizeof *event);
    if (!event) abort();
    enter();
    *event = (Event){.handle = handle, .flags = flags};
    *link_to(handle) = event;
    leave();
}

void races_event_destroyed(const void *handle) {
    enter();
    Event **link = link_to(handle), *event = *link;
    if (event) {
        *link = event->next;
        free(event->clock);
        free(event);
    }
    leave();
}

void races_record(const void *handle, const void *stream) {
    enter();
    Event *event = *link_to(handle);
    if (event) {
        int slot = event->slot = slot_of(stream);
        races_clocks[slot][slot]++;
        event->number = ++records;
        event->count = races_slots;
        if (!(event->clock = realloc(event->clock, races_slots * sizeof(uint64_t)))) abort();
        memcpy(event->clock, races_clocks[slot], races_slots * sizeof(uint64_t));
    }
    leave();
}

void races_wait(const void *stream, const void *handle) {
    enter();
    Event *event = *link_to(handle);
    if (event) join(races_clocks[slot_of(stream)], event->clock, event->count);
    leave();
}

/* How far a stream really is depends on timing, and a verdict must not. So there are three kinds of answer.
 * - An allocator asks in order to reuse one block. It gets "no" until the host has waited, as from a slow chip.
 * - The program learns from a "yes", just as from a wait.
 * - A thread of torch_npu's own, such as the watchdog, gets the truth, and the program learns nothing. */
int races_query(const void *handle, int is_complete) {
    if (!is_complete || !observer) return is_complete;
    enter();
    Event *event = *link_to(handle);
    if (event && event->count && event->clock[event->slot] > races_clocks[HOST][event->slot]) {
        int is_allocators = event->flags == CAPTURE_STREAM_PROGRESS;
        if (is_allocators && records - event->number < MOST_EVENTS_AHEAD)
            is_complete = 0;
        else if (is_allocators || python_thread())
            host_learns(event->clock, event->count);
    }
    leave();
    return is_complete;
}

/* The host's waits */

void races_host_waited_event(const void *handle) {
    enter();
    Event *event = *link_to(handle);
    if (event) host_learns(event->clock, event->count);
    leave();
}

void races_host_waited_stream(const void *stream) {
    enter();
    host_learns_all_of(slot_of(stream));
    leave();
}

void races_host_waited_device(void) {
    enter();
    for (int slot = 1; slot < races_slots; slot++) host_learns_all_of(slot);
    leave();
}

/* Memory */

static void host_touched(uintptr_t address, int is_write) {
    Observer *known = observer;
    if (known) known(HOST, address, 1, is_write, "the host", 0, NULL, NULL);
}

void races_access(const void *stream, const void *address, size_t bytes, int is_write, const char *what) {
    Observer *known = observer;
    if (!known || !bytes) return;
    int slot = races_slot(stream);
    known(slot, (uintptr_t)address, bytes, is_write, what, 0, NULL, NULL);
    if (slot != HOST && observer)
        pinned_guard((uintptr_t)address, bytes, is_write, slot, races_clocks[slot][slot] + 1, host_touched);
}

void races_access_tensor(const void *stream, const void *address, size_t element_bytes, int dims,
                         const int64_t *sizes, const int64_t *strides, int is_write, const char *what) {
    Observer *known = observer;
    for (int dim = 0; dim < dims; dim++)
        if (!sizes[dim]) return;
    if (known) known(races_slot(stream), (uintptr_t)address, element_bytes, is_write, what, dims, sizes, strides);
}

/* torch_npu waits for the device before it gives memory back, or else has asked each stream that used it. */
void races_free(const void *address, size_t bytes) {
    if (!pinned_forget((uintptr_t)address)) races_host_waited_device();
}
