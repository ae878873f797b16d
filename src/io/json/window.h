/* window.h: what the vector kernels share.
 *
 * Tokens are read through a window of 64 bytes that moves by 56, so no step waits for the one
 * before, and the eight bytes before each of its commas are all inside it:
 *
 *     ,417,50256,11,9906,1917,0,128001,2 ...
 *     |behind||------------- new ------- ...
 *
 * Bit masks check the window's syntax. Each comma's eight bytes then go to a 64-bit lane, which
 * drops all but its last run of digits, and multiplications fold those into a number. */
#ifndef KVR_IO_JSON_WINDOW_H
#define KVR_IO_JSON_WINDOW_H

#include "io/json/kernels.h"

enum { KVR_WINDOW_BEHIND = 8, KVR_WINDOW_STRIDE = 56 };

/* One bit for each byte of a window. */
typedef struct {
    uint64_t digits;
    uint64_t zeros;
    uint64_t commas;
    uint64_t spaces;
} kvr_window_bits;

/* The new commas that end plain items. Sets `stop` if the window has anything else. */
static inline uint64_t kvr_window_commas(kvr_window_bits bits, bool *stop) {
    uint64_t long_runs = bits.digits & bits.digits << 1;
    long_runs &= long_runs << 2;
    long_runs &= long_runs << 4;
    uint64_t leading_zeros = bits.zeros & ~(bits.digits << 1);
    uint64_t good = (bits.digits & ~(leading_zeros << 1 | long_runs)) |
                    (bits.commas & bits.digits << 1) | (bits.spaces & bits.commas << 1);
    uint64_t fresh = UINT64_MAX << KVR_WINDOW_BEHIND;
    uint64_t bad = ~good & fresh;
    *stop = bad != 0;
    return bits.commas & fresh & (bad - 1) & ~bad;
}

/* Where the text goes on after the last of a window's commas. */
static inline const char *kvr_window_after(const char *window, uint64_t commas,
                                           const char *otherwise) {
    return commas ? window + 64 - __builtin_clzll(commas) : otherwise;
}

#endif
