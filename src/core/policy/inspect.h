/* inspect.h: a closer look at a policy, for `kvroute check`. */
#ifndef KVR_CORE_POLICY_INSPECT_H
#define KVR_CORE_POLICY_INSPECT_H

#include "core/policy/hook_list.h"

/* Like kvr_policy_load. It also refuses what a running router can live with: a draft beside a hook
 * file, and a wrong global or a misspelt field in a line that the samples do not reach. */
kvr_policy *kvr_policy_load_strictly(const char *directory, const kvr_policy_options *options,
                                     kvr_error *error);

/* "file:line" of the hook's definition, or NULL if the directory leaves it to the default. */
const char *kvr_policy_hook_location(const kvr_policy *policy, kvr_hook_id hook);

/* NULL, or "file:line: what" for something that the samples showed and that may be an error. */
const char *kvr_policy_warning(const kvr_policy *policy);

#endif
