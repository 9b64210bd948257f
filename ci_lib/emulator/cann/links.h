/* The connections between the ranks of one communicator, and the messages that go over them. */
#pragma once
#include "cann.h"

/* HCCL's error codes */
enum { E_PARA = 1, E_PTR = 2, E_NOT_SUPPORT = 5, E_TIMEOUT = 9, E_CONNECT = 11 };
enum { ADDRESS_BYTES = 64 };

typedef struct Links Links;
typedef enum { SEND, RECEIVE } Direction;

/* Both ends state what a message is, so that ranks that disagree get an error instead of each other's bytes. */
typedef struct {
    char call[24];
    uint64_t count; /* of the whole call, if all ranks must give the same */
    int32_t type, reduction;
} Label;

typedef struct {
    Direction direction;
    int peer;
    char *buffer;
    uint64_t bytes;
    Label label;
} Message;

#pragma GCC visibility push(hidden)

/* Waits until all ranks have called it with the same address. */
int open_links(const char *address, int rank, int size, Links **links);
void close_links(Links *links);

/* Moves the messages side by side. Between two ranks they pair in order, and a send waits for its receive. */
int exchange(Links *links, const Message *messages, int count);

#pragma GCC visibility pop
