-- A step that only frees one lock. Usually nobody else holds it or waits for it, and then its state can simply go.
-- That needs no module, and so takes Redis half the time. Any other case is left to step.lua.
local ending = cjson.decode(ARGV[1]).endings[1]
local key, prefix = ending.locks[1], KEYS[1] .. 'v3:'
local state_name = KEYS[1] .. 'v1:state:' .. key

-- It raises an error if the state is missing, is not JSON, or lacks this holder.
local function has_only_this_holder()
  local stored = redis.call('GET', state_name)
  -- Each holder has one `since`. Several would be decoded for nothing.
  if string.find(stored, '"since"', string.find(stored, '"since"', 1, true) + 1, true) then return false end
  local state = cjson.decode(stored)
  if state.overflow or state.paused then return false end
  local clock = redis.call('TIME')
  return state.holders[ending.token].ends > clock[1] * 1000 + clock[2] / 1000
end

if redis.call('EXISTS', prefix .. 'line:' .. key, prefix .. 'booking:' .. key, prefix .. 'order:' .. key) == 0 then
  local is_readable, can_go = pcall(has_only_this_holder)
  if is_readable and can_go then
    redis.call('DEL', state_name)
    return '{"finished":[{}]}'
  end
end
return require('step')
