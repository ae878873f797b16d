# Edit this and apply it. Within the kubelet's sync period the replicas load it, with no restart and
# no loss of their index. If it has a mistake, the policy before it stays.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvroute-policy
data:
  score.lua: |
    -- Prefer the worker with the least work to do before this request's first token.
    local TOKENS_PER_REQUEST = 256

    return {
      score = function(worker, request)
        local new_tokens = request.prompt_tokens - worker.credit_tokens
        local backlog = worker.pending_prefill_tokens + TOKENS_PER_REQUEST * worker.active_requests
        return -(new_tokens + backlog)
      end,
    }
