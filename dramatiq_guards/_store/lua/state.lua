-- One JSON record a key: its counters, holders, pause and reservations. Read once, written once.
local states, edited_states = {}, {}

local function state_of(key)
  local state = states[key]
  if not state then
    local stored = redis_call('GET', prefix .. 'state:' .. key)
    state = stored and decode(stored) or {}
    states[key] = state
  end
  return state
end

local function edit_state(key)
  edited_states[key] = true
  return state_of(key)
end

local function latest_end(parts, latest)
  for name, part in pairs(parts) do
    if part.ends > now then latest = max(latest, part.ends) else parts[name] = nil end
  end
  return latest
end

local function save_states()
  for key in pairs(edited_states) do
    local state, name = states[key], prefix .. 'state:' .. key
    local ends = max(state.paused or 0, state.remembered or 0)
    if state.counters then ends = latest_end(state.counters, ends) end
    if state.holders then ends = latest_end(state.holders, ends) end
    if ends >= NEVER or state.reserved or has_line(key) then
      redis_call('SET', name, encode(state))
    elseif ends > now then
      redis_call('SET', name, encode(state), 'PX', math.ceil(ends - now))
    else
      redis_call('DEL', name)
    end
  end
end

-- Runs a script's work and replies with JSON.
local function answer(work)
  local result = work()
  save_states()
  result.due_in = soonest_timer and soonest_timer - now
  return encode(result)
end

-- A request that changed something is remembered by its sender's number, so one that is repeated
-- after a lost reply takes effect once.
local function answer_once(work)
  local name = prefix .. 'reply:' .. request.sender
  local last = redis_call('GET', name)
  if last then
    local number, reply = string.match(last, '^(%d+) (.*)')
    if tonumber(number) >= request.number then return reply end
  end
  local reply = answer(work)
  if next(edited_states) or soonest_timer then
    redis_call('SET', name, request.number .. ' ' .. reply, 'PX', request.lease)
  end
  return reply
end
