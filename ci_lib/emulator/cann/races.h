/* What the runtime tells the race check. It does so in the issuing thread, at the moment of issue, and holds no lock
 * of its own meanwhile. Streams and events are the runtime's handles. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* `flags` are those that the event was created with. */
void races_event_created(const void *event, uint32_t flags);
void races_event_destroyed(const void *event);

void races_record(const void *event, const void *stream);
void races_wait(const void *stream, const void *event);

/* These follow a wait that has ended, or a query that has found a stream idle. */
void races_host_waited_stream(const void *stream);
void races_host_waited_event(const void *event);
void races_host_waited_device(void);

/* Returns the answer to a query of an event, given the true one. It turns no "no" into a "yes". */
int races_query(const void *event, int is_complete);

/* One buffer of an HCCL call, a copy or a kernel. The stream is NULL if the host does the work before it goes on.
 * `what` is a literal: torch's name for a collective ("all_reduce", "send", "recv"), "copy", or an operator's name.
 * This takes the interpreter's lock, to find the user's line. */
void races_access(const void *stream, const void *address, size_t bytes, int is_write, const char *what);

/* The same for a kernel's tensor on the device. The strides count elements. */
void races_access_tensor(const void *stream, const void *address, size_t element_bytes, int dims,
                         const int64_t *sizes, const int64_t *strides, int is_write, const char *what);

/* Takes the place of memmove in every copy, on whichever thread, since pinned pages may be protected. */
void races_move(void *to, const void *from, size_t bytes);

/* New pinned memory. It begins at a page, and shares its last page with nothing else. */
void races_pin(const void *address, size_t bytes);

/* Comes before device memory or pinned memory goes back to the system. */
void races_free(const void *address, size_t bytes);

#pragma GCC visibility pop
