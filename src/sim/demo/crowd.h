/* crowd.h: simulated users, who keep the status page alive and give a policy some load to weigh. */
#ifndef KVR_SIM_DEMO_CROWD_H
#define KVR_SIM_DEMO_CROWD_H

#include "sim/demo/stage.h"

/* Chats through the proxy until the stage stops running. A refusal is no failure, since the policy
 * is the user's by then. */
void kvr_crowd_run(kvr_stage *stage);

#endif
