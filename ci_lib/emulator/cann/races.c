/* The order of streams, for the race check. */
#include "races.h"

#include <string.h>

void races_event_created(const void *event, uint32_t flags) {}
void races_event_destroyed(const void *event) {}
void races_record(const void *event, const void *stream) {}
void races_wait(const void *stream, const void *event) {}
void races_host_waited_stream(const void *stream) {}
void races_host_waited_event(const void *event) {}
void races_host_waited_device(void) {}
int races_query(const void *event, int is_complete) { return is_complete; }
void races_access(const void *stream, const void *address, size_t bytes, int is_write, const char *what) {}
void races_move(void *to, const void *from, size_t bytes) { memmove(to, from, bytes); }
void races_pin(const void *address, size_t bytes) {}
void races_free(const void *address, size_t bytes) {}
