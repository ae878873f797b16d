/* thread.h: starting a thread beside the main loop. */
#ifndef KVR_IO_LOOP_THREAD_H
#define KVR_IO_LOOP_THREAD_H

#include <pthread.h>
#include <stdbool.h>

/* The thread blocks every signal, as they are all meant for the main loop. `name` has at most 15
 * characters, and shows in top and perf. */
bool kvr_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

#endif
