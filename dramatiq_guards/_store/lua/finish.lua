-- The end of an execution: free its lock and tell its circuit how it went.

local function free(key)
  local holder = holder_of(key, request.token)
  if holder then edit_state(key).holders[request.token] = nil end
  return holder
end

local function finish_lock(claim, result)
  local holder = free(claim.key)
  if not holder then result.lost = claim.key return end
  -- A slowly falling maximum: calling the next message too early costs more than too late.
  local state, held = state_of(claim.key), now - holder.since
  state.hold_time = max(held, math.ceil(0.8 * (state.hold_time or 0) + 0.2 * held - 0.5))
  announce_lock(claim.key)
end

local function open_circuit(claim, result)
  local state, open = edit_state(claim.key), prefix .. 'open'
  state.counters, state.open_until = nil, now + claim.decay
  -- With nobody waiting to probe it, an open circuit is forgotten like any idle state.
  state.remembered = state.open_until + max(claim.decay, request.lease)
  redis_call('ZREMRANGEBYSCORE', open, '-inf', now)
  redis_call('ZADD', open, state.remembered, claim.key)
  redis_call('PEXPIRE', open, max(redis_call('PTTL', open), state.remembered - now))
  result.opened = true
end

local function finish_circuit(claim, result)
  local state, probed = state_of(claim.key), free(claim.key)
  if probed then wake_line(claim.key) end
  -- Only the probe speaks for an open circuit: others started before it opened.
  if state.open_until and not probed then return end
  if request.outcome == 'success' then
    if probed then
      state.open_until, state.remembered, result.closed = nil, nil, true
      redis_call('ZREM', prefix .. 'open', claim.key)
    end
    if state.counters then edit_state(claim.key).counters = nil end
  elseif request.outcome == 'failure' then
    local rule = {id = 'exceptions', count = claim.threshold, period = claim.decay, margin = 0}
    charge(claim.key, rule, 1)
    if probed or window.used(claim.key, rule, counter_of(claim.key, rule)) >= rule.count then
      open_circuit(claim, result)
    end
  end
end

return answer_once(function()
  local result = {}
  for _, claim in ipairs(request.claims) do
    if claim.kind == 'lock' then finish_lock(claim, result) end
    if claim.kind == 'circuit' then finish_circuit(claim, result) end
  end
  return result
end)
