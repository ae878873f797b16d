/* watchdog.c: the timer that stops a runaway policy, and so lets policies be compiled. */
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "core/base/array.h"
#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/policy/watched.h"

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

/* Arming a timer for each call would cost more than most calls do. So a periodic tick looks whether
 * the call in progress is the one that it saw before. */
enum { TICK_NS = 5000000, RETRY_NS = 100000, MAX_RANGES = 512 };
static const double GRACE_S = 0.004;
/* A thread that runs gets a tick at least this often. A longer gap on its CPU clock is a stall of
 * the machine, as when a hypervisor pages memory in, and no fault of the policy's. */
static const double LONGEST_GAP_S = 0.01;

/* What a call has cost, as the ticks saw it. */
typedef struct {
    double spent_s; /* since the first tick */
    int ticks;
} call_cost;

static _Thread_local struct {
    bool armed;
    timer_t tick;  /* on the thread's CPU clock, so that a busy machine makes no runaways */
    timer_t retry; /* CPU clocks are too coarse to look again soon */
    sigjmp_buf escape;
    lua_State *volatile lua; /* NULL between calls */
    volatile lua_Hook interrupt;
    volatile double limit_s;
    volatile double seen_s; /* when a tick last saw this call, or 0 */
    volatile bool interrupted;
    volatile call_cost cost;
    call_cost before_trace;
} watch;

/* Code that may hold a lock, or be halfway through changing what outlives the VM: all but LuaJIT,
 * libm and compiled traces. */
static struct {
    uintptr_t start;
    uintptr_t size;
} fragile[MAX_RANGES];
static size_t fragile_count;

static int note_fragile(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    (void)context;
    if (strstr(object->dlpi_name, "/libluajit") || strstr(object->dlpi_name, "/libm.so")) {
        return 0;
    }
    for (size_t i = 0; i < object->dlpi_phnum && fragile_count < MAX_RANGES; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X)) {
            fragile[fragile_count].start = object->dlpi_addr + segment->p_vaddr;
            fragile[fragile_count++].size = segment->p_memsz;
        }
    }
    return 0;
}

static bool may_jump_from(const ucontext_t *context) {
#if defined(__x86_64__)
    uintptr_t address = (uintptr_t)context->uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
    uintptr_t address = context->uc_mcontext.pc;
#else
#error "the watchdog needs to know where this machine keeps its program counter"
#endif
    for (size_t i = 0; i < fragile_count; i++) {
        if (address - fragile[i].start < fragile[i].size) {
            return false;
        }
    }
    return true;
}

static void inspect_call(const ucontext_t *context) {
    double now_s = kvr_cpu_s();
    watch.cost.spent_s += watch.seen_s == 0 ? 0 : KVR_MIN(now_s - watch.seen_s, LONGEST_GAP_S);
    watch.seen_s = now_s;
    double overdue_s = watch.cost.spent_s - watch.limit_s;
    if (!watch.interrupted && overdue_s >= 0) {
        watch.interrupted = true;
        watch.cost.spent_s = watch.limit_s;
        lua_sethook(watch.lua, watch.interrupt, LUA_MASKCOUNT, 1); /* made for signal handlers */
    } else if (overdue_s >= GRACE_S) {
        if (may_jump_from(context)) {
            siglongjmp(watch.escape, 1);
        }
        timer_settime(watch.retry, 0, &(struct itimerspec){.it_value.tv_nsec = RETRY_NS}, NULL);
    }
}

static void on_tick(int signal, siginfo_t *info, void *context) {
    (void)signal;
    if (watch.lua) {
        watch.cost.ticks += 1 + info->si_overrun;
        int saved = errno;
        inspect_call(context);
        errno = saved;
    }
}

static void install(void) {
    dl_iterate_phdr(note_fragile, NULL);
    struct sigaction action = {.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaction(SIGVTALRM, &action, NULL);
}

static void unblock_ticks(void) {
    sigset_t ticks;
    sigemptyset(&ticks);
    sigaddset(&ticks, SIGVTALRM);
    pthread_sigmask(SIG_UNBLOCK, &ticks, NULL);
}

static bool make_timers(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM};
    event.sigev_notify_thread_id = gettid();
    if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &watch.tick) != 0) {
        return false;
    }
    if (timer_create(CLOCK_MONOTONIC, &event, &watch.retry) != 0) {
        timer_delete(watch.tick);
        return false;
    }
    struct timespec period = {.tv_nsec = TICK_NS};
    timer_settime(watch.tick, 0, &(struct itimerspec){period, period}, NULL);
    return true;
}

bool kvr_watchdog_arm(void) {
#ifdef __SANITIZE_THREAD__
    return false; /* it delays a signal until the next libc call, which an endless loop never makes
                   */
#endif
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    unblock_ticks();
    watch.armed = watch.armed || make_timers();
    if (!watch.armed) {
        kvr_log(KVR_LOG_WARN,
                "no timer for the policy watchdog (%s), so policies run slowly, with the JIT off; "
                "allow timer_create, or raise `ulimit -i`",
                strerror(errno));
    }
    return watch.armed;
}

void kvr_watchdog_disarm(void) {
    if (watch.armed) {
        timer_delete(watch.tick);
        timer_delete(watch.retry);
        watch.armed = false;
    }
}

bool kvr_watchdog_is_armed(void) {
    return watch.armed;
}

int kvr_watched_pcall(lua_State *lua, int results, double limit_s, lua_Hook interrupt) {
    /* Saving the signal mask would cost a system call, so it is mended after a jump. */
    if (sigsetjmp(watch.escape, 0) != 0) {
        watch.lua = NULL;
        unblock_ticks();
        return KVR_LUA_ABANDONED;
    }
    watch.interrupt = interrupt;
    watch.limit_s = limit_s;
    watch.seen_s = 0;
    watch.cost = watch.before_trace = (call_cost){0};
    watch.interrupted = false;
    watch.lua = lua;
    int status = lua_pcall(lua, 0, results, 1);
    watch.lua = NULL;
    return status;
}

/* An attempt is forgiven only once it ends, since the policy's code runs while it is recorded. */
int kvr_watched_on_trace(lua_State *lua) {
    const char *event = lua_tostring(lua, 1);
    if (strcmp(event, "start") == 0) {
        watch.before_trace = watch.cost;
    } else if (strcmp(event, "flush") != 0 && !watch.interrupted) {
        watch.cost = watch.before_trace;
    }
    return 0;
}

double kvr_watched_sample_s(void) {
    return watch.cost.ticks * (TICK_NS * 1e-9);
}
