-- What may happen while an actor runs: its leases are renewed, its charges corrected, its keys paused.
local operations = {}

-- An outage of the store is not the holder's fault, and its actor still runs. Returns whether it
-- has the lock as if nothing had happened.
local function retake(lease)
  local claim = lease.claim
  local had_room = holders_of(state_of(claim.key)) < claim.limit
  hold(claim.key, lease.token, lease.since, claim.expire_after)
  state_of(claim.key).limit = claim.limit
  return had_room and holder_of(claim.key, lease.token)
end

function operations.renew()
  -- A full Redis lets a script write only if it begins by deleting. Leases must not lapse there.
  redis_call('DEL', prefix .. 'nothing')
  local lost = {}
  for index, lease in ipairs(request.leases) do
    local holder = holder_of(lease.claim.key, lease.token)
    if holder then
      edit_state(lease.claim.key)
      holder.ends = min(now + request.lease, holder.cap or NEVER)
    elseif not (request.after_outage and lease.claim.kind == 'lock' and retake(lease)) then
      lost[#lost + 1] = index
    end
  end
  return {lost = lost}
end

function operations.correct()
  for _, change in ipairs(request.changes) do
    local key, rule = change.key, change.rule
    local counter = counter_of(key, rule)
    if counter and change.refund > 0 then
      edit_state(key)
      meter_of(rule).refund(key, rule, counter, change.refund, change.receipt)
      if change.refund > change.charge then wake_line(key) end
    end
    if change.charge > 0 then charge(key, rule, change.charge) end
  end
  return {}
end

function operations.pause()
  for _, key in ipairs(request.keys) do
    local state = edit_state(key)
    state.paused = max(state.paused or 0, now + request.duration)
  end
  return {}
end

return answer_once(operations[request.operation])
