-- Ending a script: write what it changed, and answer in JSON.
local request = require('request')

local reply = {}

-- These modules keep their changes in memory. States go last, because how long one is kept can depend on its line.
local function commit()
  local loaded = package.loaded
  if loaded.ranks then loaded.ranks.save() end
  if loaded.timers then loaded.timers.save() end
  if loaded.records then loaded.records.save() end
  if loaded.states then loaded.states.save() end
end

function reply.with(result)
  commit()
  return cjson.encode(result)
end

-- For work that must not be done twice. A request that is repeated after a lost reply gets the first answer.
-- `work` returns the answer, and then true if doing it twice is harmless, so that the answer need not be stored.
function reply.once(work)
  local name = request.prefix .. 'reply:' .. request.sender
  local last = request.repeated and redis.call('GET', name)
  if last then
    local number, answer = string.match(last, '^(%d+) (.*)')
    if number == request.number then return answer end
  end
  local result, is_repeatable = work()
  local answer = reply.with(result)
  if not is_repeatable then redis.call('SET', name, request.number .. ' ' .. answer, 'PX', request.lease_text) end
  return answer
end

-- cjson would write an empty list as an object, so a reply leaves it out.
function reply.list(items)
  return items[1] ~= nil and items or nil
end

return reply
