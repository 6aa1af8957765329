-- An operator's changes.
local operations = {}

local function for_each_key(change)
  for _, key in ipairs(request.keys) do
    change(edit_state(key), key)
    wake_line(key)
  end
  return {}
end

function operations.pause()
  return for_each_key(function(state) state.paused = request.duration and now + request.duration or NEVER end)
end

function operations.resume()
  return for_each_key(function(state) state.paused = nil end)
end

function operations.reset()
  return for_each_key(function(state, key)
    for id in pairs(state.counters or {}) do redis_call('DEL', log_of(key, {id = id})) end
    state.counters, state.holders, state.open_until, state.remembered = nil, nil, nil, nil
    redis_call('ZREM', prefix .. 'open', key)
  end)
end

-- Works through as many of the ids as one short script may, and says how many that was.
local function for_each_waiter(change)
  local done, changed = 0, 0
  while done < #request.ids and bytes_read < MOST_BYTES do
    done = done + 1
    local waiter = waiters.get(request.ids[done])
    if waiter and change(waiter) then changed = changed + 1 end
  end
  return {done = done, changed = changed}
end

function operations.release()
  return for_each_waiter(function(waiter)
    if not waiter.message then return false end
    if waiter.state == 'lane' then wake('lane:' .. waiter.lane, now) end
    call(waiter, now)
    return true
  end)
end

function operations.purge()
  return for_each_waiter(function(waiter)
    local booked = waiter.state == 'booked'
    if not (booked or waiter.message) then return false end
    local given_up_at = redis_call('ZSCORE', prefix .. 'due', 'waiter:' .. waiter.id)
    forget(waiter)
    if booked then
      move(new_waiter(waiter.id, waiter.actor, waiter.ticket), 'purged')
      set_timer('waiter:' .. waiter.id, max(tonumber(given_up_at), now + request.lease))
    end
    return true
  end)
end

return answer_with_calls(operations[request.operation]())
