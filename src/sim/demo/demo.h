/* demo.h: a tour of the real daemon and three simulated engines, which checks what it shows. */
#ifndef KVR_SIM_DEMO_DEMO_H
#define KVR_SIM_DEMO_DEMO_H

#include "kvroute.h"

/* Prints to standard output. With `keep` everything stays up until SIGINT or SIGTERM. */
kvr_status kvr_demo_run(bool keep, kvr_error *error);

#endif
