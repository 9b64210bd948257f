/* HCCL over a mesh of unix sockets. Every operation is one batch of transfers that advance together. */
#include "standin.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { E_PARA = 1, E_NOT_SUPPORT = 5, E_TIMEOUT = 9, E_CONNECT = 11, E_TRANSFER = 13 };
enum { SUM, PROD, MAX, MIN };
enum { ROOT_INFO_BYTES = 4108, EVERYONE = -1 };
typedef enum { SEND, RECEIVE } Direction;

typedef struct {
    int rank, size;
    int sockets[]; /* by rank */
} Comm;

/* Goes ahead of each message, so that ranks that disagree get an error instead of each other's bytes. */
typedef struct {
    char operation[24];
    uint64_t bytes;
    int64_t type;
} Header;

typedef struct {
    Direction direction;
    int peer, type;
    char *buffer;
    uint64_t bytes, done; /* `done` counts the header too */
    Header header;
} Transfer;

static Type type_of(int hccl_type) {
    static const Type types[] = {
        {SIGNED, 1},   {SIGNED, 2},   {SIGNED, 4},   {FLOAT, 2, 5}, {FLOAT, 4}, {SIGNED, 8},
        {UNSIGNED, 8}, {UNSIGNED, 1}, {UNSIGNED, 2}, {UNSIGNED, 4}, {FLOAT, 8}, {FLOAT, 2, 8},
    };
    return (size_t)hccl_type < sizeof types / sizeof *types ? types[hccl_type] : (Type){NO_KIND};
}

/* Connecting. The sockets have abstract names, which leave nothing behind when a rank is killed. */

int HcclGetRootInfo(char *root) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    memset(root, 0, ROOT_INFO_BYTES);
    sprintf(root, "hccl-stand-in.%d.%ld.%ld", getpid(), (long)now.tv_sec, now.tv_nsec);
    return 0;
}

static struct sockaddr_un address_of(const char *root, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s.%d", root, rank);
    return address;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

/* Each rank calls the ranks below it and says who it is, then takes the calls of those above. */
static int join(Comm *comm, const char *root, int listener) {
    time_t deadline = time(NULL) + setting("HCCL_CONNECT_TIMEOUT", 120);
    struct sockaddr_un address = address_of(root, comm->rank);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, comm->size)) return 0;
    for (int peer = 0; peer < comm->rank; peer++) {
        int link = comm->sockets[peer] = new_socket();
        address = address_of(root, peer);
        for (; connect(link, (struct sockaddr *)&address, sizeof address); usleep(1000))
            if (time(NULL) > deadline) return 0;
        if (send(link, &comm->rank, sizeof comm->rank, MSG_NOSIGNAL) < 0) return 0;
    }
    for (int missing = comm->size - comm->rank - 1; missing; missing--) {
        while (poll(&(struct pollfd){listener, POLLIN}, 1, 1000) < 1)
            if (time(NULL) > deadline) return 0;
        int peer, link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (TEMP_FAILURE_RETRY(recv(link, &peer, sizeof peer, MSG_WAITALL)) != sizeof peer) return 0;
        comm->sockets[peer] = link;
    }
    return 1;
}

int HcclCommDestroy(Comm *comm) {
    for (int peer = 0; peer < comm->size; peer++)
        if (comm->sockets[peer] >= 0) close(comm->sockets[peer]);
    free(comm);
    return 0;
}

int HcclCommInitRootInfo(uint32_t size, const char *root, uint32_t rank, Comm **out) {
    Comm *comm = malloc(sizeof *comm + size * sizeof(int));
    *comm = (Comm){rank, size};
    memset(comm->sockets, -1, size * sizeof(int));
    int listener = new_socket(), joined = join(comm, root, listener);
    close(listener);
    if (!joined) {
        HcclCommDestroy(comm);
        return fail(E_CONNECT, "EI0006: rank %u could not reach all of its peers", rank);
    }
    *out = comm;
    return 0;
}

int HcclCommInitRootInfoConfig(uint32_t size, const char *root, uint32_t rank, void *config, Comm **out) {
    return HcclCommInitRootInfo(size, root, rank, out);
}

int HcclGetCommAsyncError(Comm *comm, int *error) {
    *error = 0;
    return 0;
}

/* Transfers */

/* Of `count` elements, from the one numbered `first`. */
static Transfer transfer(Direction direction, int peer, int type, void *buffer, uint64_t first, uint64_t count) {
    int bytes = type_of(type).bytes;
    return (Transfer){direction, peer, type, (char *)buffer + first * bytes, count * bytes};
}

static Header header_of(const char *operation, const Transfer *transfer) {
    Header header = {.bytes = transfer->bytes, .type = transfer->type};
    strncpy(header.operation, operation, sizeof header.operation - 1);
    return header;
}

static int is_done(const Transfer *transfer) { return transfer->done == sizeof(Header) + transfer->bytes; }

static int advance(const char *operation, int link, Transfer *transfer) {
    int in_header = transfer->done < sizeof(Header);
    uint64_t at = in_header ? transfer->done : transfer->done - sizeof(Header);
    char *next = (in_header ? (char *)&transfer->header : transfer->buffer) + at;
    uint64_t left = (in_header ? sizeof(Header) : transfer->bytes) - at;
    ssize_t moved = transfer->direction == SEND ? send(link, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                                : recv(link, next, left, MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    if (moved <= 0) {
        while (setting("STANDIN_WAIT_FOR_DEAD", 0)) pause();
        return fail(E_TRANSFER, "EI0002: connection closed by peer rank %d in %s", transfer->peer, operation);
    }
    transfer->done += moved;
    Header wanted = header_of(operation, transfer), *got = &transfer->header;
    if (transfer->done == sizeof(Header) && memcmp(got, &wanted, sizeof wanted))
        return fail(E_PARA, "EI0005: %s of %lu bytes of type %ld met rank %d's %.23s of %lu bytes of type %ld",
                    operation, wanted.bytes, wanted.type, transfer->peer, got->operation, got->bytes, got->type);
    return 0;
}

/* Pairs each send that a rank makes to itself with its next receive from itself. */
static int loop_back(int rank, Transfer *transfers, int count) {
    Transfer *end = transfers + count, *to = transfers;
    for (Transfer *from = transfers; from < end; from++) {
        if (from->peer != rank || from->direction != SEND) continue;
        while (to < end && (to->peer != rank || to->direction != RECEIVE)) to++;
        if (to == end || to->bytes != from->bytes) return fail(E_PARA, "EI0003: a send to self has no match");
        memmove(to->buffer, from->buffer, from->bytes);
        from->done = to->done = sizeof(Header) + from->bytes;
        to++;
    }
    return 0;
}

static int exchange(const char *operation, Comm *comm, Transfer *transfers, int count) {
    for (Transfer *each = transfers; each < transfers + count; each++) {
        if (!type_of(each->type).kind) return fail(E_NOT_SUPPORT, "EI0003: no data type %d", each->type);
        if (each->peer < 0 || each->peer >= comm->size) return fail(E_PARA, "EI0003: no rank %d", each->peer);
        each->header = header_of(operation, each);
    }
    int error = loop_back(comm->rank, transfers, count), seconds = setting("HCCL_EXEC_TIMEOUT", 1836);
    while (!error) {
        /* A socket carries one message at a time each way, in the order given. */
        struct pollfd polls[count + 1];
        Transfer *polled[count + 1];
        char taken[comm->size][2];
        int waiting = 0;
        memset(taken, 0, sizeof taken);
        for (Transfer *each = transfers; each < transfers + count; each++) {
            if (is_done(each) || taken[each->peer][each->direction]) continue;
            taken[each->peer][each->direction] = 1;
            polls[waiting] = (struct pollfd){comm->sockets[each->peer], each->direction == SEND ? POLLOUT : POLLIN};
            polled[waiting++] = each;
        }
        if (!waiting) break;
        if (poll(polls, waiting, seconds ? seconds * 1000 : -1) == 0)
            return fail(E_TIMEOUT, "EI0002: %s timed out waiting for rank %d", operation, polled[0]->peer);
        for (int n = 0; n < waiting && !error; n++)
            if (polls[n].revents) error = advance(operation, polls[n].fd, polled[n]);
    }
    return error;
}

/* Collectives */

static long double combine(int reduction, long double one, long double other) {
    if (reduction == SUM) return one + other;
    if (reduction == PROD) return one * other;
    return isnan(one) || (reduction == MAX ? one > other : one < other) ? one : other;
}

/* Sends each receiver `count` elements, from `step` times its rank on, and folds in rank order. */
static int reduce(const char *operation, Comm *comm, void *in, uint64_t step, void *out, uint64_t count,
                  int hccl_type, int reduction, int root) {
    if (reduction < SUM || reduction > MIN) return fail(E_PARA, "EI0003: no reduction %d", reduction);
    Type type = type_of(hccl_type);
    Transfer transfers[2 * comm->size];
    int used = 0, receives = root == EVERYONE || root == comm->rank;
    char *parts = malloc(comm->size * count * type.bytes + 1);
    for (int peer = 0; peer < comm->size; peer++) {
        if (root == EVERYONE || root == peer)
            transfers[used++] = transfer(SEND, peer, hccl_type, in, peer * step, count);
        if (receives) transfers[used++] = transfer(RECEIVE, peer, hccl_type, parts, peer * count, count);
    }
    int error = exchange(operation, comm, transfers, used);
    int is_wrong = reduction == SUM && setting("STANDIN_WRONG_SUM", -1) == comm->rank;
    for (uint64_t n = 0; receives && !error && n < count; n++) {
        long double value = load(type, parts, n);
        for (int peer = 1; peer < comm->size; peer++)
            value = combine(reduction, value, load(type, parts, peer * count + n));
        /* The seeded fault is one element on one rank, and large enough to survive rounding. */
        store(type, out, n, is_wrong && n == count - 1 ? value + fabsl(value) + 1 : value);
    }
    free(parts);
    return error;
}

int HcclAllReduce(void *in, void *out, uint64_t count, int type, int reduction, Comm *comm, void *stream) {
    return reduce(__func__, comm, in, 0, out, count, type, reduction, EVERYONE);
}

int HcclReduce(void *in, void *out, uint64_t count, int type, int reduction, int root, Comm *comm, void *stream) {
    return reduce(__func__, comm, in, 0, out, count, type, reduction, root);
}

int HcclReduceScatter(void *in, void *out, uint64_t count, int type, int reduction, Comm *comm, void *stream) {
    return reduce(__func__, comm, in, count, out, count, type, reduction, EVERYONE);
}

/* Sends each rank `count` elements, from `step` times its rank on. Every rank sends, or only the root. */
static int spread(const char *operation, Comm *comm, void *in, uint64_t step, void *out, uint64_t count,
                  int type, int root) {
    Transfer transfers[2 * comm->size];
    int used = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        if (root == EVERYONE || root == comm->rank)
            transfers[used++] = transfer(SEND, peer, type, in, peer * step, count);
        if (root == EVERYONE || root == peer)
            transfers[used++] = transfer(RECEIVE, peer, type, out, root == EVERYONE ? peer * count : 0, count);
    }
    return exchange(operation, comm, transfers, used);
}

int HcclBroadcast(void *buffer, uint64_t count, int type, int root, Comm *comm, void *stream) {
    return spread(__func__, comm, buffer, 0, buffer, count, type, root);
}

int HcclScatter(void *in, void *out, uint64_t count, int type, int root, Comm *comm, void *stream) {
    return spread(__func__, comm, in, count, out, count, type, root);
}

int HcclAllGather(void *in, void *out, uint64_t count, int type, Comm *comm, void *stream) {
    return spread(__func__, comm, in, 0, out, count, type, EVERYONE);
}

int HcclAlltoAll(void *in, uint64_t count, int type, void *out, uint64_t out_count, int out_type, Comm *comm,
                 void *stream) {
    if (count != out_count || type != out_type) return fail(E_PARA, "EI0003: input and output differ");
    return spread(__func__, comm, in, count, out, count, type, EVERYONE);
}

int HcclAlltoAllV(void *in, const uint64_t *counts, const uint64_t *firsts, int type, void *out,
                  const uint64_t *out_counts, const uint64_t *out_firsts, int out_type, Comm *comm, void *stream) {
    Transfer transfers[2 * comm->size];
    for (int peer = 0; peer < comm->size; peer++) {
        transfers[2 * peer] = transfer(SEND, peer, type, in, firsts[peer], counts[peer]);
        transfers[2 * peer + 1] = transfer(RECEIVE, peer, out_type, out, out_firsts[peer], out_counts[peer]);
    }
    return exchange(__func__, comm, transfers, 2 * comm->size);
}

/* Point to point */

typedef struct {
    Direction direction;
    void *buffer;
    uint64_t count;
    int type, peer;
} Item;

/* Transfers within a group wait for its end, and then go together. */
static struct {
    int depth, count;
    Comm *comm;
    Transfer transfers[1024];
} group;

static int flush_group(void) {
    int count = group.count;
    group.count = 0;
    return count ? exchange("send or receive", group.comm, group.transfers, count) : 0;
}

int HcclGroupStart(void) { return group.depth++, 0; }
int HcclGroupEnd(void) { return --group.depth ? 0 : flush_group(); }

int HcclBatchSendRecv(const Item *items, uint32_t count, Comm *comm, void *stream) {
    if ((group.count && group.comm != comm) || group.count + count > sizeof group.transfers / sizeof(Transfer))
        return fail(E_NOT_SUPPORT, "the stand-in takes one communicator and 1024 transfers in a group");
    group.comm = comm;
    for (const Item *item = items; item < items + count; item++)
        group.transfers[group.count++] =
            transfer(item->direction, item->peer, item->type, item->buffer, 0, item->count);
    return group.depth ? 0 : flush_group();
}

int HcclSend(void *buffer, uint64_t count, int type, int peer, Comm *comm, void *stream) {
    return HcclBatchSendRecv(&(Item){SEND, buffer, count, type, peer}, 1, comm, stream);
}

int HcclRecv(void *buffer, uint64_t count, int type, int peer, Comm *comm, void *stream) {
    return HcclBatchSendRecv(&(Item){RECEIVE, buffer, count, type, peer}, 1, comm, stream);
}
