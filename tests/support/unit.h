/* unit.h: cmocka, with the headers that it needs first. */
#ifndef KVR_SUPPORT_UNIT_H
#define KVR_SUPPORT_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define TEST(name) static void name(void **unused __attribute__((unused)))

#endif
