/* route.h: matching a job against the index, and letting the policy choose its worker. */
#ifndef KVR_CORE_ROUTER_ROUTE_H
#define KVR_CORE_ROUTER_ROUTE_H

#include "core/router/job.h"

/* Makes one attempt under the job's `options`, and books the job unless it is a dry run. A held job
 * is only reported as such. The shadow takes part in the `first` attempt of a placement. */
void kvr_route_job(kvr_job *job, bool first, kvr_placement *placement);

/* The model's workers in the default routing group that are up, no outliers, and can decode. */
uint32_t kvr_route_count(const kvr_router *router, kvr_text model);

/* Sets the view's `prompt_tokens` and `has_tokens`, as far as they are known without a worker. */
void kvr_route_measure(kvr_job *job);

/* Describes one worker as a candidate for the job, valuing every matched token alike, and readies
 * the job's trails for a booking there. */
kvr_status kvr_route_describe(kvr_job *job, kvr_worker *worker, kvr_candidate *candidate);

#endif
