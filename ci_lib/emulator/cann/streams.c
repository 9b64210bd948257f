/* Streams and events.
 *
 * A stream is a queue of tasks. It is idle nearly always, and the host then does its work at once. HCCL calls wait
 * for other processes, so they go to a thread of the stream's own, with all that is issued behind them. */
#include "cann.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FOR_EVER = -1 };

typedef struct {
    Position position; /* of its latest record */
    int64_t nanoseconds;
    int holders; /* the program, and the records that are queued */
} Event;

/* It is work, a wait for a position, or the record of an event. Only work needs the stream's thread. */
typedef struct Task {
    struct Task *next;
    Work *work;
    void *arguments;
    Position awaited;
    Event *event;
    pthread_t issuer; /* These three are kept only for work that waits for other processes. */
    int64_t issued_at, started_at;
} Task;

struct Stream {
    Stream *next;
    int chip, id, has_thread;
    uint64_t issued, done;
    Task *first, *last;
    pthread_cond_t has_work;
};

/* A thread of the program, in a wait that only the stream can end */
typedef struct Waiter {
    struct Waiter *next;
    pthread_t thread;
    Position position;
} Waiter;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_advanced = PTHREAD_COND_INITIALIZER;
static Stream *streams;
static Waiter *waiters;
static int queued_tasks, queued_callbacks;

/* After a task has failed, as on a chip, no other runs and every wait fails. */
static char failure[512];
static int is_failure_a_gap;

/* Zero if an operator can run at once. library.py reads it without a call. */
int emulator_is_busy;

/* They are null in a program that is not Python. */
__attribute__((weak)) int PyGILState_Check(void);
__attribute__((weak)) void *PyEval_SaveThread(void);
__attribute__((weak)) void PyEval_RestoreThread(void *state);

static void lock(void) { pthread_mutex_lock(&mutex); }

static void unlock(void) {
    emulator_is_busy = queued_tasks || *failure;
    pthread_mutex_unlock(&mutex);
}

/* A child has none of the threads, so it must not wait for them. */
static void forget_queues(void) {
    for (Stream *stream = streams; stream; stream = stream->next)
        *stream = (Stream){stream->next, stream->chip, stream->id, .issued = stream->issued, .done = stream->issued};
    has_advanced = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    queued_tasks = queued_callbacks = 0;
    waiters = NULL;
    unlock();
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(lock, unlock, forget_queues); }

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* If a gap has failed the device, each later test that meets the failure has met that gap. */
static int report_failure(void) {
    if (!*failure) return 0;
    return is_failure_a_gap ? not_emulated(failure) : emulator_fail(TASK_FAILED, "%s", failure);
}

/* Queues. The callers of these hold the mutex. */

static int is_reached(Position position) { return !position.stream || position.stream->done >= position.count; }

static Position end_of(Stream *stream) { return (Position){stream, stream->issued}; }

static void let_go(Event *event) {
    if (!--event->holders) free(event);
}

static void finish_first(Stream *stream) {
    Task *task = stream->first;
    stream->first = task->next;
    stream->done++;
    queued_tasks--;
    if (task->event) {
        Position latest = task->event->position;
        if (latest.stream == stream && latest.count == stream->done) task->event->nanoseconds = now(CLOCK_MONOTONIC);
        let_go(task->event);
    }
    free(task->arguments);
    free(task);
}

/* Passes every wait and record that has become due, and wakes the threads that have work. */
static void advance(void) {
    for (int before = -1; before != queued_tasks;) {
        before = queued_tasks;
        for (Stream *stream = streams; stream; stream = stream->next) {
            while (stream->first && !stream->first->work && is_reached(stream->first->awaited)) finish_first(stream);
            if (stream->first && stream->first->work) pthread_cond_signal(&stream->has_work);
        }
    }
    pthread_cond_broadcast(&has_advanced);
}

static void *serve(void *argument) {
    Stream *stream = argument;
    for (lock();;) {
        while (!stream->first || !stream->first->work) {
            emulator_is_busy = queued_tasks || *failure;
            pthread_cond_wait(&stream->has_work, &mutex);
        }
        Task *task = stream->first;
        int is_dropped = *failure;
        task->started_at = now(CLOCK_MONOTONIC);
        unlock();
        int error = is_dropped ? 0 : task->work(task->arguments);
        lock();
        if (error && !*failure) {
            snprintf(failure, sizeof failure, "%s", aclGetRecentErrMsg());
            dprintf(2, "[ERROR] %s\n", failure); /* the program may never wait for the stream again */
        }
        finish_first(stream);
        advance();
    }
}

static int start_thread(Stream *stream) {
    pthread_t thread;
    sigset_t signals, before;
    sigfillset(&signals);
    sigdelset(&signals, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &signals, &before); /* the program's signals are for its own threads */
    stream->has_thread = !pthread_create(&thread, NULL, serve, stream);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return stream->has_thread ? 0 : not_emulated("more threads than this machine allows");
}

static void append(Stream *stream, Task task) {
    Task *added = new_record(sizeof *added);
    *added = task;
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->issued++;
    queued_tasks++;
}

static void append_wait(Stream *stream, Position position) {
    if (position.stream != stream && !is_reached(position)) append(stream, (Task){.awaited = position});
}

static int append_work(Stream *stream, Work *work, void *arguments) {
    int error = report_failure() ?: stream->has_thread ? 0 : start_thread(stream);
    if (error) {
        free(arguments);
        return error;
    }
    append(stream, (Task){.work = work, .arguments = arguments});
    if (stream->first == stream->last) pthread_cond_signal(&stream->has_work);
    return 0;
}

/* This one gives the mutex up. */
static int wait_for(Position position, int milliseconds) {
    int64_t end = now(CLOCK_REALTIME) + milliseconds * 1000000LL;
    struct timespec deadline = {end / 1000000000, end % 1000000000};
    /* A queued callback needs the interpreter's lock, and torch_npu waits with it in some places. */
    int must_yield = queued_callbacks && !is_reached(position) && PyGILState_Check && PyGILState_Check();
    void *interpreter = must_yield ? PyEval_SaveThread() : NULL;
    Waiter waiter = {waiters, pthread_self(), milliseconds < 0 ? position : (Position){0}}, **place = &waiters;
    waiters = &waiter;
    int is_late = 0;
    while (!is_reached(position) && !*failure && !is_late)
        is_late = milliseconds < 0 ? pthread_cond_wait(&has_advanced, &mutex)
                                   : pthread_cond_timedwait(&has_advanced, &mutex, &deadline) == ETIMEDOUT;
    while (*place != &waiter) place = &(*place)->next;
    *place = waiter.next;
    int error = report_failure();
    if (!error && !is_reached(position))
        error = emulator_fail(WAIT_TIMED_OUT, "EE1002: the stream was still at work after %d ms", milliseconds);
    unlock();
    if (interpreter) PyEval_RestoreThread(interpreter);
    return error;
}

/* Work */

int run_in_order(Stream *stream, Work *work, void *arguments) {
    lock();
    int is_idle = !stream->first && !*failure, error = is_idle ? 0 : append_work(stream, work, arguments);
    unlock();
    if (is_idle) {
        error = work(arguments);
        free(arguments);
    }
    return error;
}

int queue_after(Position *last, Stream *stream, Work *work, void *arguments) {
    lock();
    append_wait(stream, *last);
    int error = append_work(stream, work, arguments);
    if (!error) {
        stream->last->issuer = pthread_self();
        stream->last->issued_at = now(CLOCK_MONOTONIC);
    }
    *last = end_of(stream);
    unlock();
    return error;
}

int is_anything_queued(void) { return __atomic_load_n(&queued_tasks, __ATOMIC_SEQ_CST); }

typedef struct {
    void (*function)(void *);
    void *argument;
} Callback;

static int call_back(void *arguments) {
    const Callback *callback = arguments;
    callback->function(callback->argument);
    lock();
    queued_callbacks--;
    unlock();
    return 0;
}

int aclrtLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    Callback *callback = new_record(sizeof *callback);
    *callback = (Callback){function, argument};
    lock();
    int error = append_work(stream, call_back, callback);
    if (!error) queued_callbacks++;
    unlock();
    return error;
}

/* Fails every later wait, as a kernel that has raised an exception does. */
void emulator_fail_device(const char *why, int is_gap) {
    lock();
    if (!*failure) {
        snprintf(failure, sizeof failure, "%s", why);
        is_failure_a_gap = is_gap;
    }
    pthread_cond_broadcast(&has_advanced);
    unlock();
}

/* Stalls */

/* Returns the running HCCL call that holds the stream up, if there is one. */
static const Task *blocker_of(const Stream *stream) {
    const Task *task = stream ? stream->first : NULL;
    while (task && !task->work) task = task->awaited.stream->first;
    return task && task->issued_at && task->started_at ? task : NULL;
}

/* Waits for the stream, but gives up once a single HCCL call has held it up for that long. */
int emulator_wait_unless_stalled(Stream *stream, int milliseconds) {
    for (;;) {
        lock();
        const Task *blocker = blocker_of(stream);
        int64_t left = milliseconds - (blocker ? (now(CLOCK_MONOTONIC) - blocker->started_at) / 1000000 : 0);
        int error = wait_for(end_of(stream), left > 0 ? left : 0);
        if (error != WAIT_TIMED_OUT || left <= 0) return error;
    }
}

/* A call is known by its thread and by when it was issued. A time of 0 stands for the thread itself. */
typedef struct {
    uint64_t thread, issued_at, blocker_thread, blocker_issued_at;
} Stall;

/* Lists the threads and the HCCL calls that cannot go on before a running call has ended. Returns their number. */
int emulator_list_stalls(Stall *stalls, int most) {
    int count = 0;
    lock();
    for (const Waiter *waiter = waiters; waiter && count < most && !*failure; waiter = waiter->next) {
        const Task *blocker = is_reached(waiter->position) ? NULL : blocker_of(waiter->position.stream);
        if (blocker) stalls[count++] = (Stall){waiter->thread, 0, blocker->issuer, blocker->issued_at};
    }
    for (const Stream *stream = streams; stream && !*failure; stream = stream->next) {
        const Task *blocker = blocker_of(stream);
        for (const Task *task = stream->first; blocker && task && count < most; task = task->next)
            if (task->issued_at && task != blocker)
                stalls[count++] = (Stall){task->issuer, task->issued_at, blocker->issuer, blocker->issued_at};
    }
    unlock();
    return count;
}

/* Streams. torch_npu keeps a fixed number of them, so they are never freed. */

int aclrtCreateStream(Stream **created) {
    Stream *stream = *created = new_record(sizeof *stream);
    lock();
    *stream = (Stream){streams, current_chip(), streams ? streams->id + 1 : 1};
    streams = stream;
    unlock();
    return 0;
}

int aclrtCreateStreamWithConfig(Stream **created, uint32_t priority, uint32_t flags) {
    return aclrtCreateStream(created);
}

int aclrtDestroyStream(Stream *stream) { return 0; }
int aclrtDestroyStreamForce(Stream *stream) { return 0; }

int aclrtStreamGetId(Stream *stream, int32_t *id) {
    *id = stream ? stream->id : 0;
    return 0;
}

static int wait_for_stream(Stream *stream, int milliseconds) {
    lock();
    return wait_for(stream ? end_of(stream) : (Position){0}, milliseconds);
}

int emulator_wait(Stream *stream) { return wait_for_stream(stream, FOR_EVER); }

int aclrtSynchronizeStreamWithTimeout(Stream *stream, int32_t milliseconds) {
    int error = wait_for_stream(stream, milliseconds > 0 ? milliseconds : FOR_EVER);
    if (!error) races_host_waited_stream(stream);
    return error;
}

int aclrtSynchronizeStream(Stream *stream) { return aclrtSynchronizeStreamWithTimeout(stream, FOR_EVER); }

int aclrtSynchronizeDeviceWithTimeout(int32_t milliseconds) {
    int chip = current_chip(), error = emulator_wait(NULL);
    for (Stream *stream = __atomic_load_n(&streams, __ATOMIC_SEQ_CST); stream && !error; stream = stream->next)
        if (stream->chip == chip) error = wait_for_stream(stream, milliseconds > 0 ? milliseconds : FOR_EVER);
    if (!error) races_host_waited_device();
    return error;
}

int aclrtSynchronizeDevice(void) { return aclrtSynchronizeDeviceWithTimeout(FOR_EVER); }

int aclrtStreamQuery(Stream *stream, int *is_at_work) {
    lock();
    int error = report_failure();
    *is_at_work = stream->first != NULL;
    unlock();
    if (!error && !*is_at_work) races_host_waited_stream(stream);
    return error;
}

/* Events */

int aclrtCreateEventWithFlag(Event **created, uint32_t flags) {
    enum { EXTERNAL = 0x20 };
    if (flags & EXTERNAL) return not_emulated("external events");
    *created = new_record(sizeof **created);
    (*created)->holders = 1;
    races_event_created(*created, flags);
    return 0;
}

int aclrtCreateEventExWithFlag(Event **created, uint32_t flags) { return aclrtCreateEventWithFlag(created, flags); }

int aclrtDestroyEvent(Event *event) {
    races_event_destroyed(event);
    lock();
    let_go(event);
    unlock();
    return 0;
}

int aclrtRecordEvent(Event *event, Stream *stream) {
    races_record(event, stream);
    note_record_for_group(stream);
    lock();
    event->nanoseconds = now(CLOCK_MONOTONIC);
    if (stream->first) {
        event->holders++;
        append(stream, (Task){.event = event});
    }
    event->position = end_of(stream);
    unlock();
    return 0;
}

int aclrtStreamWaitEvent(Stream *stream, Event *event) {
    races_wait(stream, event);
    lock();
    append_wait(stream, event->position);
    unlock();
    return 0;
}

int aclrtSynchronizeEvent(Event *event) {
    lock();
    int error = wait_for(event->position, FOR_EVER);
    if (!error) races_host_waited_event(event);
    return error;
}

/* It reports no failure. torch_npu's watchdog would abort the process, before the program could say where it was. */
int aclrtQueryEventStatus(Event *event, int *is_complete) {
    lock();
    int has_come = is_reached(event->position) || *failure;
    unlock();
    *is_complete = races_query(event, has_come);
    return 0;
}

int aclrtEventGetTimestamp(Event *event, uint64_t *microseconds) {
    if (!event->position.stream) return emulator_fail(BAD_ARGUMENT, "EE1001: the event has not been recorded");
    *microseconds = event->nanoseconds / 1000;
    return 0;
}

int aclrtEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    if (!start->position.stream || !end->position.stream)
        return emulator_fail(BAD_ARGUMENT, "EE1001: an event has not been recorded");
    *milliseconds = (end->nanoseconds - start->nanoseconds) / 1e6;
    return 0;
}
