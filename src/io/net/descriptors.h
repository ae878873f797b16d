/* descriptors.h: the process's one budget of file descriptors. The kernel gives out the lowest free
 * number, so the budget is a set of ranges:
 *
 *     | traffic: clients, engines, event sources | the control port | libzmq and files |
 *     0                                                                       ulimit -n
 *
 * The control port must answer when traffic has taken all that it may. libzmq spins, or on ipc://
 * aborts, when it cannot accept an engine's connection. */
#ifndef KVR_IO_NET_DESCRIPTORS_H
#define KVR_IO_NET_DESCRIPTORS_H

#include "kvroute.h"

typedef enum { KVR_FOR_TRAFFIC, KVR_FOR_CONTROL } kvr_descriptor_use;

uint64_t kvr_descriptors_limit(void);

/* Raises the process's soft limit to its hard one. */
void kvr_descriptors_raise_limit(void);

/* Whether `fd` lies in a range that `use` may take. */
bool kvr_descriptor_is_allowed(int fd, kvr_descriptor_use use);

/* Books descriptors that libzmq will open by itself, where no range can be enforced. KVR_ELIMIT if
 * all bookings together would not fit the range for traffic. */
kvr_status kvr_descriptors_book(uint32_t count, kvr_error *error);
void kvr_descriptors_release(uint32_t count);

#endif
