/* screen.h: the demo's output. On a terminal it has colours, and a pace that one can read at. */
#ifndef KVR_SIM_DEMO_SCREEN_H
#define KVR_SIM_DEMO_SCREEN_H

#include "sim/demo/stage.h"

/* Marks for the text of kvr_screen_line. Each lasts until the next, or the end of the line. */
#define KVR_PLAIN "\x01"
#define KVR_BOLD "\x02"
#define KVR_DIM "\x03"
#define KVR_GREEN "\x04"
#define KVR_YELLOW "\x05"
#define KVR_CYAN "\x06"

/* Each prints nothing once the stage has stopped running. */
void kvr_screen_line(kvr_stage *stage, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void kvr_screen_heading(kvr_stage *stage, int number, const char *title);

/* Checks a claim as kvr_stage_expect does, and prints it with a tick. */
void kvr_screen_verify(kvr_stage *stage, bool holds, const char *claim);

typedef struct {
    char text[96];
} kvr_bar;

/* A prompt, as the shares of it that the GPU and the host hold. It has its own marks. */
kvr_bar kvr_screen_bar(double gpu_share, double host_share);

#endif
