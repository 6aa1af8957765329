-- What operators change. Each action is given some keys, or the names of some waiters.
-- Input:  action, names, what that action reads, and `seen`: what the page showed (see `state_of` in actions.py)
-- Reply:  for each name that the action had an answer for, that answer
local lines = require('lines')
local overrides = require('overrides')
local records = require('records')
local request = require('request')
local states = require('states')

local input, prefix = request.input, request.line_prefix
local actions = {}

-- For a key whose limit has changed.
function actions.wake(key)
  lines.wake(key)
end

-- Reads `duration`, and `scopes`: by key, whether its pause also holds for all the keys in it.
function actions.pause(key)
  local ends = input.duration and request.now + input.duration or request.NEVER
  require('pauses').pause(key, ends, true)
  if input.scopes[key] then redis.call('ZADD', overrides.PAUSED_SCOPES, 'GT', ends, key) end
end

function actions.resume(key)
  require('pauses').resume(key)
  redis.call('ZREM', overrides.PAUSED_SCOPES, key)
end

-- Takes a lock only from those that held it at the time that was seen.
local function free_holders(key, seen_at)
  local state, tokens = states.shorten(key), redis.call('HKEYS', request.shared_prefix .. 'leases:' .. key)
  for token in pairs(state.holders or {}) do tokens[#tokens + 1] = token end
  for _, token in ipairs(tokens) do
    local lease = require('holders').find(key, token)
    if lease and lease.since <= seen_at then require('holders').remove(key, token) end
  end
  lines.wake(key)
end

-- Forgets the quota used, the holders and the open circuit. It also replaces a damaged state.
function actions.reset(key)
  local state = states.shorten(key)
  if input.seen and string.find(key, '^lock:') and not state.damaged then
    return free_holders(key, tonumber(input.seen) or 0)
  end
  local paused, halted = not state.damaged and state.paused or nil, state.halted
  for id in pairs(state.counters or {}) do redis.call('DEL', states.log_of(key, id)) end
  if state.opening then require('circuit_counts').forget_opening(key, state) end
  for field in pairs(state) do state[field] = nil end
  state.paused, state.halted = paused, halted
  redis.call('ZREM', request.shared_prefix .. 'open', key)
  lines.wake(key)
end

-- Reads `record` (see overrides.lua) and `duration`. It takes the place of any override that the key had.
function actions.override(key)
  local record = input.record
  record.ends = input.duration and request.now + input.duration
  redis.call('HSET', overrides.RECORDS, key, cjson.encode(record))
  redis.call('ZADD', overrides.ENDS, record.ends or request.NEVER, key)
  require('notices').post('set', key, record)
end

function actions.end_override(key)
  return require('notices').end_override(key) and key
end

local function waiting(name)
  local waiter = records.waiters.get(name)
  -- A full Redis lets a script write only if it begins by deleting.
  redis.call('HDEL', records.BODIES, '')
  return waiter and waiter.state ~= 'taken' and waiter
end

function actions.purge(name)
  local waiter = waiting(name)
  if not waiter then return nil end
  require('waiters').remove(waiter)
  if waiter.copied then require('copies').spend(waiter.origin, waiter.keeper) end
  return waiter.id
end

-- Reads `token` and `keeps_order`. The operator takes the waiter as a thread would, sends it to the broker, and then
-- acknowledges it. One that has a safety copy is only forgotten, because the broker has it already.
function actions.release(name)
  local waiter = waiting(name)
  if not waiter then return nil end
  local needs = records.needs_of(waiter)
  -- In the broker, later messages of an ordered key could pass it. So while it has workers, it is only woken.
  if needs.ordered and input.keeps_order and require('pools').gone_at(needs.address) > request.now then
    if waiter.state == 'asleep' then require('waiters').wake(waiter, waiter.at) end
    return {name = name}
  end
  if not waiter.copied then return {name = name, taken = require('grants').hand_out(waiter, input.token .. name)} end
  require('waiters').remove(waiter)
  require('copies').tell_keeper('ask', waiter.origin, waiter.keeper)
  return {name = name}
end

local function sum_of(total)
  local sum = 0
  for _, count in ipairs(redis.call('HVALS', total)) do sum = sum + count end
  return sum
end

-- Answers if the waiters' records and totals disagree, as they do once someone has deleted one.
function actions.find_damage(name)
  local bodies, listed = redis.call('HLEN', records.BODIES), 0
  for _, actor in ipairs(redis.call('HKEYS', records.BY_ACTOR)) do
    listed = listed + redis.call('ZCARD', prefix .. 'ages:' .. actor)
  end
  local is_sound = bodies == redis.call('HLEN', prefix .. 'waiters') and bodies == sum_of(records.BY_ADDRESS)
    and bodies == listed + redis.call('HLEN', prefix .. 'taken') and listed == sum_of(records.BY_ACTOR)
    and redis.call('HLEN', prefix .. 'needs') == redis.call('HLEN', records.BY_NEEDS)
  return not is_sound and name
end

-- Empties all lines at once. The messages, and what is left of their records, go to hashes under `salvaged:`.
-- Reads `pattern`, which matches the lines' keys.
function actions.salvage()
  local salvaged, cursor = prefix .. 'salvaged:', '0'
  for _, name in ipairs({'bodies', 'waiters', 'needs'}) do
    if redis.pcall('RENAMENX', prefix .. name, salvaged .. name) == 0 then
      local fields = redis.call('HGETALL', prefix .. name)
      for index = 1, #fields, 2 do redis.call('HSET', salvaged .. name, fields[index], fields[index + 1]) end
    end
  end
  repeat
    local page = redis.call('SCAN', cursor, 'MATCH', input.pattern, 'COUNT', '1000')
    for _, name in ipairs(page[2]) do
      if string.sub(name, 1, #salvaged) ~= salvaged then redis.call('UNLINK', name) end
    end
    cursor = tostring(page[1])
  until cursor == '0'
end

function actions.forget_salvaged(name)
  redis.call('HDEL', prefix .. 'salvaged:bodies', name)
  if redis.call('EXISTS', prefix .. 'salvaged:bodies') == 1 then return end
  redis.call('UNLINK', prefix .. 'salvaged:waiters', prefix .. 'salvaged:needs')
end

-- Remembers a press of the page's button for a day, so that no process of the page does it a second time. Reads
-- `answer`, once there is one. If the token was known, it gives its answer, or "" while it has none.
function actions.note_press(token)
  local name = request.prefix .. 'action:' .. token
  local earlier = not input.answer and redis.call('GET', name)
  -- A purge is needed most when Redis is full.
  redis.call('HDEL', records.BODIES, '')
  if not earlier then redis.call('SET', name, input.answer or '', 'PX', 86400000) end
  return earlier
end

local function has_changed(key, action, seen)
  if action == 'resume' then return require('claims').paused_until(key) > (tonumber(seen) or 0) end
  if action ~= 'reset' then return ((overrides.on(key)[1] or {}).value or '') ~= seen end
  return string.find(key, '^circuit:') and (states.of(key).open_until and 'open' or '') ~= seen
end

return request.once(function()
  if input.seen and has_changed(input.names[1], input.action, input.seen) then return {{changed = true}}, true end
  local answers = {}
  for _, name in ipairs(input.names) do answers[#answers + 1] = actions[input.action](name) or nil end
  return answers, input.action == 'wake' or input.action == 'find_damage'
end)
