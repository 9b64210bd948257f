/* HCCL's communicators and calls. A call is checked at once, and then queued on its stream as a list of messages. */
#include "links.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { ROOT_INFO_BYTES = 4108, NAME_BYTES = 128, EVERYONE = -1, NO_REDUCTION = -1 };

/* A reduction moves this much between two ranks at a time, so that its parts stay in the cache. */
enum { CHUNK_BYTES = 1 << 20 };

typedef struct {
    Links *links;
    int rank, size;
    int holders; /* the program, and the calls that are queued */
    Position last_call;
    char address[ADDRESS_BYTES], name[NAME_BYTES];
} Comm;

/* Communicators */

typedef struct {
    char address[ADDRESS_BYTES];
    char network[64]; /* where that address has a meaning */
} RootInfo;

typedef struct {
    char reserved[24];
    uint32_t buffer_size, is_deterministic;
    char name[NAME_BYTES];
} Config;

static void describe_network(char network[64]) {
    char boot[40] = "";
    struct stat namespace = {0};
    int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        read(file, boot, 36);
        close(file);
    }
    stat("/proc/self/ns/net", &namespace);
    snprintf(network, 64, "%s.%lu", boot, (unsigned long)namespace.st_ino);
}

int HcclGetRootInfo(RootInfo *root) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    memset(root, 0, ROOT_INFO_BYTES);
    snprintf(root->address, ADDRESS_BYTES, "hccl.%x.%lx.%lx", getpid(), (long)now.tv_sec, now.tv_nsec);
    describe_network(root->network);
    return 0;
}

static int open_comm(const char *address, uint32_t size, uint32_t rank, const Config *config, Comm **opened) {
    if (rank >= size) return emulator_fail(E_PARA, "EI0003: there is no rank %u among %u", rank, size);
    Links *links;
    int error = open_links(address, rank, size, &links);
    if (error) return error;
    Comm *comm = *opened = new_record(sizeof *comm);
    *comm = (Comm){links, rank, size, .holders = 1};
    snprintf(comm->address, ADDRESS_BYTES, "%s", address);
    snprintf(comm->name, NAME_BYTES, "%.127s", config && *config->name ? config->name : address);
    return 0;
}

int HcclCommInitRootInfoConfig(uint32_t size, const RootInfo *root, uint32_t rank, const Config *config, Comm **comm) {
    char network[64];
    describe_network(network);
    if (strcmp(network, root->network)) return not_emulated("HCCL between machines");
    return open_comm(root->address, size, rank, config, comm);
}

int HcclCommInitRootInfo(uint32_t size, const RootInfo *root, uint32_t rank, Comm **comm) {
    return HcclCommInitRootInfoConfig(size, root, rank, NULL, comm);
}

/* Its members have no other way to agree on an address, so they all work out the same one. */
int HcclCreateSubCommConfig(Comm **parent, uint32_t size, const uint32_t *ranks, uint64_t id, uint32_t rank,
                            const Config *config, Comm **comm) {
    char address[ADDRESS_BYTES];
    for (uint32_t at = 0; at < size; at++) id = id * 1099511628211 + ranks[at];
    snprintf(address, sizeof address, "%.46s.%lx", (*parent)->address, id);
    return open_comm(address, size, rank, config, comm);
}

static void let_go(Comm *comm) {
    if (__atomic_sub_fetch(&comm->holders, 1, __ATOMIC_SEQ_CST)) return;
    close_links(comm->links);
    free(comm);
}

int HcclCommDestroy(Comm *comm) { return let_go(comm), 0; }

int HcclGetCommName(Comm *comm, char *name) { return strcpy(name, comm->name), 0; }

/* The number of the fields of a configuration that are known. All but the name only tune the transport. */
uint32_t HcclGetCommConfigCapability(void) { return 12; }

/* A failed call fails the next wait for the device, where the program can see it. */
int HcclGetCommAsyncError(Comm *comm, int *error) {
    *error = 0;
    return 0;
}

/* What A2 and A3 refuse. torch_npu has checked the rest. */

static Type type_of(uint32_t hccl_type) {
    static const Type types[] = {I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, BF16};
    return hccl_type < LENGTH(types) ? types[hccl_type] : NO_TYPE;
}

static int refuse(const char *call, const char *what) {
    return emulator_fail(E_NOT_SUPPORT, "EI0003: on an Atlas %s, %s does not support %s", chip_model()->generation,
                         call, what);
}

static int check_type(const char *call, int hccl_type) {
    return type_of(hccl_type) ? 0 : refuse(call, "this data type, such as float8");
}

static int check_reduction(const char *call, int hccl_type, uint32_t reduction) {
    Type type = type_of(hccl_type);
    if (!type || (type >= U8 && type <= U64) || type == F64) return refuse(call, "this data type");
    if (reduction > MINIMUM) return refuse(call, "this reduction");
    if (reduction == PRODUCT && (type == I16 || type == BF16)) return refuse(call, "a product of int16 or bfloat16");
    return 0;
}

static int check_rank(const char *call, const Comm *comm, uint32_t rank) {
    return rank < comm->size ? 0 : emulator_fail(E_PARA, "EI0003: %s names rank %u of %d", call, rank, comm->size);
}

/* Groups. Between HcclGroupStart and HcclGroupEnd, sends and receives are kept, to go side by side. The end of a
 * group waits for the streams of its collectives. Only some versions of HCCL also wait for its sends and receives.
 * That is done here if the program relies on it, by an event that would otherwise come before them. */

typedef struct {
    Direction direction;
    void *buffer;
    uint64_t count;
    int type;
    uint32_t peer;
} Item;

typedef struct {
    Item item;
    Comm *comm; /* NULL once it is queued */
    Stream *stream;
} KeptItem;

static __thread struct {
    int depth, count, room, stream_count;
    KeptItem *items;
    Stream *streams[128];
} group;

static int note_for_group(Stream *stream) {
    for (int at = 0; at < group.stream_count; at++)
        if (group.streams[at] == stream) return 1;
    if (group.stream_count == LENGTH(group.streams)) return 0;
    group.streams[group.stream_count++] = stream;
    return 1;
}

void note_record_for_group(Stream *stream) {
    for (int at = 0; at < group.count; at++)
        if (group.items[at].stream == stream) note_for_group(stream);
}

/* Calls */

typedef struct {
    Comm *comm;
    int count;
    Message messages[];
} Call;

static Call *new_call(Comm *comm, int most_messages) {
    Call *call = new_record(sizeof *call + most_messages * sizeof(Message));
    call->comm = comm;
    return call;
}

static Label label_of(const char *name, uint64_t count, int hccl_type, int reduction) {
    Label label = {.count = count, .type = hccl_type, .reduction = reduction};
    strncpy(label.call, name, sizeof label.call - 1);
    return label;
}

/* Of `count` elements, from the one numbered `first` */
static Message message_of(Direction direction, int peer, Label label, void *buffer, uint64_t first, uint64_t count) {
    size_t size = size_of(type_of(label.type));
    return (Message){direction, peer, (char *)buffer + first * size, count * size, label};
}

static void add(Call *call, Direction direction, int peer, Label label, void *buffer, uint64_t first, uint64_t count) {
    if (count) call->messages[call->count++] = message_of(direction, peer, label, buffer, first, count);
}

static void show_access(Stream *stream, const Message *message, const char *name) {
    if (message->bytes) races_access(stream, message->buffer, message->bytes, message->direction == RECEIVE, name);
}

/* A communicator's calls take their turns, whichever streams they are on. */
static int queue(Comm *comm, Stream *stream, Work *work, void *arguments) {
    if (group.depth && !note_for_group(stream)) return free(arguments), not_emulated("a group on so many streams");
    __atomic_add_fetch(&comm->holders, 1, __ATOMIC_SEQ_CST);
    return queue_after(&comm->last_call, stream, work, arguments);
}

static int move(void *arguments) {
    Call *call = arguments;
    int error = exchange(call->comm->links, call->messages, call->count);
    let_go(call->comm);
    return error;
}

/* `name` is the call's name in torch. */
static int queue_moves(Call *call, Stream *stream, const char *name) {
    for (const Message *message = call->messages; message < call->messages + call->count; message++)
        show_access(stream, message, name ?: message->direction == SEND ? "send" : "recv");
    if (!call->count) return free(call), 0; /* as in HCCL, an empty call waits for nobody */
    return queue(call->comm, stream, move, call);
}

int HcclBroadcast(void *buffer, uint64_t count, int type, uint32_t root, Comm *comm, Stream *stream) {
    int error = check_type(__func__, type) ?: check_rank(__func__, comm, root);
    if (error) return error;
    Call *call = new_call(comm, comm->size);
    Label label = label_of(__func__, count, type, NO_REDUCTION);
    for (int peer = 0; peer < comm->size; peer++)
        if (peer != comm->rank && (comm->rank == root || peer == root))
            add(call, comm->rank == root ? SEND : RECEIVE, peer, label, buffer, 0, count);
    return queue_moves(call, stream, "broadcast");
}

int HcclScatter(void *in, void *out, uint64_t count, int type, uint32_t root, Comm *comm, Stream *stream) {
    int error = check_type(__func__, type) ?: check_rank(__func__, comm, root);
    if (error) return error;
    Call *call = new_call(comm, comm->size + 1);
    Label label = label_of(__func__, count, type, NO_REDUCTION);
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
        add(call, SEND, peer, label, in, peer * count, count);
    add(call, RECEIVE, root, label, out, 0, count);
    return queue_moves(call, stream, "scatter");
}

int HcclAllGather(void *in, void *out, uint64_t count, int type, Comm *comm, Stream *stream) {
    int error = check_type(__func__, type);
    if (error) return error;
    Call *call = new_call(comm, 2 * comm->size);
    Label label = label_of(__func__, count, type, NO_REDUCTION);
    for (int peer = 0; peer < comm->size; peer++) {
        add(call, SEND, peer, label, in, 0, count);
        add(call, RECEIVE, peer, label, out, peer * count, count);
    }
    return queue_moves(call, stream, "all_gather");
}

int HcclAllGatherV(void *in, uint64_t count, void *out, const uint64_t *counts, const uint64_t *firsts, int type,
                   Comm *comm, Stream *stream) {
    int error = check_type(__func__, type);
    if (error) return error;
    Call *call = new_call(comm, 2 * comm->size);
    for (int peer = 0; peer < comm->size; peer++) {
        add(call, SEND, peer, label_of(__func__, count, type, NO_REDUCTION), in, 0, count);
        add(call, RECEIVE, peer, label_of(__func__, counts[peer], type, NO_REDUCTION), out, firsts[peer], counts[peer]);
    }
    return queue_moves(call, stream, "all_gather");
}

/* Even an empty part is a message here, so that a rank that expects nothing hears of a peer that sends something. */
int HcclAlltoAllV(void *in, const uint64_t *counts, const uint64_t *firsts, int type, void *out,
                  const uint64_t *out_counts, const uint64_t *out_firsts, int out_type, Comm *comm, Stream *stream) {
    int error = check_type(__func__, type) ?: check_type(__func__, out_type);
    if (error) return error;
    Call *call = new_call(comm, 2 * comm->size);
    for (int peer = 0; peer < comm->size; peer++) {
        Label sent = label_of("HcclAlltoAll", counts[peer], type, NO_REDUCTION);
        Label received = label_of("HcclAlltoAll", out_counts[peer], out_type, NO_REDUCTION);
        call->messages[call->count++] = message_of(SEND, peer, sent, in, firsts[peer], sent.count);
        call->messages[call->count++] = message_of(RECEIVE, peer, received, out, out_firsts[peer], received.count);
    }
    return queue_moves(call, stream, "all_to_all");
}

int HcclAlltoAll(void *in, uint64_t count, int type, void *out, uint64_t out_count, int out_type, Comm *comm,
                 Stream *stream) {
    if (count != out_count || type != out_type)
        return emulator_fail(E_PARA, "EI0003: the input and the output of %s differ", __func__);
    uint64_t counts[comm->size], firsts[comm->size];
    for (int peer = 0; peer < comm->size; peer++) {
        counts[peer] = count;
        firsts[peer] = peer * count;
    }
    return HcclAlltoAllV(in, counts, firsts, type, out, counts, firsts, type, comm, stream);
}

/* Reductions. Each rank combines one share of the input, in the order of the ranks. So all get the same bits. */

typedef struct {
    uint64_t first, count;
} Share;

typedef struct {
    Comm *comm;
    Label label;
    char *in, *out;
    int is_scattered; /* `out` is this rank's share; otherwise it is the whole, on `root` */
    int root;
    Share shares[];
} Reduce;

static Share chunk_of(Share share, uint64_t done, uint64_t most) {
    uint64_t left = share.count > done ? share.count - done : 0;
    return (Share){share.first + done, left < most ? left : most};
}

static int reduce_chunk(const Reduce *reduce, Call *call, char *parts, uint64_t done, uint64_t most) {
    const Comm *comm = reduce->comm;
    Type type = type_of(reduce->label.type);
    Share own = chunk_of(reduce->shares[comm->rank], done, most);
    size_t size = size_of(type);

    call->count = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        Share theirs = chunk_of(reduce->shares[peer], done, most);
        /* Each pair meets in the first round, with or without a share, so that ranks that disagree find out. */
        if (theirs.count || !done)
            call->messages[call->count++] =
                message_of(SEND, peer, reduce->label, reduce->in, theirs.first, theirs.count);
        if (own.count || !done)
            call->messages[call->count++] = message_of(RECEIVE, peer, reduce->label, parts, peer * most, own.count);
    }
    int error = exchange(comm->links, call->messages, call->count);
    if (error) return error;
    for (int peer = 1; peer < comm->size; peer++)
        reduce_into(type, reduce->label.reduction, parts, parts + peer * most * size, own.count);
    if (reduce->is_scattered) {
        if (own.count) memcpy(reduce->out + done * size, parts, own.count * size);
        return 0;
    }

    call->count = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        Share theirs = chunk_of(reduce->shares[peer], done, most);
        if (reduce->root == EVERYONE || reduce->root == peer) add(call, SEND, peer, reduce->label, parts, 0, own.count);
        if (reduce->root == EVERYONE || reduce->root == comm->rank)
            add(call, RECEIVE, peer, reduce->label, reduce->out, theirs.first, theirs.count);
    }
    return exchange(comm->links, call->messages, call->count);
}

static int do_reduce(void *arguments) {
    const Reduce *reduce = arguments;
    Comm *comm = reduce->comm;
    uint64_t size = size_of(type_of(reduce->label.type)), largest = 0;
    for (int peer = 0; peer < comm->size; peer++)
        if (reduce->shares[peer].count > largest) largest = reduce->shares[peer].count;
    uint64_t most = largest < CHUNK_BYTES / size ? largest : CHUNK_BYTES / size;

    /* Fresh pages would cost more than the arithmetic, so each stream's thread keeps its own. */
    static __thread char *parts;
    static __thread size_t room;
    if (room < comm->size * most * size) {
        free(parts);
        parts = new_record(room = comm->size * most * size);
    }
    Call *call = new_call(comm, 2 * comm->size);
    int error = 0;
    for (uint64_t done = 0; done < largest && !error; done += most)
        error = reduce_chunk(reduce, call, parts, done, most);
    free(call);
    let_go(comm);
    return error;
}

static int queue_reduce(Reduce header, const Share *shares, Stream *stream, const char *name) {
    Comm *comm = header.comm;
    int error = check_reduction(header.label.call, header.label.type, header.label.reduction);
    if (error || !header.label.count) return error;
    Reduce *reduce = new_record(sizeof *reduce + comm->size * sizeof *shares);
    *reduce = header;
    memcpy(reduce->shares, shares, comm->size * sizeof *shares);

    size_t size = size_of(type_of(header.label.type));
    int has_result = header.root == EVERYONE || header.root == comm->rank;
    uint64_t results = header.is_scattered ? shares[comm->rank].count : has_result ? header.label.count : 0;
    races_access(stream, header.in, header.label.count * size, 0, name);
    if (results) races_access(stream, header.out, results * size, 1, name);
    return queue(comm, stream, do_reduce, reduce);
}

static int reduce_whole(Reduce header, Stream *stream, const char *name) {
    int size = header.comm->size;
    Share shares[size], whole = {0, header.label.count};
    uint64_t each = (whole.count + size - 1) / size;
    for (int peer = 0; peer < size; peer++) shares[peer] = chunk_of(whole, peer * each, each);
    return queue_reduce(header, shares, stream, name);
}

int HcclAllReduce(void *in, void *out, uint64_t count, int type, int reduction, Comm *comm, Stream *stream) {
    Label label = label_of(__func__, count, type, reduction);
    return reduce_whole((Reduce){comm, label, in, out, .root = EVERYONE}, stream, "all_reduce");
}

int HcclReduce(void *in, void *out, uint64_t count, int type, int reduction, uint32_t root, Comm *comm,
               Stream *stream) {
    Label label = label_of(__func__, count, type, reduction);
    return check_rank(__func__, comm, root) ?:
           reduce_whole((Reduce){comm, label, in, out, .root = root}, stream, "reduce");
}

int HcclReduceScatter(void *in, void *out, uint64_t count, int type, int reduction, Comm *comm, Stream *stream) {
    Share shares[comm->size];
    for (int peer = 0; peer < comm->size; peer++) shares[peer] = (Share){peer * count, count};
    Label label = label_of(__func__, comm->size * count, type, reduction);
    return queue_reduce((Reduce){comm, label, in, out, .is_scattered = 1}, shares, stream, "reduce_scatter");
}

int HcclReduceScatterV(void *in, const uint64_t *counts, const uint64_t *firsts, void *out, uint64_t count, int type,
                       int reduction, Comm *comm, Stream *stream) {
    if (reduction == PRODUCT) return refuse(__func__, "a product");
    if (type_of(type) == I64 && !chip_model()->reduces_uneven_int64) return refuse(__func__, "int64");
    if (count != counts[comm->rank])
        return emulator_fail(E_PARA, "EI0003: the output of %s is not its share", __func__);
    Share shares[comm->size];
    uint64_t end = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        shares[peer] = (Share){firsts[peer], counts[peer]};
        if (counts[peer] && firsts[peer] + counts[peer] > end) end = firsts[peer] + counts[peer];
    }
    Label label = label_of(__func__, end, type, reduction);
    return queue_reduce((Reduce){comm, label, in, out, .is_scattered = 1}, shares, stream, "reduce_scatter");
}

/* Point to point */

static int queue_kept_items(void) {
    int error = 0;
    for (KeptItem *first = group.items, *end = first + group.count; first < end && !error; first++) {
        if (!first->comm) continue;
        Call *call = new_call(first->comm, end - first);
        for (KeptItem *kept = first; kept < end; kept++) {
            if (kept->comm != call->comm || kept->stream != first->stream) continue;
            Item item = kept->item;
            Label label = label_of("HcclSend or HcclRecv", item.count, item.type, NO_REDUCTION);
            add(call, item.direction, item.peer, label, item.buffer, 0, item.count);
            kept->comm = NULL;
        }
        error = queue_moves(call, first->stream, NULL);
    }
    group.count = 0;
    return error;
}

static int issue_items(const char *call, const Item *items, uint32_t count, Comm *comm, Stream *stream) {
    for (const Item *item = items; item < items + count; item++) {
        int error = check_type(call, item->type) ?: check_rank(call, comm, item->peer);
        if (error) return error;
        if ((uint32_t)item->direction > RECEIVE)
            return emulator_fail(E_PARA, "EI0003: %s only sends and receives", call);
    }
    if (group.count + count > group.room) {
        KeptItem *more = new_record((group.room = 2 * (group.count + count)) * sizeof *more);
        if (group.count) memcpy(more, group.items, group.count * sizeof *more);
        free(group.items);
        group.items = more;
    }
    for (const Item *item = items; item < items + count; item++)
        group.items[group.count++] = (KeptItem){*item, comm, stream};
    return group.depth ? 0 : queue_kept_items();
}

static int issue_item(const char *call, Item item, Comm *comm, Stream *stream) {
    if (item.peer == comm->rank && !group.depth)
        return emulator_fail(E_PARA, "EI0003: the peer of %s cannot be the rank itself", call);
    return issue_items(call, &item, 1, comm, stream);
}

int HcclGroupStart(void) { return group.depth++, 0; }

int HcclGroupEnd(void) {
    if (!group.depth) return emulator_fail(E_PARA, "EI0003: %s has no HcclGroupStart", __func__);
    if (--group.depth) return 0;
    int error = queue_kept_items();
    while (group.stream_count) {
        Stream *stream = group.streams[--group.stream_count];
        if (!error) error = aclrtSynchronizeStream(stream);
    }
    return error;
}

int HcclBatchSendRecv(const Item *items, uint32_t count, Comm *comm, Stream *stream) {
    return issue_items(__func__, items, count, comm, stream);
}

int HcclSend(void *buffer, uint64_t count, int type, uint32_t peer, Comm *comm, Stream *stream) {
    return issue_item(__func__, (Item){SEND, buffer, count, type, peer}, comm, stream);
}

int HcclRecv(void *buffer, uint64_t count, int type, uint32_t peer, Comm *comm, Stream *stream) {
    return issue_item(__func__, (Item){RECEIVE, buffer, count, type, peer}, comm, stream);
}
