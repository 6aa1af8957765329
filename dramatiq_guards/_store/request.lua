-- How every script starts and ends: with its request, the store's clock and the names of the keys, and with writing
-- what it has changed and answering in JSON.
local clock = redis.call('TIME')
-- These come as one argument, because the client takes longer to send six than this takes to split them. The first
-- two are the connection's name and its count of requests, by which a repeated request is known.
local sender, number, repeated, worker, lease, warm_up = string.match(ARGV[2], '(%S+) (%d+) (%d) (%S+) (%d+) (%d+)')

local request = {
  input = cjson.decode(ARGV[1]),
  -- The encoded messages that came with it, counted from 1.
  body = function(index) return ARGV[2 + index] end,
  repeated = repeated == '1',
  -- The process that asks, and its settings.
  worker = worker,
  lease = tonumber(lease),
  -- Redis takes text, and formatting a number is slow.
  lease_text = lease,
  -- How much later than their start the first requests on an idle key may reach the service.
  warm_up = tonumber(warm_up),

  now = clock[1] * 1000 + math.floor(clock[2] / 1000),
  -- Later than any time or ticket, and short enough for cjson's 14 digits.
  NEVER = 9e13,

  -- A key's name has the format in which it last changed. So workers of two releases obey one quota.
  shared_prefix = KEYS[1] .. 'v1:',
  prefix = KEYS[1] .. 'v2:',
  line_prefix = KEYS[1] .. 'v3:',
}

-- There are usually none, and then a message does without overrides.lua.
local has_overrides
function request.has_overrides()
  if has_overrides == nil then
    has_overrides = redis.call('EXISTS', request.prefix .. 'overrides', request.prefix .. 'paused_scopes') > 0
  end
  return has_overrides
end

-- These modules keep their changes in memory. States go last, because how long one is kept can depend on its line.
local function commit()
  local loaded = package.loaded
  if loaded.ranks then loaded.ranks.save() end
  if loaded.timers then loaded.timers.save() end
  if loaded.records then loaded.records.save() end
  if loaded.states then loaded.states.save() end
end

function request.answer(result)
  commit()
  return cjson.encode(result)
end

-- For work that must not be done twice. A request that is repeated after a lost reply gets the first answer.
-- `work` returns the answer, and then true if doing it twice is harmless, so that the answer need not be stored.
function request.once(work)
  local name = request.prefix .. 'reply:' .. sender
  local last = request.repeated and redis.call('GET', name)
  if last then
    local its_number, answer = string.match(last, '^(%d+) (.*)')
    if its_number == number then return answer end
  end
  local result, is_repeatable = work()
  local answer = request.answer(result)
  if not is_repeatable then redis.call('SET', name, number .. ' ' .. answer, 'PX', lease) end
  return answer
end

-- cjson would write an empty list as an object, so a reply leaves it out.
function request.list(items)
  return items[1] ~= nil and items or nil
end

return request
