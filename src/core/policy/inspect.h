/* inspect.h: a closer look at a policy, for `kvroute check`. */
#ifndef KVR_POLICY_INSPECT_H
#define KVR_POLICY_INSPECT_H

#include "kvroute.h"

/* Like kvr_policy_load. It also refuses what a running router can live with: a draft beside a hook
 * file, and a wrong global or a misspelt field in a line that the samples do not reach. */
kvr_policy *kvr_policy_load_strictly(const char *directory, const kvr_policy_options *options,
                                     kvr_error *error);

/* "file:line" of the hook's definition, or NULL if the directory leaves it to the default. */
const char *kvr_policy_place(const kvr_policy *policy, kvr_hook hook);

/* NULL, or "file:line: what" for something that the samples showed and that may be a mistake. */
const char *kvr_policy_doubt(const kvr_policy *policy);

#endif
