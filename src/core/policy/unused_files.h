/* unused_files.h: finds the files of a policy directory that were meant to be read, and are not. */
#ifndef KVR_CORE_POLICY_UNUSED_FILES_H
#define KVR_CORE_POLICY_UNUSED_FILES_H

#include "core/policy/sources.h"

/* Call it once the policy has run. Beside a real score.lua, a score2.lua passes for a draft unless
 * `strict` is set. A file whose name starts with "_" always passes. What only `strict` would
 * refuse about a hook that release 0.1.0 lacked goes to `warning`. */
kvr_status kvr_unused_files_check(const kvr_policy_files *sources, bool strict, kvr_error *error,
                                  kvr_error *warning);

#endif
