/* Between races.c and races_pinned.c. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

typedef void Touched(uintptr_t address, int is_write);

/* If this is pinned memory, `touched` hears of the host's first use of it that conflicts with the stream's. */
void pinned_guard(uintptr_t start, size_t bytes, int is_write, int slot, uint64_t time, Touched *touched);

/* Ends the guards whose times the host's clock has reached. With no clock, it ends all. */
void pinned_release(const uint64_t *host_clock);

/* Returns whether this was the start of pinned memory. */
int pinned_forget(uintptr_t start);

void pinned_prepare_for_forks(void);

#pragma GCC visibility pop
