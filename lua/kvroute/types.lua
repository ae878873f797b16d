---@meta
-- What policies see, for editors that use lua-language-server. It is never run.

---@alias kvroute.Tier "gpu"|"cpu"|"disk"|"external"

--- What a cache group must hold for a hit to end at some length.
---@alias kvroute.GroupRule
---| "prefix" # every block up to there
---| "window" # the sliding window that ends there
---| "state" # the block that ends there
---| "ignore" # nothing

--- One rank of one engine. It is read-only, and the same value in every call, so it can be a key.
--- Its fields can be read only in a call that it takes part in.
---@class (exact) kvroute.Worker
---@field instance_id number rounded above 2^53
---@field name string the instance id, exactly
---@field dp_rank integer
---@field key string "name/dp_rank", which no other worker has
---@field labels table<string, string?>
---@field gpu_tokens number of the prompt, each counted once, in its fastest tier
---@field cpu_tokens number
---@field disk_tokens number
---@field external_tokens number
---@field cached_tokens number the sum of the four tiers
---@field guessed_tokens number beyond those: sent there lately, and not confirmed by an event
---@field credit_tokens number their sum by `weight`, with a guess worth a GPU token
---@field active_requests number in flight
---@field active_tokens number their prompt tokens
---@field pending_prefill_tokens number uncached tokens sent and not yet prefilled
---@field resident_tokens number in its GPU cache
---@field capacity_tokens? number the size of that cache
---@field evicted_age_s? number how long the block that it last evicted had been stored
---@field engine_running? number the engine's own count
---@field engine_waiting? number
---@field engine_kv_usage? number from 0 to 1
---@field engine_age_s? number the age of those three figures
---@field engine_booked? number the peak of `active_requests` while those figures were read
---@field metrics table<string, number?> the engine's series that the setting `engine_metrics` names
---@field role "both"|"prefill"|"decode"
---@field condition "healthy"|"probing"|"resting"|"unresponsive" as outlier detection has it
---@field failures number consecutive failed tries
---@field max_model_len? number
---@field has_adapter? boolean the request's adapter is loaded there now, or it needs none
---@field score number only in `pick`: what `score` returned

--- `accept` may set `model`, `cache_salt`, `tenant`, `priority` and `session`. All else is fixed.
---@class (exact) kvroute.Request
---@field id? string
---@field path? string such as "/v1/chat/completions"
---@field stream boolean
---@field dry_run boolean it only asks, and nothing will be sent
---@field model string
---@field lora_name? string
---@field cache_salt? string
---@field prompt_tokens number estimated, if the router has only the text; nil in `accept`
---@field common_tokens number the prefix that every candidate holds; nil in `accept`
---@field has_tokens boolean whether the router has the prompt's tokens; nil in `accept`
---@field max_tokens? number
---@field session? string
---@field tenant? string
---@field priority number 0 unless set; higher goes first
---@field tenant_requests number the tenant's requests in flight
---@field tenant_tokens number the tokens that the tenant was served lately
---@field try integer from 1
---@field phase? "prefill"|"decode"
---@field waited_s number in the queue
---@field state table the policy's own, until `done`
---@field workers_for fun(self: kvroute.Request, model: string): integer that could take it now
---@field field fun(self: kvroute.Request, path: string): any a scalar of the body, as in "a.b"
---@field time_s number as kvroute.now()
---@field worker_count integer how many candidates there are
---@field fleet_requests number the sum of their `active_requests`
---@field idle_credit_tokens number the most `credit_tokens` of those with no request in flight
---@field headers table<string, string?> by name, in any case
---@field prefix_hash fun(self: kvroute.Request, tokens: number): integer of the prompt's start

--- A store or a removal.
---@class (exact) kvroute.Event
---@field type "stored"|"removed"
---@field medium? string as the engine named it
---@field tier kvroute.Tier
---@field locality? string
---@field ownership? string
---@field lora_name? string
---@field group_idx? integer
---@field kind? string such as "full_attention", "sliding_window" or "mamba"
---@field sliding_window? integer in tokens
---@field block_size? integer nil for a removal
---@field block_count integer
---@field worker kvroute.Worker

--- A request, or the first block of a stored prompt.
---@class (exact) kvroute.Subject
---@field model string
---@field lora_name? string
---@field cache_salt? string

---@alias kvroute.Result "ok"|"client_error"|"engine_error"|"cancelled"|"refused"

--- The third value of a refusal: `return nil, "a_reason", { status = 429 }`.
---@class (exact) kvroute.Refusal
---@field status? integer from 400 to 599; 503 unless given
---@field retry_after_s? number

--- How a try ended, in `finish`, or a whole request, in `done`.
---@class (exact) kvroute.Outcome
---@field ok boolean
---@field result kvroute.Result
---@field status? integer the HTTP status
---@field phase? "prefill"|"decode"
---@field tenant? string
---@field state table the same as `request.state`
---@field prompt_tokens number
---@field predicted_tokens number cached and guessed, when the worker was chosen
---@field cached_tokens? number as the engine reported
---@field output_tokens? number
---@field ttft_s? number nil if there was no output
---@field latency_s number
---@field session? string
---@field time_s number

kvroute = {}

--- Writes a line to the router's log, at most ten in ten seconds.
---@param message string a format, as for string.format
---@param ... any
function kvroute.log(message, ...) end

--- Adds to one of the policy's own counters, which /metrics and /policy show.
---@param name string
---@param amount? number 1 unless given
function kvroute.count(name, amount) end

--- An integer below 2^48, the same on every replica and in every run.
---@param value string|number
---@param seed? number
---@return integer
function kvroute.hash(value, seed) end

--- The worker with the highest `score`, with ties drawn at random.
--- With `wanted`, only those count for which `wanted(worker, argument)` is true, and it may be nil.
---@param workers kvroute.Worker[]
---@param wanted? fun(worker: kvroute.Worker, argument: any): any
---@param argument? any
---@return kvroute.Worker
function kvroute.best(workers, wanted, argument) end

--- The seconds since the policy was loaded. In the simulator and in specs, time is virtual.
---@return number
function kvroute.now() end

--- Draws on the token bucket `key`, which refills at `per_s` up to `burst`, and outlives edits. If
--- it holds less than `amount`, nothing is taken, and `wait_s` says when it will hold enough.
---@param key string
---@param amount number
---@param per_s number
---@param burst number
---@return boolean ok, number wait_s
function kvroute.take(key, amount, per_s, burst) end
