/* unit.h: cmocka, with the headers that it needs first. */
#ifndef KVR_SUPPORT_UNIT_H
#define KVR_SUPPORT_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define TEST(name) static void name(void **unused __attribute__((unused)))

/* Ends a test that cannot hold here. tools/test prints the line. */
#define SKIP_WITHOUT(what) (print_message("skipped: %s (needs %s)\n", __func__, what), skip())

#endif
