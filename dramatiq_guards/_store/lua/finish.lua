-- The end of an execution: free its lock and tell its circuit how it went.

local function free(key)
  local holder = holder_of(key, request.token)
  if holder then edit_state(key).holders[request.token] = nil end
  return holder
end

local function finish_lock(claim, result)
  local holder = free(claim.key)
  if not holder then result.lost = not request.repeated and claim.key or nil return end
  -- A slowly falling maximum: calling the next message too early costs more than too late.
  local state, held = state_of(claim.key), now - holder.since
  state.hold_time = max(held, math.ceil(0.8 * (state.hold_time or 0) + 0.2 * held - 0.5))
  state.last_hold = held
  announce_lock(claim.key)
end

local function count_success(claim, probed, result)
  local state = state_of(claim.key)
  if probed then
    state.open_until, state.remembered, result.closed = nil, nil, true
    redis_call('ZREM', prefix .. 'open', claim.key)
  end
  if state.counters then edit_state(claim.key).counters = nil end
end

local function finish(count_outcome)
  -- Freeing a lock twice does no harm.
  return (count_outcome and answer_once or answer)(function()
    local result = {}
    for _, claim in ipairs(request.claims) do
      if claim.kind == 'lock' then
        finish_lock(claim, result)
      elseif claim.kind == 'circuit' then
        local probed = free(claim.key)
        if probed then wake_line(claim.key) end
        -- Only the probe speaks for an open circuit: others started before it opened.
        if count_outcome and (probed or not state_of(claim.key).open_until) then
          count_outcome(claim, probed, result)
        end
      end
    end
    return result
  end)
end

-- The common case ends here, before the code for windows is even set up.
if request.outcome ~= 'failure' then return finish(request.outcome == 'success' and count_success) end
