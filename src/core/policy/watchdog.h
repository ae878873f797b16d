/* watchdog.h: the timer that stops a runaway policy, and so lets policies be compiled.
 *
 * On a thread that is not armed, policies run with the JIT off under an instruction count, about a
 * hundred times slower. Only the executable arms it: the library alone installs no signal handler.
 */
#ifndef KVR_POLICY_WATCHDOG_H
#define KVR_POLICY_WATCHDOG_H

#include <stdbool.h>

/* Guards the policy calls of the calling thread, whenever their policy was loaded. SIGVTALRM goes
 * to this thread alone, and only while it uses the CPU. Repeating it is harmless. If the system has
 * no timer to give, it logs a warning and returns false. A forked child must run no policy. */
bool kvr_watchdog_arm(void);

/* Call it before an armed thread ends. */
void kvr_watchdog_disarm(void);

#endif
