/* bounds.h: the library's limits on its input. docs/limits.md says what happens past each. */
#ifndef KVR_CORE_BASE_BOUNDS_H
#define KVR_CORE_BASE_BOUNDS_H

enum {
    KVR_MAX_MESSAGE_BYTES = 128 << 20,
    KVR_MAX_BATCH_EVENTS = 1 << 20,
    KVR_MAX_PROMPT_TOKENS = 1 << 24,
    KVR_MAX_BLOCK_TOKENS = 1 << 20,
    KVR_MAX_LOOKAHEAD_TOKENS = 255,
    KVR_MAX_NAME_BYTES = 4096, /* a model, routing group, adapter, salt or label */
    KVR_MAX_LABELS = 64,
    KVR_MAX_WORKERS = 16384,
    KVR_MAX_GROUPS = 64,          /* on one rank */
    KVR_MAX_LANES = 255,          /* combinations of group, tier and class, on one rank */
    KVR_MAX_IDENTITIES = 1 << 20, /* pairs of adapter and salt */
    KVR_MAX_RESERVATIONS = 1 << 20,
    KVR_MAX_MAPPED_MEDIA = 64,
    KVR_MAX_REASONS = 64 /* further ones are counted as "other" */
};

#endif
