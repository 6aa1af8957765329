-- An execution that ended in a counted exception, which may open its circuit.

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

return finish(function(claim, probed, result)
  local rule = {id = 'exceptions', count = claim.threshold, period = claim.decay, margin = 0}
  charge(claim.key, rule, 1)
  if probed or window.used(claim.key, rule, counter_of(claim.key, rule)) >= rule.count then
    open_circuit(claim, result)
  end
end)
