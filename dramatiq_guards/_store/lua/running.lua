-- What may happen while an actor runs: its leases are renewed, its charges corrected, its keys paused.
local operations = {}

function operations.renew()
  local lost = {}
  for index, lease in ipairs(request.leases) do
    local holder = holder_of(lease.key, lease.token)
    if holder then
      edit_state(lease.key)
      holder.ends = min(now + request.lease, holder.cap or NEVER)
    else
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
