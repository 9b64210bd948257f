/* Each pair of ranks has a unix socket. The sockets have abstract names, which a killed rank cannot leave behind.
 *
 * A receiver says that it is ready, and only then does the sender write. So a send waits for its receive however
 * small it is, and whatever arrives has a place to go. */
#include "links.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    enum { READY, DATA, ERROR } kind; /* the payload of an error is its text */
    uint32_t padding;
    uint64_t bytes;
    Label label;
} Header;

/* A header and its payload, on their way through the socket */
typedef struct {
    Header header;
    char *payload;
    uint64_t done; /* counts the header too */
} Frame;

typedef struct {
    int socket;
    int ready_receives; /* of the peer, which our sends have yet to use */
    int is_writing, has_gone;
    Frame in, out;
    const Message *to_send, *to_announce, *to_receive; /* the next ones of this exchange, or NULL */
} Link;

struct Links {
    Links *next;
    int rank, size;
    int patience; /* in seconds. A stream's thread must not read variables, which the program may be changing. */
    Link peers[];
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Links *all_links;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void close_sockets(Links *links) {
    for (Link *link = links->peers; link < links->peers + links->size; link++) {
        if (link->socket >= 0) close(link->socket);
        link->socket = -1;
    }
}

/* A child, such as a data loader's, must not hide the death of its parent from the peers. */
static void close_all(void) {
    for (Links *links = all_links; links; links = links->next) close_sockets(links);
    unlock();
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(lock, unlock, close_all); }

void close_links(Links *links) {
    lock();
    Links **place = &all_links;
    while (*place != links) place = &(*place)->next;
    *place = links->next;
    close_sockets(links);
    unlock();
    free(links);
}

static int seconds_from(const char *variable, int otherwise) {
    const char *value = getenv(variable);
    return value && *value ? atoi(value) : otherwise;
}

/* Connecting */

typedef struct {
    int rank, chip;
    uint64_t host; /* the gang stands for it, since each node of a job has its own gang and its own chips */
} Greeting;

static Greeting greeting_of(int rank) {
    uint64_t hash = 0;
    for (const char *letter = gang_folder(); *letter; letter++) hash = hash * 131 + *letter;
    return (Greeting){rank, current_chip(), hash};
}

static struct sockaddr_un name_of(const char *address, int rank) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "%.*s.%d", ADDRESS_BYTES, address, rank);
    return name;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

/* An abstract name has no permissions. */
static int is_same_user(int socket) {
    struct ucred peer;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && peer.uid == geteuid();
}

static int is_readable_before(int socket, time_t deadline) {
    while (poll(&(struct pollfd){socket, POLLIN}, 1, 1000) < 1)
        if (time(NULL) > deadline) return 0;
    return 1;
}

static int greet(int socket, Greeting own) { return send(socket, &own, sizeof own, MSG_NOSIGNAL) == sizeof own; }

static int is_greeted(int socket, Greeting *greeting, time_t deadline) {
    return is_readable_before(socket, deadline) &&
           TEMP_FAILURE_RETRY(recv(socket, greeting, sizeof *greeting, MSG_WAITALL)) == sizeof *greeting;
}

static int out_of_sockets(void) { return not_emulated("more communicators than `ulimit -n` allows"); }

static int cannot_reach(int rank, int peer) {
    return emulator_fail(E_CONNECT, "EI0006: rank %d of a new communicator could not reach rank %d", rank, peer);
}

/* Each rank calls the ranks below it, and then takes the calls of those above. */
static int join(Links *links, const char *address, int listener, Greeting *greetings) {
    time_t deadline = time(NULL) + seconds_from("HCCL_CONNECT_TIMEOUT", 120);
    int rank = links->rank;
    Greeting own = greetings[rank] = greeting_of(rank);
    struct sockaddr_un name = name_of(address, rank);
    if (listener < 0) return out_of_sockets();
    if (bind(listener, (struct sockaddr *)&name, sizeof name) || listen(listener, links->size))
        return emulator_fail(E_PARA, "EI0003: two processes claim to be rank %d of one communicator", rank);
    for (int peer = 0; peer < rank; peer++) {
        int socket = links->peers[peer].socket = new_socket();
        if (socket < 0) return out_of_sockets();
        name = name_of(address, peer);
        for (int pause = 1; connect(socket, (struct sockaddr *)&name, sizeof name); pause += pause < 50) {
            if (time(NULL) > deadline) return cannot_reach(rank, peer);
            poll(NULL, 0, pause);
        }
        if (!is_same_user(socket) || !greet(socket, own)) return cannot_reach(rank, peer);
    }
    for (int missing = rank + 1; missing < links->size;) {
        if (!is_readable_before(listener, deadline)) return cannot_reach(rank, missing);
        Greeting greeting;
        int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (socket < 0) return out_of_sockets();
        if (is_same_user(socket) && is_greeted(socket, &greeting, deadline) && greeting.rank > rank &&
            greeting.rank < links->size && links->peers[greeting.rank].socket < 0 && greet(socket, own)) {
            links->peers[greeting.rank].socket = socket;
            greetings[greeting.rank] = greeting;
        } else {
            close(socket);
        }
        while (missing < links->size && links->peers[missing].socket >= 0) missing++;
    }
    for (int peer = 0; peer < rank; peer++)
        if (!is_greeted(links->peers[peer].socket, greetings + peer, deadline)) return cannot_reach(rank, peer);
    return 0;
}

/* Two processes on a chip need the same port of it. With a range of ports, what HCCL does is not documented. */
static int refuse_shared_chip(const Greeting *one, const Greeting *other) {
    if (getenv("HCCL_NPU_SOCKET_PORT_RANGE")) return not_emulated("two ranks of a communicator on one chip");
    return emulator_fail(E_PARA, "EI0020: ranks %d and %d of one communicator both use chip %d. Call "
                         "torch.npu.set_device in each.", one->rank, other->rank, one->chip);
}

static int check_chips(const Greeting *greetings, int size) {
    for (const Greeting *one = greetings; one < greetings + size; one++)
        for (const Greeting *other = one + 1; other < greetings + size; other++)
            if (one->chip == other->chip && one->host == other->host) return refuse_shared_chip(one, other);
    return 0;
}

int open_links(const char *address, int rank, int size, Links **opened) {
    Links *links = new_record(sizeof *links + size * sizeof(Link));
    for (int peer = 0; peer < size; peer++) links->peers[peer].socket = -1;
    lock();
    *links = (Links){all_links, rank, size, seconds_from("HCCL_EXEC_TIMEOUT", 1836)};
    all_links = links;
    unlock();
    Greeting greetings[size];
    int listener = new_socket(), error = join(links, address, listener, greetings) ?: check_chips(greetings, size);
    if (listener >= 0) close(listener);
    if (error)
        close_links(links);
    else
        *opened = links;
    return error;
}

/* Exchanging */

typedef struct {
    const Message *messages, *end;
    int rank;
} Batch;

static const Message *next_of(const Batch *batch, const Message *from, int peer, Direction direction) {
    while (from < batch->end && (from->peer != peer || from->direction != direction)) from++;
    return from < batch->end ? from : NULL;
}

static const Message *after(const Batch *batch, const Message *message) {
    return next_of(batch, message + 1, message->peer, message->direction);
}

static int check_match(const Batch *batch, const Message *own, const Label *theirs, uint64_t bytes) {
    const Label *ours = &own->label;
    if (own->bytes == bytes && !memcmp(ours, theirs, sizeof *ours)) return 0;
    return emulator_fail(E_PARA,
                         "EI0005: two ranks of a communicator disagree. Rank %d is in %s (%lu elements, data type %d, "
                         "reduction %d), and rank %d in %.23s (%lu elements, data type %d, reduction %d).",
                         batch->rank, ours->call, ours->count, ours->type, ours->reduction, own->peer, theirs->call,
                         theirs->count, theirs->type, theirs->reduction);
}

/* Pairs each send that a rank makes to itself with its next receive from itself. */
static int loop_back(const Batch *batch) {
    const Message *from = next_of(batch, batch->messages, batch->rank, SEND);
    const Message *to = next_of(batch, batch->messages, batch->rank, RECEIVE);
    for (; from && to; from = after(batch, from), to = after(batch, to)) {
        int error = check_match(batch, to, &from->label, from->bytes);
        if (error) return error;
        if (to->buffer != from->buffer) memmove(to->buffer, from->buffer, from->bytes);
    }
    return from || to ? emulator_fail(E_PARA, "EI0003: a rank's sends to itself do not match its receives") : 0;
}

static int is_whole(const Frame *frame) { return frame->done == sizeof(Header) + frame->header.bytes; }

static int has_to_write(const Link *link) {
    return link->is_writing || link->to_announce || (link->to_send && link->ready_receives);
}

static int has_to_read(const Link *link) { return link->to_receive || (link->to_send && !link->ready_receives); }

/* These two go on until the socket would block, and then return 0. They return -1 if the peer has gone. */

static int write_frames(const Batch *batch, Link *link) {
    for (Frame *frame = &link->out; has_to_write(link); link->is_writing = !is_whole(frame)) {
        const Message *message = link->to_send;
        if (!link->is_writing && link->to_announce) {
            *frame = (Frame){{READY}};
            link->to_announce = after(batch, link->to_announce);
        } else if (!link->is_writing) {
            *frame = (Frame){{DATA, 0, message->bytes, message->label}, message->buffer};
            link->to_send = after(batch, message);
            link->ready_receives--;
        }
        link->is_writing = 1;
        uint64_t of_header = frame->done < sizeof(Header) ? frame->done : sizeof(Header);
        uint64_t of_payload = frame->done - of_header;
        struct iovec parts[] = {{(char *)&frame->header + of_header, sizeof(Header) - of_header},
                                {frame->payload + of_payload, frame->header.bytes - of_payload}};
        struct msghdr both = {.msg_iov = parts, .msg_iovlen = 2};
        ssize_t moved = sendmsg(link->socket, &both, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved < 0) return errno == EAGAIN ? 0 : -1;
        frame->done += moved;
    }
    return 0;
}

static int read_frames(const Batch *batch, Link *link) {
    for (Frame *frame = &link->in; has_to_read(link);) {
        int in_header = frame->done < sizeof(Header);
        char *place = in_header ? (char *)&frame->header + frame->done : frame->payload + frame->done - sizeof(Header);
        uint64_t left = sizeof(Header) + (in_header ? 0 : frame->header.bytes) - frame->done;
        ssize_t moved = recv(link->socket, place, left, MSG_DONTWAIT);
        if (moved <= 0) return moved < 0 && errno == EAGAIN ? 0 : -1;
        frame->done += moved;
        if (frame->done == sizeof(Header) && frame->header.kind == DATA) {
            int error = check_match(batch, link->to_receive, &frame->header.label, frame->header.bytes);
            if (error) return error;
            frame->payload = link->to_receive->buffer;
        }
        if (frame->done == sizeof(Header) && frame->header.kind == ERROR) {
            char text[512] = "";
            recv(link->socket, text, sizeof text - 1, MSG_DONTWAIT);
            return emulator_fail(E_PARA, "%s", text);
        }
        if (frame->done < sizeof(Header) || !is_whole(frame)) continue;
        if (frame->header.kind == READY)
            link->ready_receives++;
        else
            link->to_receive = after(batch, link->to_receive);
        frame->done = 0;
    }
    return 0;
}

static int move_all(Links *links, const Batch *batch) {
    int seconds = links->patience;
    const char *call = batch->messages->label.call;
    struct pollfd polls[links->size];
    for (int peer = 0; peer < links->size; peer++) polls[peer].revents = POLLOUT;
    for (;;) {
        int awaited = -1;
        for (int peer = 0; peer < links->size; peer++) {
            Link *link = links->peers + peer;
            int error = polls[peer].revents & ~POLLOUT ? read_frames(batch, link) : 0;
            if (!error && polls[peer].revents) error = write_frames(batch, link);
            if (error < 0) error = read_frames(batch, link) ?: -1; /* it may have said why it went */
            if (error > 0) return error;
            /* A chip does not learn that its peer has gone. It waits, and torch_npu's watchdog may act first. */
            if (error && !link->has_gone++)
                dprintf(2, "[WARNING] %s waits for rank %d, which has gone, until it times out\n", call, peer);
            short events = (has_to_read(link) ? POLLIN : 0) | (has_to_write(link) ? POLLOUT : 0);
            polls[peer] = (struct pollfd){events && !link->has_gone ? link->socket : -1, events};
            if (events) awaited = peer;
        }
        if (awaited < 0) return 0;
        if (!poll(polls, links->size, seconds > 0 && seconds < INT_MAX / 1000 ? seconds * 1000 : -1))
            return emulator_fail(E_TIMEOUT, "EI0002: %s timed out waiting for rank %d", call, awaited);
    }
}

/* The peers would wait for the rest of the call. If it was wrong, they learn why, where the socket has room. */
static void give_up(Links *links, int error) {
    const char *text = aclGetRecentErrMsg();
    struct iovec parts[] = {{&(Header){ERROR}, sizeof(Header)}, {(char *)text, strlen(text)}};
    for (Link *link = links->peers; link < links->peers + links->size; link++) {
        if (error == E_PARA && !link->is_writing)
            sendmsg(link->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_DONTWAIT | MSG_NOSIGNAL);
        shutdown(link->socket, SHUT_WR);
    }
}

int exchange(Links *links, const Message *messages, int count) {
    if (!count) return 0;
    Batch batch = {messages, messages + count, links->rank};
    for (int peer = 0; peer < links->size; peer++) {
        if (peer == links->rank) continue;
        Link *link = links->peers + peer;
        link->to_send = next_of(&batch, messages, peer, SEND);
        link->to_announce = link->to_receive = next_of(&batch, messages, peer, RECEIVE);
    }
    int error = loop_back(&batch) ?: move_all(links, &batch);
    if (error) give_up(links, error);
    return error;
}
