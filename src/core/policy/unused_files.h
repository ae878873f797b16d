/* unused_files.h: finds the files of a policy directory that were meant to be read, and are not. */
#ifndef KVR_POLICY_STRAYS_H
#define KVR_POLICY_STRAYS_H

#include "core/policy/sources.h"

/* Call it once the policy has run. Beside a real score.lua, a score2.lua passes for a draft unless
 * `strict` is set. A file whose name starts with "_" always passes. */
kvr_status kvr_strays_check(const kvr_sources *sources, bool strict, kvr_error *error);

#endif
